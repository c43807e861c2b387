"""The schedules, each written once for both transports.

Each is correct when its calls run one after another, as they do on the CPU, and on the GPU when all
streams share one hardware queue. For that queue's sake, a GEMM is always launched ahead of the
transfers that are to run beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from te_backend.ops.gemm import BoundGemm, Matrix, row_count, rows_of
from te_backend.ops.operand import Operand, Request, Scaling
from te_backend.ops.quantized import BLOCK, blocks
from te_backend.ops.sum_parts import sum_parts
from te_backend.parallel.collectives import Pending
from te_backend.parallel.tensor.schedule import Schedule
from te_backend.parallel.tensor.shards import ROWWISE, ShardPiece, assembly_of, bytes_of, cast_shard
from te_backend.parallel.tensor.streams import Lanes
from te_backend.parallel.tensor.userbuffers import BufferSlot, Region, Userbuffers


class OverlappedAllGather:
    """An all-gather: around the ring if `matmul` comes first, and in bulk if `wait` does. In bulk
    it runs beside whatever was launched since it was made."""

    def __init__(
        self, userbuffers: Userbuffers, schedule: Schedule, shard: Tensor, request: Request
    ) -> None:
        self._userbuffers, self._schedule, self._rows = userbuffers, schedule, len(shard)
        self._assembly = assembly_of(shard, request, userbuffers.size)
        self._region = userbuffers.reserve(BufferSlot.GATHER, self._assembly.size)
        self._own = cast_shard(shard, request, userbuffers.largest)
        self._whole = self._assembly.view(self._region.memory, self._own)
        self._ready = userbuffers.streams.current().record_event()
        self._has_arrived = False
        self._own_pieces = self._assembly.pieces  # those not yet copied into the whole

    def matmul(self, product: BoundGemm) -> Tensor:
        """Comes before `wait`, which may then give only the forms that a weight gradient reads."""
        userbuffers, rows, whole = self._userbuffers, self._rows, self._whole.matrix()
        output = product.new_output(rows * userbuffers.size)
        with Lanes(userbuffers.streams) as lanes:
            own = output[userbuffers.rank * rows : (userbuffers.rank + 1) * rows]
            lanes.run(partial(product.of, self._own.matrix(), own))
            self._open()
            for distances, tokens in _ring(userbuffers, self._schedule, rows):
                for distance in distances:  # a shard from so far ahead goes as far back
                    self._send(userbuffers.size - distance)
                    userbuffers.hand_over([userbuffers.size - distance])
                arrival = userbuffers.streams.transfers.record_event()
                lanes.run(partial(_multiply, product, whole, output, tokens), arrival)
        self._has_arrived = True
        if self._whole.transposed is not None:  # Nobody will read the rows again.
            self._whole = self._whole._replace(rowwise=None)
            self._own_pieces = [piece for piece in self._own_pieces if piece.form != ROWWISE]
        return output

    def wait(self) -> Operand:
        userbuffers, streams = self._userbuffers, self._userbuffers.streams
        if not self._has_arrived:
            streams.transfers.wait_event(self._ready)
            self._open()
            for distance in userbuffers.peers:
                self._send(distance)
            userbuffers.hand_over(userbuffers.peers)
        for piece in self._own_pieces:
            self._put(piece, 0, piece.target + userbuffers.rank * piece.width)
        if not self._has_arrived:
            streams.current().wait_stream(streams.transfers)
        self._has_arrived, self._own_pieces = True, []
        return self._whole

    def scaling(self) -> Scaling | None:
        return self._own.scaling

    def _open(self) -> None:
        self._userbuffers.open(BufferSlot.GATHER, self._assembly.size, *self._assembly.shape)

    def _send(self, distance: int) -> None:
        if distance == self._userbuffers.size - 1:  # the first step of the ring
            for piece in self._assembly.common:
                self._put(piece, distance, piece.target)
        for piece in self._assembly.pieces:
            self._put(piece, distance, piece.target + self._userbuffers.rank * piece.width)

    def _put(self, piece: ShardPiece, distance: int, target: int) -> None:
        source = bytes_of(self._own, piece).data_ptr() + piece.source
        runs = piece.width, piece.height, piece.source_pitch, piece.target_pitch
        self._userbuffers.put(self._region, distance, target, source, runs)


class ReduceScatter:
    """The reduce-scatter of one matrix. The rows from each peer land in a slot of their own."""

    def __init__(
        self, userbuffers: Userbuffers, region: Region, offset: int, partial_sum: Tensor
    ) -> None:
        self._userbuffers, self._region, self._offset = userbuffers, region, offset
        self.partial_sum = partial_sum
        self._slot = partial_sum.nbytes // userbuffers.size

    def open(self) -> None:
        self._userbuffers.open(BufferSlot.SUM, self._slot, *self.partial_sum.shape)

    def send(self, distances: Sequence[int]) -> None:
        self.put(distances)
        self._userbuffers.hand_over(distances)

    def put(self, distances: Sequence[int]) -> None:
        userbuffers, slot = self._userbuffers, self._slot
        for distance in distances:
            source = (
                self.partial_sum.data_ptr()
                + (userbuffers.rank + distance) % userbuffers.size * slot
            )
            target = self._offset + (distance - 1) * slot
            userbuffers.put(self._region, distance, target, source, (slot, 1, slot, slot))

    def add_up(self, output: Tensor) -> None:
        userbuffers, (rows, cols) = self._userbuffers, output.shape
        received = self._region.memory[self._offset :][: self._slot * len(userbuffers.peers)]
        own = self.partial_sum[userbuffers.rank * rows : (userbuffers.rank + 1) * rows]
        sum_parts(own, received.view(output.dtype).view(-1, rows, cols), output)


def gemm_reduce_scatter(
    userbuffers: Userbuffers, schedule: Schedule, a: Matrix, product: BoundGemm
) -> Pending:
    """This rank's tokens of the sum of every rank's `product.of(a)`."""
    output = product.new_output(row_count(a) // userbuffers.size)
    region = userbuffers.reserve(BufferSlot.SUM, output.nbytes * len(userbuffers.peers))
    if schedule.method == "bulk":
        return _reduce_scatter_in_bulk(userbuffers, region, product.of(a), output)
    if schedule.method == "pipeline":
        _reduce_scatter_in_pipeline(userbuffers, region, a, product, output, schedule.num_splits)
    else:
        _reduce_scatter_around_ring(userbuffers, region, a, product, output, schedule)
    return Pending(output)


def _reduce_scatter_in_bulk(
    userbuffers: Userbuffers, region: Region, partial_sum: Tensor, output: Tensor
) -> Pending:
    scatter, streams = ReduceScatter(userbuffers, region, 0, partial_sum), userbuffers.streams
    ready = streams.current().record_event()

    def finish() -> None:
        streams.transfers.wait_event(ready)
        scatter.open()
        scatter.send(userbuffers.peers)
        streams.current().wait_stream(streams.transfers)
        scatter.add_up(output)

    return Pending(output, finish)


def _reduce_scatter_around_ring(
    userbuffers: Userbuffers,
    region: Region,
    a: Matrix,
    product: BoundGemm,
    output: Tensor,
    schedule: Schedule,
) -> None:
    """This rank's own tokens come last, and hide the last transfer."""
    rows = len(output)
    scatter = ReduceScatter(userbuffers, region, 0, product.new_output(rows * userbuffers.size))
    multiply = partial(_multiply, product, a, scatter.partial_sum)

    def send(distances: range, computed: Any) -> None:
        if distances[0] == 1:
            scatter.open()
        userbuffers.streams.transfers.wait_event(computed)
        scatter.send(distances)

    steps = [
        (partial(multiply, tokens), partial(send, distances))
        for distances, tokens in _ring(userbuffers, schedule, rows)
    ]
    own = slice(userbuffers.rank * rows, (userbuffers.rank + 1) * rows)
    with Lanes(userbuffers.streams) as lanes:
        _stagger(lanes, [*steps, (partial(multiply, own), None)])
    scatter.add_up(output)


