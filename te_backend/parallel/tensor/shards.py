"""How each rank's share of the tokens fits into the whole operand, byte for byte.

An all-gather sends FP8 wherever that gives the bytes that casting the gathered matrix would give.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.ops.cast import cast, measure_amax
from te_backend.ops.gemm import Matrix, rows_of
from te_backend.ops.operand import PLAIN, Operand, Request, Scaling
from te_backend.ops.quantized import (
    BLOCK,
    Fp8Layout,
    Fp8Matrix,
    Fp8Rows,
    Granularity,
    layout_of,
    padded,
)

ALIGNMENT = 256
VALUES, ROWWISE, TRANSPOSED = range(3)  # the forms, by their places in an Operand


class ShardPiece(NamedTuple):
    """`height` runs of `width` bytes. In the whole, the ranks' runs lie side by side."""

    form: int
    source: int
    source_pitch: int
    target: int  # of rank 0's first run
    target_pitch: int
    width: int
    height: int


class Assembly:
    """The layout of a gathered operand in one run of memory. Get one from `assembly_of`."""

    def __init__(
        self, rows: int, cols: int, dtype: torch.dtype, request: Request, ranks: int
    ) -> None:
        self.shape, self.dtype = (rows * ranks, cols), dtype
        self.size, self._rows = 0, rows
        self.pieces: list[ShardPiece] = []
        self.common: list[ShardPiece] = []  # the same on every rank, so that one copy will do
        self._forms: dict[int, tuple[int, int, Fp8Layout | None]] = {}
        if request.plain:
            width = rows * cols * dtype.itemsize
            start = self._place(VALUES, width * ranks, None)
            self.pieces.append(ShardPiece(VALUES, 0, width, start, width * ranks, width, 1))
        if scaling := request.scaling:
            kind = scaling.dtype, scaling.granularity
            if request.rowwise:
                self._add_fp8(
                    ROWWISE, layout_of(rows, cols, *kind), layout_of(rows * ranks, cols, *kind)
                )
            if request.transposed:
                self._add_fp8(
                    TRANSPOSED, layout_of(cols, rows, *kind), layout_of(cols, rows * ranks, *kind)
                )
        form = ROWWISE if ROWWISE in self._forms else VALUES
        self.rest = [piece for piece in self.pieces if piece.form != form]  # no product reads them
        self._first = [piece for piece in self.pieces if piece.form == form]
        self.has_row_scales = len(self._first) > 1
        self.first_bytes = sum(piece.width * piece.height for piece in self._first)

    def first_pieces(self, ranks: range) -> list[ShardPiece]:
        """What a GEMM reads of a rank among `ranks`. cuBLASLt has no stride for block scales, so
        those of `ranks` land as a matrix of their own, where `rows_of` looks for them."""
        if not self.has_row_scales:
            return self._first
        data, scales = self._first
        target = scales.target + ranks.start * scales.width * (scales.height - 1)
        return [data, scales._replace(target=target, target_pitch=len(ranks) * scales.width)]

    def rows_of(self, whole: Operand, ranks: range) -> Matrix:
        """The tokens of `ranks`, once their `first_pieces` have landed."""
        start, stop = ranks.start * self._rows, ranks.stop * self._rows
        matrix = whole.matrix()
        if isinstance(matrix, Tensor) or not self.has_row_scales:
            return rows_of(matrix, start, stop)
        layout = layout_of(stop - start, self.shape[1], matrix.layout.dtype, Granularity.ROW_BLOCK)
        scales = matrix.scale_inv.view(self.shape[0], -1)[start:stop]
        return Fp8Rows(matrix, start, layout, scales.view(layout.scales_shape))

    def view(self, memory: Tensor, shard: Operand) -> Operand:
        """The whole operand in `memory`. It zeroes the padding, which no piece covers."""
        forms: list[Any] = [None] * 3
        for form, (start, size, layout) in self._forms.items():
            part = memory[start : start + size]
            forms[form] = (
                Fp8Matrix(part, layout) if layout else part.view(self.dtype).view(self.shape)
            )
        if forms[TRANSPOSED] and self.shape[0] % 16:
            forms[TRANSPOSED].data.view(torch.uint8)[:, self.shape[0] :].zero_()
        return Operand(*forms)._replace(scaling=shard.scaling)

    def _place(self, form: int, size: int, layout: Fp8Layout | None) -> int:
        start = padded(self.size, ALIGNMENT)
        self._forms[form], self.size = (start, size, layout), start + size
        return start

    def _add_fp8(self, form: int, shard: Fp8Layout, whole: Fp8Layout) -> None:
        start = self._place(form, whole.size, whole)
        data = functools.partial(self._piece, form, 0, start)
        scales = functools.partial(
            self._piece, form, shard.scales_offset, start + whole.scales_offset
        )
        height, pitch = shard.padded_shape
        if form == ROWWISE:
            self.pieces.append(data(shard.rows * pitch))
        else:
            self.pieces.append(data(shard.cols, height, pitch, whole.padded_shape[1]))
        if shard.granularity is Granularity.TENSOR:
            self.common.append(scales(4))
        elif form == ROWWISE:
            blocks = shard.scales_shape[0]
            self.pieces.append(scales(4 * shard.rows, blocks, 4 * shard.rows, 4 * whole.rows))
        else:
            self.pieces.append(scales(shard.size - shard.scales_offset))

    @staticmethod
    def _piece(
        form: int, source: int, target: int, width: int, height: int = 1, *pitches: int
    ) -> ShardPiece:
        source_pitch, target_pitch = pitches or (width, width)
        return ShardPiece(form, source, source_pitch, target, target_pitch, width, height)


def travelling_forms(shard: Tensor, request: Request) -> Request:
    """`request`, unless a block of 128 tokens would span two ranks; then the plain form."""
    scaling, rows = request.scaling, len(shard)
    if scaling is None or scaling.granularity is Granularity.TENSOR:
        return request if rows else PLAIN
    return request if rows and rows % (BLOCK if request.transposed else 16) == 0 else PLAIN


def assembly_of(shard: Tensor, request: Request, ranks: int) -> Assembly:
    scaling = request.scaling
    if scaling is not None:
        request = request._replace(scaling=Scaling(scaling.dtype, scaling.granularity))
    return _assembly(*shard.shape, shard.dtype, request, ranks)


_assembly = functools.lru_cache(maxsize=1024)(Assembly)


def cast_shard(shard: Tensor, request: Request, largest: Callable[[Tensor], Tensor]) -> Operand:
    """Casts with the scale that the whole matrix has. `largest` takes an amax over the ranks."""
    scaling = request.scaling
    fp8 = request.rowwise or request.transposed
    if fp8 and scaling and scaling.measure and scaling.granularity is Granularity.TENSOR:
        amax = largest(measure_amax(shard))
        if scaling.record is not None:
            torch.maximum(scaling.record, amax, out=scaling.record)
        request = request._replace(scaling=scaling.repeated(amax))
    return cast(shard, request)


def bytes_of(shard: Operand, piece: ShardPiece) -> Tensor:
    """The tensor that `piece` is cut from."""
    form = shard[piece.form]
    return form.buffer if isinstance(form, Fp8Matrix) else shard.values
