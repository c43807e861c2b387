"""Activations, plain and gated, that write their results as the next GEMMs want them."""

import enum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.cast import cast
from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, kernels, queue, runs_kernels
from te_backend.ops.operand import (
    NOTHING,
    PLAIN,
    Operand,
    Request,
    Scaling,
    allocate,
    write_reference,
)
from te_backend.ops.quantized import BLOCK, E4M3, Fp8Matrix, Granularity, layout_of

FP8_COPY = Request(rowwise=True, scaling=Scaling(E4M3, Granularity.ROW_BLOCK))


class Function(enum.IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    SQUARED_RELU = 3


class Activation(NamedTuple):
    """A gated activation is `function(first half) * second half`."""

    function: Function
    gated: bool = False
    keeps_fp8: bool = False  # backward reads an E4M3 copy of the input, scaled in 1 x 128 blocks


def activation_forward(
    x: Tensor, activation: Activation, request: Request
) -> tuple[Operand, Tensor | Fp8Matrix]:
    """The output, and the input in the form that `activation_backward` should get."""
    rows, width = check_matrix("the activation's input", x)
    function, gated, keeps_fp8 = activation
    if gated and width % 2:
        raise ValueError(f"a gated activation needs an even number of features, not {width}")
    cols = width // 2 if gated else width
    copy_request = FP8_COPY if keeps_fp8 else NOTHING
    if not runs_kernels(x):
        output = write_reference(_reference(x.float(), activation).to(x.dtype), request)
        return output, cast(x, copy_request).rowwise or x
    in_kernel = _halves_fit_blocks(gated, cols)
    output, sink = allocate(x, rows, cols, request)
    copy, copy_sink = allocate(x, rows, width, copy_request if in_kernel else NOTHING)
    shape = (DTYPE_CODES[x.dtype], rows, cols)
    kernels().activation_forward(queue(x), shape, function, gated, x.data_ptr(), sink, copy_sink)
    return output, (copy if in_kernel else cast(x, copy_request)).rowwise or x


def activation_backward(
    grad: Tensor,
    kept: Tensor | Fp8Matrix,
    activation: Activation,
    grad_request: Request,
    output_request: Request = NOTHING,
) -> tuple[Operand, Operand]:
    """The input's gradient, and in the same pass the forward output once more."""
    rows, cols = check_matrix("the activation's output gradient", grad)
    function, gated, _ = activation
    width = 2 * cols if gated else cols
    if isinstance(kept, Fp8Matrix):
        if kept.layout != layout_of(rows, width, E4M3, Granularity.ROW_BLOCK):
            raise ValueError("the FP8 input does not belong to this gradient")
        source = kept.addresses("the activation's input", grad)
    else:
        check_tensor("the activation's input", kept, (rows, width), grad)
        source = (kept.data_ptr(), 0)

    if not runs_kernels(grad):
        x = kept.dequantize() if isinstance(kept, Fp8Matrix) else kept.float()
        return (
            write_reference(_reference_grad(grad, x, activation).to(grad.dtype), grad_request),
            write_reference(_reference(x, activation).to(grad.dtype), output_request),
        )
    in_kernel = _halves_fit_blocks(gated, cols)
    grad_input, grad_sink = allocate(grad, rows, width, grad_request if in_kernel else PLAIN)
    output, sink = allocate(grad, rows, cols, output_request)
    shape = (DTYPE_CODES[grad.dtype], rows, cols)
    kernels().activation_backward(
        queue(grad), shape, function, gated, grad.data_ptr(), *source, grad_sink, sink
    )
    return grad_input if in_kernel else cast(grad_input.values, grad_request), output


def _halves_fit_blocks(gated: bool, cols: int) -> bool:
    """Whether the two halves can be cast apart: no tile of the whole matrix straddles them."""
    return not gated or cols % BLOCK == 0


def _apply(function: Function, x: Tensor) -> Tensor:
    if function is Function.SILU:
        return F.silu(x)
    if function is Function.SQUARED_RELU:
        return F.relu(x).square()
    return F.gelu(x, approximate="tanh" if function is Function.GELU_TANH else "none")


def _chain(function: Function, grad: Tensor, x: Tensor) -> Tensor:
    if function is Function.SILU:
        return torch.ops.aten.silu_backward(grad, x)
    if function is Function.SQUARED_RELU:
        return 2 * F.relu(x) * grad
    approximate = "tanh" if function is Function.GELU_TANH else "none"
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


def _reference(x: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return _apply(activation.function, x)
    gate, factor = x.chunk(2, dim=1)
    return _apply(activation.function, gate) * factor


def _reference_grad(grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
    function, grad = activation.function, grad.float()
    if not activation.gated:
        return _chain(function, grad, x)
    gate, factor = x.chunk(2, dim=1)
    return torch.cat([_chain(function, grad, gate) * factor, _apply(function, gate) * grad], dim=1)
