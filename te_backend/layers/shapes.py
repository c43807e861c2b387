"""Between the [..., features] tensors that a layer is given and the matrices of the ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_float


def as_rows(x: Tensor) -> Tensor:
    x, shape = x.contiguous(), x.shape
    return x if len(shape) == 2 else x.view(shape[:-1].numel(), shape[-1])


def from_rows(matrix: Tensor, like: Sequence[int]) -> Tensor:
    """`matrix` with the leading dimensions of `like`; a collective may have changed the first."""
    rows, cols = matrix.shape
    first = [-1 if rows else like[0]] if len(like) > 1 else []
    # Detached, so that it is no view: autograd would forbid changing one in place.
    return matrix.view(*first, *like[1:-1], cols).detach()


def check_input(x: Tensor, weight: Tensor) -> None:
    """`x` can be fed to a layer whose first weight this is."""
    check_float("the layer's input", x)
    check_beside("the layer's input", x, weight)
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"the layer's input has shape {tuple(x.shape)}; "
            f"its last dimension must be {weight.shape[-1]}"
        )


def autocast(x: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The tensors in `torch.autocast`'s dtype where that is on, and as they are otherwise."""
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return x, *others
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() else t for t in (x, *others)
    )
