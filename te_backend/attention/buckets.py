"""Lets one cuDNN plan serve many shapes, since each plan takes long to compile and stays in memory.

A shape keeps its treatment for the life of the process. So a recompute, or a pass in evaluation
mode, runs the kernel that the training pass ran.
"""

import functools
from enum import Enum, auto

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.attention.packing import Spans
from te_backend.attention.problem import is_readable
from te_backend.ops.extension import is_capturing

EXACT_SHAPES = 8  # more than a job of fixed length has, with context parallelism or cross-attention
SHORTEST = 128

_exact_shapes: set[tuple[int, int, int]] = set()


class Staging(Enum):
    """How [sequence, batch, ...] tensors are given to a plan."""

    AS_GIVEN = auto()
    PACKED = auto()  # one sequence after another, in a batch of one
    PADDED = auto()  # in zeros of the bucket's size, which is the only way that takes a bias

    def size(self, x: Tensor) -> tuple[int, int]:
        """The first two dimensions after `apply`."""
        length, batch = x.shape[:2]
        if self is Staging.PADDED:  # Finer steps limit the copies' memory.
            power = bucket(length, SHORTEST)
            return length + -length % min(power, max(power // 8, 1024)), bucket(batch, 1)
        return (length * batch, 1) if self is Staging.PACKED else (length, batch)

    def keeps(self, x: Tensor) -> bool:
        return self is Staging.AS_GIVEN or (self is Staging.PACKED and x.shape[1] == 1)

    def apply(self, x: Tensor) -> Tensor:
        """`x` itself if this staging keeps it, and otherwise a contiguous copy."""
        if self.keeps(x):
            return x
        (length, batch), dtype, x = self.size(x), x.dtype, _widened(x)
        if self is Staging.PACKED:
            x = x.transpose(0, 1).clone(memory_format=torch.contiguous_format)
            return x.view(length, 1, *x.shape[2:]).view(dtype)
        margins = (0, 0) * (x.dim() - 2) + (0, batch - x.shape[1], 0, length - x.shape[0])
        return F.pad(x, margins).contiguous().view(dtype)

    def undo(self, x: Tensor, like: Tensor) -> Tensor:
        """A view of `x` with the first two dimensions of `like`."""
        if self.keeps(like):
            return x
        length, batch = like.shape[:2]
        if self is Staging.PACKED:
            return x.view(batch, length, *x.shape[2:]).transpose(0, 1)
        return x[:length, :batch]


def compact(x: Tensor) -> Tensor:
    """A contiguous copy."""
    return _widened(x).clone(memory_format=torch.contiguous_format).view(x.dtype)


def _widened(x: Tensor) -> Tensor:
    """torch copies a strided tensor one element at a time, so wider elements go faster."""
    return x.view(torch.int64) if x.shape[-1] % 4 == 0 and is_readable(x) else x


def has_exact_plan(q: Tensor, k: Tensor) -> bool:
    """An exact plan is the fastest. Powers of two get one, and so do the first few others."""
    queries, keys, batch = shape = (q.shape[0], k.shape[0], q.shape[1])
    if shape in _exact_shapes or all(size & (size - 1) == 0 for size in (queries, keys, batch)):
        return True
    if len(_exact_shapes) < EXACT_SHAPES:
        _exact_shapes.add(shape)
    return shape in _exact_shapes


def bucket(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)


def whole_sequences(x: Tensor) -> Spans:
    """Where `Staging.PACKED` puts each sequence of the batch."""
    # A graph must make its own, since the cache may free these before a replay.
    make = _whole_sequences.__wrapped__ if is_capturing(x.device) else _whole_sequences
    return make(x.shape[0], x.shape[1], x.device)


@functools.lru_cache(maxsize=32)
def _whole_sequences(length: int, batch: int, device: torch.device) -> Spans:
    starts = torch.arange(0, batch * length, length, device=device)
    return Spans(starts, torch.full_like(starts, length), length, batch * length)
