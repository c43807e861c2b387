"""The two passes over attention's output, [..., head_dim], that sinks add."""

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, device_stream, kernels, runs_kernels


def scale_heads(output: Tensor, factors: Tensor) -> None:
    """Multiplies each head, in place, by its FP32 factor."""
    factors = factors.contiguous()
    check_tensor("the heads' factors", factors, output.shape[:-1], output, torch.float32)
    if runs_kernels(output) and output.is_contiguous():
        addresses = output.data_ptr(), factors.data_ptr()
        kernels().scale_rows(device_stream(output), _as_matrix(output), *addresses)
    else:
        output.mul_(factors[..., None])


def dot_heads(grad: Tensor, output: Tensor) -> Tensor:
    """Each head's dot product, in FP32. It leaves out the terms where `output` is zero, since that
    is what padding holds, and its gradient may be anything."""
    grad, output = grad.contiguous(), output.contiguous()
    check_tensor("the output's gradient", grad, output.shape, output)
    if not runs_kernels(output):
        return (grad.float() * output).masked_fill_(output == 0, 0).sum(-1)
    dots = output.new_empty(output.shape[:-1], dtype=torch.float32)
    addresses = grad.data_ptr(), output.data_ptr(), dots.data_ptr()
    kernels().dot_rows(device_stream(output), _as_matrix(output), *addresses)
    return dots


def _as_matrix(heads: Tensor) -> tuple[int, int, int]:
    rows, cols = check_matrix("attention's output", heads.view(-1, heads.shape[-1]))
    return DTYPE_CODES[heads.dtype], rows, cols
