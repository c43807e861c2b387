"""The widest dynamic range within any block of a matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.debug.names import Blocks


def widest_range(x: Tensor, blocks: Blocks, both_orientations: bool) -> Tensor:
    """log2 of the largest magnitude over the least. Zeros, Inf and NaN are left out."""
    magnitudes, size = x.abs().nan_to_num_(0, 0, 0), blocks.size
    shapes = [(size, size)] if blocks.dims == 2 else [(1, size), (size, 1)][: 1 + both_orientations]
    return torch.stack([_widest(magnitudes, *shape) for shape in shapes]).max()


def _widest(magnitudes: Tensor, height: int, width: int) -> Tensor:
    rows, cols = magnitudes.shape
    height, width = min(height, rows), min(width, cols)
    padded = F.pad(magnitudes, (0, -cols % width, 0, -rows % height))
    tiles = padded.view(-1, height, padded.shape[1] // width, width)
    largest, least = tiles.amax((1, 3)), tiles.where(tiles > 0, torch.inf).amin((1, 3))
    return (largest.double() / least).clamp_(min=1).max().log2()
