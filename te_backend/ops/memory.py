"""Uninitialized tensors for the kernels' results. A training step makes thousands of them.

On the current GPU they come straight from torch's caching allocator, as torch.compile's do. That
leaves out the argument parser and the dispatcher, which are most of what `new_empty` costs. Sizes
go through `index`, since that way takes only Python's own integers.
"""

from operator import index

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]


def new_vector(like: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """On the device of `like`."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        return _empty_strided_cuda((index(size),), (1,), dtype)
    return like.new_empty(size, dtype=dtype)


def new_matrix(like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """Contiguous, and on the device of `like`."""
    if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        return _empty_strided_cuda((index(rows), index(cols)), (index(cols) or 1, 1), dtype)
    return like.new_empty(rows, cols, dtype=dtype)
