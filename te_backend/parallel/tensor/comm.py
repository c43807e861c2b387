"""The edge of the linear core at which communication plugs in, and its plain implementation."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.ops.cast import cast
from te_backend.ops.gemm import BoundGemm, Matrix
from te_backend.ops.operand import Operand, Request, Scaling
from te_backend.ops.quantized import Granularity
from te_backend.ops.transpose import transpose
from te_backend.parallel.collectives import Pending, gather_together, largest_amax, sum_partial
from te_backend.parallel.tensor.shards import (
    ShardPiece,
    assembly_of,
    bytes_of,
    cast_shard,
    travelling_forms,
)


class PendingInput(Protocol):
    """An operand for all tokens, which may still be on its way."""

    def matmul(self, product: BoundGemm) -> Tensor:
        """The product, begun on whichever tokens come first."""

    def wait(self) -> Operand: ...

    def scaling(self) -> Scaling | None:
        """What gives the same bytes once more."""


class ReadyInput(NamedTuple):
    operand: Operand

    def matmul(self, product: BoundGemm) -> Tensor:
        return product.of(self.operand.matrix())

    def wait(self) -> Operand:
        return self.operand

    def scaling(self) -> Scaling | None:
        return self.operand.scaling


class Deferred:
    """An operand that `finish` completes, at its first use."""

    def __init__(self, finish: Callable[[], Operand]) -> None:
        self._finish = finish
        self._operand: Operand | None = None

    def matmul(self, product: BoundGemm) -> Tensor:
        return product.of(self.wait().matrix())

    def wait(self) -> Operand:
        if self._operand is None:
            self._operand = self._finish()
            del self._finish
        return self._operand

    def scaling(self) -> Scaling | None:
        return self.wait().scaling


class TransposedOnArrival(Deferred):
    """Only the rows travel. Their product needs no transpose, and so does not wait for one."""

    def __init__(self, rows: PendingInput) -> None:
        super().__init__(lambda: _with_transpose(rows.wait()))
        self._rows = rows

    def matmul(self, product: BoundGemm) -> Tensor:
        return self._rows.matmul(product)


def _with_transpose(operand: Operand) -> Operand:
    assert operand.rowwise is not None
    return operand._replace(transposed=transpose(operand.rowwise))


class TensorParallelComm:
    """Tensor-parallel communication by torch.distributed's collectives, without overlap."""

    def __init__(self, group: dist.ProcessGroup, sequence_parallel: bool) -> None:
        self.group, self._scatters = group, sequence_parallel

    def all_gather(self, shard: Tensor, request: Request) -> PendingInput:
        """Starts to all-gather every rank's tokens, in the requested forms."""
        forms = travelling_forms(shard, request)
        is_per_tensor = forms.scaling and forms.scaling.granularity is Granularity.TENSOR
        if is_per_tensor and forms.rowwise and forms.transposed:
            return TransposedOnArrival(self._all_gather(shard, forms._replace(transposed=False)))
        whole = self._all_gather(shard, forms)
        return whole if forms is request else Deferred(lambda: cast(whole.wait().values, request))

    def matmul_reduce(self, a: Matrix, product: BoundGemm) -> Pending:
        """Starts to all-reduce `product.of(a)`; under sequence parallelism, to reduce-scatter."""
        return sum_partial(product.of(a), self.group, self._scatters)

    def _all_gather(self, shard: Tensor, request: Request) -> PendingInput:
        assembly = assembly_of(shard, request, self.group.size())
        own = cast_shard(shard, request, lambda amax: largest_amax(amax, self.group).wait())
        memory = shard.new_empty(assembly.size, dtype=torch.uint8)
        whole = assembly.view(memory, own)
        for piece in assembly.common:
            memory[piece.target : piece.target + piece.width] = _runs(own, piece)[0]
        places = [_place(memory, piece, self.group.size()) for piece in assembly.pieces]
        # A piece of several runs lands rank by rank, and is then copied to its place.
        landed = [x if x.shape[1] == 1 else x.new_empty(x.shape) for x in places]
        sources = [_runs(own, piece).contiguous().view(-1) for piece in assembly.pieces]
        wait = gather_together([x.view(-1) for x in landed], sources, self.group)

        def finish() -> Operand:
            wait()
            for place, arrived in zip(places, landed, strict=True):
                if arrived is not place:  # torch copies single bytes slowly
                    word = torch.int64 if place.shape[2] % 8 == 0 else torch.uint8
                    place.view(word).copy_(arrived.view(word))
            return whole

        return Deferred(finish)


class TensorParallelComms(NamedTuple):
    """A layer's communication, site by site as in `Schedules`."""

    forward: TensorParallelComm
    backward_gather: TensorParallelComm
    backward_sum: TensorParallelComm


def _place(memory: Tensor, piece: ShardPiece, ranks: int) -> Tensor:
    shape, strides = (ranks, piece.height, piece.width), (piece.width, piece.target_pitch, 1)
    return memory.as_strided(shape, strides, piece.target)


def _runs(own: Operand, piece: ShardPiece) -> Tensor:
    source = bytes_of(own, piece).view(-1).view(torch.uint8)[piece.source :]
    return source.as_strided((piece.height, piece.width), (piece.source_pitch, 1))
