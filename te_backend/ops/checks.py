"""The checks that stand between a tensor and a raw pointer. They run on the CPU path too."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
LONGEST_SIDE = 2**30  # kernels count rows and columns in 32 bits, and offsets in 64


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} is {tensor.dtype}; convert it to bfloat16, float16 or float32")


def check_matrix(name: str, tensor: Tensor) -> tuple[int, int]:
    """The rows and columns of a contiguous matrix of floats."""
    check_float(name, tensor)
    if tensor.dim() != 2 or not tensor.is_contiguous():
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}; "
            "pass a contiguous matrix"
        )
    rows, cols = tensor.shape
    if rows > LONGEST_SIDE or cols > LONGEST_SIDE:
        raise ValueError(f"{name} is {rows} by {cols}; keep each side within {LONGEST_SIDE}")
    return rows, cols


def check_beside(
    name: str, tensor: Tensor, partner: Tensor, dtype: torch.dtype | None = None
) -> None:
    """`tensor` is on its partner's device, and has its dtype unless another is given."""
    if tensor.device != partner.device:
        raise ValueError(
            f"{name} is on {tensor.device} but is used with a tensor on {partner.device}; "
            "move the layer and its input to one device"
        )
    if tensor.dtype != (dtype or partner.dtype):
        raise TypeError(
            f"{name} is {tensor.dtype} where {dtype or partner.dtype} is needed; "
            "convert it with .to()"
        )


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int],
    partner: Tensor,
    dtype: torch.dtype | None = None,
) -> None:
    """As `check_beside`, for an optional tensor that must also be contiguous and of this shape."""
    if tensor is None:
        return
    device = tensor.get_device()  # cheaper than `.device`, but it tells only GPUs apart
    if device < 0 or device != partner.get_device() or tensor.dtype is not (dtype or partner.dtype):
        check_beside(name, tensor, partner, dtype)
    if tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}; "
            f"pass a contiguous tensor of shape {tuple(shape)}"
        )