def _reduce_scatter_in_pipeline(
    userbuffers: Userbuffers,
    region: Region,
    a: Matrix,
    product: BoundGemm,
    output: Tensor,
    splits: int,
) -> None:
    """Splits end on multiples of 128 features, so that no block of the weight's scales is cut."""
    width = -(-blocks(output.shape[1]) // splits) * BLOCK
    bytes_per_feature = len(output) * len(userbuffers.peers) * output.element_size()

    arrivals: list[Any] = []

    def send(scatter: ReduceScatter, computed: Any) -> None:
        scatter.open()
        userbuffers.streams.transfers.wait_event(computed)
        scatter.send(userbuffers.peers)
        arrivals.append(userbuffers.streams.transfers.record_event())

    steps, scatters = [], []
    for start in range(0, output.shape[1], width):
        part = product.features(start, min(start + width, output.shape[1]))
        scatter = ReduceScatter(
            userbuffers, region, start * bytes_per_feature, part.new_output(row_count(a))
        )
        steps.append((partial(part.of, a, scatter.partial_sum), partial(send, scatter)))
        scatters.append(scatter)
    with Lanes(userbuffers.streams) as lanes:
        _stagger(lanes, steps)
        # The earlier splits' sums hide the last one's transfer.
        for scatter, arrival, columns in zip(
            scatters, arrivals, output.split(width, 1), strict=True
        ):
            lanes.run(partial(scatter.add_up, columns), arrival)


def _stagger(
    lanes: Lanes, steps: Sequence[tuple[Callable[[], object], Callable[[Any], None] | None]]
) -> None:
    """Sends each step's result, given the event of its GEMM, after launching the next one's."""
    send_previous = None
    for compute, send in steps:
        computed = lanes.run(compute).record_event()
        if send_previous:
            send_previous()
        send_previous = send and partial(send, computed)
    if send_previous:
        send_previous()


def _ring(userbuffers: Userbuffers, schedule: Schedule, rows: int) -> Iterator[tuple[range, slice]]:
    """The peers by distance, in the runs that one GEMM takes, each with its tokens."""
    length = schedule.ranks_per_gemm(userbuffers.size, rows)
    wrap = (
        userbuffers.size - userbuffers.rank
    )  # the distance to rank 0, where the tokens start again
    for first, last in ((1, wrap), (wrap, userbuffers.size)):
        for start in range(first, last, length):
            distances = range(start, min(start + length, last))
            member = (userbuffers.rank + start) % userbuffers.size
            yield distances, slice(member * rows, (member + len(distances)) * rows)


def _multiply(product: BoundGemm, a: Matrix, output: Tensor, tokens: slice) -> None:
    product.of(rows_of(a, tokens.start, tokens.stop), output[tokens])
