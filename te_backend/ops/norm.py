"""RMSNorm and LayerNorm, with the residual add before them and the cast after them."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import (
    DTYPE_CODES,
    address,
    device_stream,
    kernels,
    multiprocessor_count,
    runs_kernels,
)
from te_backend.ops.operand import Operand, Request, allocate, write_reference
from te_backend.ops.quantized import Granularity

MOST_FEATURES = 32768  # what one block of threads can hold in registers


class Norm(NamedTuple):
    """A LayerNorm if it has a bias, and an RMSNorm otherwise."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    zero_centered: bool


class NormInput(NamedTuple):
    """A norm's input with the statistics of its rows: all that backward needs."""

    x: Tensor
    mean: Tensor | None
    rstd: Tensor


class NormPointers(NamedTuple):
    """The struct `Norm` in csrc/kernels/api.h."""

    weight: int
    bias: int
    mean: int
    rstd: int
    zero_centered: bool


class RowShares(NamedTuple):
    """The struct of this name in csrc/kernels/api.h."""

    long_blocks: int
    short_blocks: int


def norm_forward(
    x: Tensor, norm: Norm, request: Request, addend: Tensor | None = None
) -> tuple[Operand, NormInput]:
    """Normalizes the rows of `x + addend`, a sum that is rounded as torch would round it."""
    rows, cols = _check(x, norm, request)
    check_tensor("the residual", addend, (rows, cols), x)
    if not runs_kernels(x):
        saved = _reference_statistics(x if addend is None else x + addend, norm)
        return write_reference(_reference_output(saved, norm), request), saved
    rstd = torch.empty(rows, dtype=torch.float32, device=x.device)
    saved = NormInput(
        x if addend is None else torch.empty_like(x),
        None if norm.bias is None else torch.empty_like(rstd),
        rstd,
    )
    operand, pointers = allocate(x, rows, cols, request)
    kernels().norm_forward(
        device_stream(x),
        (DTYPE_CODES[x.dtype], rows, cols),
        x.data_ptr(),
        address(addend),
        saved.x.data_ptr(),
        _describe(norm, saved),
        norm.eps,
        pointers,
    )
    return operand, saved


def norm_rebuild(saved: NormInput, norm: Norm, request: Request) -> Operand:
    """The output of `norm_forward` once more, bit for bit."""
    x = saved.x
    rows, cols = _check_saved(saved, norm, request)
    if not runs_kernels(x):
        return write_reference(_reference_output(saved, norm), request)
    operand, pointers = allocate(x, rows, cols, request)
    shape = (DTYPE_CODES[x.dtype], rows, cols)
    kernels().norm_rebuild(device_stream(x), shape, x.data_ptr(), _describe(norm, saved), pointers)
    return operand


def norm_backward(
    grad: Tensor, saved: NormInput, norm: Norm, grad_residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input's gradient plus `grad_residual`, then partial sums for the weight and the bias."""
    x = saved.x
    rows, cols = _check_saved(saved, norm)
    check_tensor("the norm's output gradient", grad, (rows, cols), x)
    check_tensor("the residual's gradient", grad_residual, (rows, cols), x)
    if not runs_kernels(x):
        grad_input, *sums = _reference_backward(grad, saved, norm)
        grad_input = grad_input if grad_residual is None else grad_input + grad_residual
        return grad_input, sums[0], None if norm.bias is None else sums[1]
    shares = _row_shares(x.get_device(), rows, cols)
    blocks = shares.long_blocks + shares.short_blocks
    grad_input = torch.empty_like(x)
    weight_sums = torch.empty(blocks, cols, dtype=torch.float32, device=x.device)
    bias_sums = None if norm.bias is None else torch.empty_like(weight_sums)
    kernels().norm_backward(
        device_stream(x),
        (DTYPE_CODES[x.dtype], rows, cols),
        grad.data_ptr(),
        x.data_ptr(),
        address(grad_residual),
        _describe(norm, saved),
        grad_input.data_ptr(),
        shares,
        weight_sums.data_ptr(),
        address(bias_sums),
    )
    return grad_input, weight_sums, bias_sums


def _check(x: Tensor, norm: Norm, request: Request | None) -> tuple[int, int]:
    rows, cols = check_matrix("the norm's input", x)
    if cols > MOST_FEATURES:
        raise ValueError(f"a norm takes at most {MOST_FEATURES} features, not {cols}")
    check_tensor("the norm's weight", norm.weight, (cols,), x)
    check_tensor("the norm's bias", norm.bias, (cols,), x)
    if request and request.scaling and request.scaling.granularity is Granularity.TILE:
        raise ValueError("128 x 128 scales are for weights; ask a norm for 1 x 128 blocks")
    return rows, cols


def _check_saved(saved: NormInput, norm: Norm, request: Request | None = None) -> tuple[int, int]:
    rows, cols = _check(saved.x, norm, request)
    if (saved.mean is None) != (norm.bias is None):
        raise ValueError("these statistics come from the other kind of norm")
    check_tensor("the norm's mean", saved.mean, (rows,), saved.x, torch.float32)
    check_tensor("the norm's deviation", saved.rstd, (rows,), saved.x, torch.float32)
    return rows, cols


def _describe(norm: Norm, saved: NormInput) -> NormPointers:
    return NormPointers(
        weight=norm.weight.data_ptr(),
        bias=address(norm.bias),
        mean=address(saved.mean),
        rstd=saved.rstd.data_ptr(),
        zero_centered=norm.zero_centered,
    )


def _row_shares(device: int, rows: int, cols: int) -> RowShares:
    """NCCL may hold some SMs, so the long blocks leave room for it, and short ones take the last
    rows. Each block has rows and sums of its own, so no bit depends on where or when it runs."""
    # The backward kernel's registers leave room for 512 threads on a multiprocessor.
    room = min(rows, multiprocessor_count(device) * (1 + (cols <= 4096)))
    long_blocks = room * 13 // 16
    return RowShares(long_blocks, short_blocks=2 * (room - long_blocks))


def _reference_statistics(x: Tensor, norm: Norm) -> NormInput:
    values = x.float()
    mean = None if norm.bias is None else values.mean(1)
    centered = values if mean is None else values - mean[:, None]
    return NormInput(x, mean, (centered.square().mean(1) + norm.eps).rsqrt())


def _normalized(saved: NormInput) -> Tensor:
    centered = saved.x.float() if saved.mean is None else saved.x - saved.mean[:, None]
    return centered * saved.rstd[:, None]


def _reference_output(saved: NormInput, norm: Norm) -> Tensor:
    y = _normalized(saved) * (norm.weight.float() + norm.zero_centered)
    return (y if norm.bias is None else y + norm.bias).to(saved.x.dtype)


def _reference_backward(grad: Tensor, saved: NormInput, norm: Norm) -> tuple[Tensor, ...]:
    normalized, dy = _normalized(saved), grad.float()
    g = dy * (norm.weight.float() + norm.zero_centered)
    dx = g - normalized * (g * normalized).mean(1, keepdim=True)
    if norm.bias is not None:
        dx -= g.mean(1, keepdim=True)
    dx = (dx * saved.rstd[:, None]).to(grad.dtype)
    return dx, (dy * normalized).sum(0, keepdim=True), dy.sum(0, keepdim=True)
