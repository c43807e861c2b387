"""The FP8 matrix: its bytes, its scales, and the reference arithmetic that makes them."""

import enum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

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


def scales_shape(granularity: Granularity, rows: int, cols: int) -> tuple[int, ...]:
    """The layout in which cuBLASLt reads the scales of a [rows, cols] operand."""
    if granularity is Granularity.TENSOR:
        return (1,)
    if granularity is Granularity.ROW_BLOCK:
        return (blocks(cols), padded(rows))
    return (blocks(rows), padded(blocks(cols), 4))


class Fp8Matrix(NamedTuple):
    """FP8 bytes with the scales that made them. `data` is zero-padded to multiples of 16."""

    data: Tensor
    scale_inv: Tensor
    rows: int
    cols: int
    granularity: Granularity

    def dequantize(self) -> Tensor:
        values = self.data[: self.rows, : self.cols].float()
        return values.mul_(_spread(self.scale_inv, self.granularity, self.rows, self.cols))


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
    # `number / tensor` would multiply by a rounded reciprocal.
    scale = torch.full_like(amax, torch.finfo(dtype).max).div(amax).clamp(max=LARGEST_SCALE)
    if granularity is not Granularity.TENSOR:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where((amax > 0) & amax.isfinite(), scale, 1.0)


def quantize(
    values: Tensor, amax: Tensor, dtype: torch.dtype, granularity: Granularity
) -> Fp8Matrix:
    rows, cols = values.shape
    scale = scale_for(amax, dtype, granularity)
    limit = torch.finfo(dtype).max
    values = values.float()
    scaled = (values * _spread(scale, granularity, rows, cols)).clamp_(-limit, limit)
    scaled.add_(values, alpha=0)  # turns a saturated Inf into NaN, so that it cannot hide
    if rows % 16 or cols % 16:
        scaled = F.pad(scaled, (0, -cols % 16, 0, -rows % 16))
    data = scaled.to(dtype).contiguous()
    return Fp8Matrix(data, scale.reciprocal(), rows, cols, granularity)


def _spread(scales: Tensor, granularity: Granularity, rows: int, cols: int) -> Tensor:
    """The scales in a shape that broadcasts over a [rows, cols] matrix."""
    if granularity is Granularity.TENSOR:
        return scales
    by_row = scales.t() if granularity is Granularity.ROW_BLOCK else _repeat(scales.t()).t()
    return _repeat(by_row[:rows, : blocks(cols)])[:, :cols]


def _repeat(scales: Tensor) -> Tensor:
    return scales.unsqueeze(2).expand(-1, -1, BLOCK).flatten(1)
