"""The FP8 matrix: its bytes, its scales, and the reference arithmetic that makes them."""

import enum
import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.checks import check_beside, check_tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCK = 128
LARGEST_SCALE = 2.0**126  # its inverse is still a normal number


class Granularity(enum.IntEnum):
    """What shares a scale. Block scales are powers of two."""

    TENSOR = 0
    ROW_BLOCK = 1  # 1 x 128
    TILE = 2  # 128 x 128


def blocks(extent: int) -> int:
    return -(-extent // BLOCK)


def padded(extent: int, multiple: int = 16) -> int:
    return -(-extent // multiple) * multiple


def block_scales_shape(granularity: Granularity, rows: int, cols: int) -> tuple[int, ...]:
    """The layout in which cuBLASLt reads the scales of a [rows, cols] operand."""
    if granularity is Granularity.ROW_BLOCK:
        return (blocks(cols), padded(rows))
    return (blocks(rows), padded(blocks(cols), 4))


class Fp8Layout(NamedTuple):
    """How an FP8 matrix lies in its buffer: its bytes, zero-padded to multiples of 16 on both
    sides, and then its FP32 scales. Get one from `layout_of`."""

    rows: int
    cols: int
    dtype: torch.dtype
    granularity: Granularity
    padded_shape: tuple[int, int]
    scales_shape: tuple[int, ...]
    scales_offset: int
    size: int


@functools.lru_cache(maxsize=8192)
def layout_of(
    rows: int, cols: int, dtype: torch.dtype, granularity: Granularity, groups: int = 1
) -> Fp8Layout:
    shape = (padded(rows), padded(cols))
    scales = (
        (groups,)
        if granularity is Granularity.TENSOR
        else block_scales_shape(granularity, rows, cols)
    )
    offset = math.prod(shape)
    size = offset + 4 * math.prod(scales)
    return Fp8Layout(rows, cols, dtype, granularity, shape, scales, offset, size)


@functools.lru_cache(maxsize=8192)
def grouped_layout(
    groups: int,
    tiles: int,
    cols: int,
    dtype: torch.dtype,
    granularity: Granularity,
    transposed: bool,
) -> Fp8Layout:
    """Of rows in groups, each padded to whole tiles."""
    shape = (cols, tiles * BLOCK) if transposed else (tiles * BLOCK, cols)
    return layout_of(*shape, dtype, granularity, groups)


class Fp8Matrix(NamedTuple):
    """FP8 bytes with the scales that made them, in one uint8 buffer."""

    buffer: Tensor
    layout: Fp8Layout

    @property
    def data(self) -> Tensor:
        layout = self.layout
        return self.buffer[: layout.scales_offset].view(layout.dtype).view(layout.padded_shape)

    @property
    def scale_inv(self) -> Tensor:
        scales = self.buffer[self.layout.scales_offset :]
        return scales.view(torch.float32).view(self.layout.scales_shape)

    def addresses(self, name: str, partner: Tensor) -> tuple[int, int]:
        """Of the bytes and of the scales, once the buffer is seen to fit and to be in place."""
        buffer, layout = self
        check_tensor(name, buffer, (layout.size,), partner, torch.uint8)
        start = buffer.data_ptr()
        if start % 16:
            raise ValueError(f"{name} is not aligned to 16 bytes; clone its buffer")
        return start, start + layout.scales_offset

    def dequantize(self) -> Tensor:
        return _dequantize(self.data, self.scale_inv, self.layout)


class FreshFp8(Fp8Matrix):
    """An FP8 matrix whose buffer was allocated for it, and so is known to fit and to be aligned."""

    __slots__ = ()

    def addresses(self, name: str, partner: Tensor) -> tuple[int, int]:
        buffer, layout = self
        if partner is not buffer and partner.device != buffer.device:
            check_beside(name, buffer, partner)
        start = buffer.data_ptr()
        return start, start + layout.scales_offset

    def _replace(self, **fields: Any) -> Fp8Matrix:  # type: ignore[override]
        return Fp8Matrix(*self)._replace(**fields)


class BorrowedFp8(Fp8Matrix):
    """An FP8 matrix whose buffer is somebody else's, and has no room for the scales."""

    _scales: Tensor

    @classmethod
    def of(cls, data: Tensor, scale_inv: Tensor, layout: Fp8Layout) -> "BorrowedFp8":
        check_tensor("the scales", scale_inv, layout.scales_shape, data, torch.float32)
        matrix = cls(data, layout)
        matrix._scales = scale_inv
        return matrix

    @property
    def scale_inv(self) -> Tensor:
        return self._scales

    def addresses(self, name: str, partner: Tensor) -> tuple[int, int]:
        check_tensor(name, self.buffer, (self.layout.scales_offset,), partner, torch.uint8)
        start, scales = self.buffer.data_ptr(), self._scales.data_ptr()
        if (start | scales) % 16:
            raise ValueError(f"{name} is not aligned to 16 bytes; clone its buffer and scales")
        return start, scales


class Fp8Rows(NamedTuple):
    """Consecutive rows of an FP8 matrix, which a GEMM reads where they lie."""

    whole: Fp8Matrix
    start: int
    layout: Fp8Layout
    scale_inv: Tensor | None  # None where one scale serves the whole

    @property
    def buffer(self) -> Tensor:
        return self.whole.buffer

    def addresses(self, name: str, partner: Tensor) -> tuple[int, int]:
        data, scales = self.whole.addresses(name, partner)
        data += self.start * self.layout.padded_shape[1]
        return data, scales if self.scale_inv is None else self.scale_inv.data_ptr()

    def dequantize(self) -> Tensor:
        scale_inv = self.whole.scale_inv if self.scale_inv is None else self.scale_inv
        return _dequantize(self.whole.data[self.start :], scale_inv, self.layout)


def fp8_rows(matrix: Fp8Matrix, start: int, stop: int) -> Fp8Matrix | Fp8Rows:
    """cuBLASLt has no stride for block scales, so those of 1 x 128 blocks are copied. So are rows
    whose padding would lie past the end of the matrix."""
    whole = matrix.layout
    if not 0 <= start <= stop <= whole.rows or (
        whole.granularity is Granularity.TILE and start % BLOCK
    ):
        raise ValueError(f"rows {start} to {stop} cannot be cut from this FP8 matrix")
    layout = layout_of(stop - start, whole.cols, whole.dtype, whole.granularity)
    if whole.granularity is Granularity.TILE:
        return Fp8Rows(matrix, start, layout, matrix.scale_inv[start // BLOCK : blocks(stop)])
    by_block, end = whole.granularity is Granularity.ROW_BLOCK, start + layout.padded_shape[0]
    if end <= whole.padded_shape[0]:
        scales = matrix.scale_inv[:, start:end] if by_block else None
        packed = None if scales is None else scales.clone(memory_format=torch.contiguous_format)
        return Fp8Rows(matrix, start, layout, packed)
    copy = Fp8Matrix(matrix.buffer.new_zeros(layout.size), layout)
    copy.data[: layout.rows] = matrix.data[start:stop]
    if by_block:
        copy.scale_inv[:, : layout.rows] = matrix.scale_inv[:, start:stop]
    else:
        copy.scale_inv.copy_(matrix.scale_inv)
    return copy


def empty_fp8(layout: Fp8Layout, device: torch.device) -> Fp8Matrix:
    matrix = FreshFp8(torch.empty(layout.size, dtype=torch.uint8, device=device), layout)
    if layout.granularity is Granularity.TILE:
        matrix.scale_inv.fill_(1)  # no kernel writes their padding
    return matrix


def amax_of(values: Tensor, granularity: Granularity) -> Tensor:
    """The FP32 amax of everything that shares a scale, laid out as the scales are."""
    rows, cols = values.shape
    if granularity is Granularity.TENSOR:
        if values.numel() == 0:
            return values.new_zeros(1, dtype=torch.float32)
        return values.abs().amax().float().view(1)
    height = BLOCK if granularity is Granularity.TILE else 1
    total_rows = padded(rows, max(height, 16))
    magnitudes = F.pad(values.abs(), (0, -cols % BLOCK, 0, total_rows - rows))
    amax = magnitudes.reshape(total_rows // height, height, blocks(cols), BLOCK).amax((1, 3))
    amax = F.pad(amax, (0, -blocks(cols) % 4)) if height > 1 else amax.t()
    return amax.float().contiguous()


def scale_for(amax: Tensor, dtype: torch.dtype, granularity: Granularity) -> Tensor:
    """The scale that takes `amax` to the top of the FP8 range; 1 for zero, Inf and NaN."""
    limit = torch.finfo(dtype).max
    usable = torch.threshold_(amax.nan_to_num(0, 0, 0), 0, limit)  # The others count as the limit.
    # `number / tensor` would multiply by a rounded reciprocal.
    scale = torch.full_like(amax, limit).div_(usable).clamp_(max=LARGEST_SCALE)
    if granularity is not Granularity.TENSOR:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return scale


def quantize(values: Tensor, amax: Tensor, into: Fp8Matrix) -> None:
    layout, (rows, cols) = into.layout, values.shape
    scale = scale_for(amax, layout.dtype, layout.granularity)
    limit = torch.finfo(layout.dtype).max
    values = values.float()
    scaled = (values * spread(scale, layout.granularity, rows, cols)).clamp_(-limit, limit)
    scaled.add_(values, alpha=0)  # turns a saturated Inf into NaN, so that it cannot hide
    if scaled.shape == layout.padded_shape:
        into.data.copy_(scaled)
    else:
        into.data.zero_()[:rows, :cols] = scaled
    into.scale_inv.copy_(scale.reciprocal())


def _dequantize(data: Tensor, scale_inv: Tensor, layout: Fp8Layout) -> Tensor:
    rows, cols = layout.rows, layout.cols
    data = data if data.shape == (rows, cols) else data[:rows, :cols]
    return data.float().mul_(spread(scale_inv, layout.granularity, rows, cols))


def spread(scales: Tensor, granularity: Granularity, rows: int, cols: int) -> Tensor:
    """The scales in a shape that broadcasts over a [rows, cols] matrix."""
    if granularity is Granularity.TENSOR:
        return scales
    by_row = scales.t() if granularity is Granularity.ROW_BLOCK else _repeat(scales.t()).t()
    return _repeat(by_row[:rows, : blocks(cols)])[:, :cols]


def _repeat(scales: Tensor) -> Tensor:
    return scales.unsqueeze(2).expand(-1, -1, BLOCK).flatten(1)
