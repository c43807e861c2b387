"""Activations, plain and gated, that write their results as the next GEMMs want them."""

import enum
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.cast import cast
from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, device_stream, kernels, runs_kernels
from te_backend.ops.groups import Groups
from te_backend.ops.operand import (
    NOTHING,
    PLAIN,
    Operand,
    Request,
    Scaling,
    allocate,
    write_reference,
)
from te_backend.ops.quantized import BLOCK, E4M3, Fp8Matrix, Granularity, blocks, layout_of

LANE = 8  # elements that one thread of a kernel writes together
QUICK_GELU_SLOPE = 1.702
FP8_COPY = Request(rowwise=True, scaling=Scaling(E4M3, Granularity.ROW_BLOCK))
AMAX_PARTS = 8  # of each tile: kAmaxParts in csrc/kernels/api.h
LARGE_INPUT = 2**24  # elements; a smaller input is read a second time from L2, which is cheap


class Function(enum.IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    SQUARED_RELU = 3
    QUICK_GELU = 4


class Activation(NamedTuple):
    """A gated activation is `function(first half) * second half`. Where it has a `limit`, the first
    half is clamped to that from above, and the second on both sides. Then `offset` is added to the
    second."""

    function: Function
    gated: bool = False
    keeps_fp8: bool = False  # backward reads an E4M3 copy of the input, scaled in 1 x 128 blocks
    limit: float = math.inf
    offset: float = 0.0


class ActivationInput(NamedTuple):
    """What forward leaves for backward."""

    x: Tensor | Fp8Matrix
    bias: Tensor | None = None  # that `x` still lacks
    tile_amax: Tensor | None = None  # lets tensorwise scaling skip most of `x` when it measures


class ActivationCall(NamedTuple):
    """The struct of this name in csrc/kernels/api.h."""

    function: Function
    gated: bool
    gate: tuple[float, float]
    input: int
    input_scales: int
    bias: int
    weights: int
    tile_amax: int

    @staticmethod
    def of(
        activation: Activation, kept: ActivationInput, weights: Tensor | None, like: Tensor
    ) -> "ActivationCall":
        x, bias, tile_amax = kept
        source = (x.data_ptr(), 0) if isinstance(x, Tensor) else x.addresses("the input", like)
        return ActivationCall(
            activation.function,
            activation.gated,
            (activation.limit, activation.offset),
            *source,
            address(bias),
            address(weights),
            address(tile_amax),
        )


def activation_forward(
    x: Tensor,
    activation: Activation,
    request: Request,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Operand, ActivationInput]:
    """`activation(x + bias)`, with that sum rounded, and each row times its weight."""
    rows, width = check_matrix("the activation's input", x)
    gated, keeps_fp8 = activation.gated, activation.keeps_fp8
    if gated and width % 2:
        raise ValueError(f"a gated activation needs an even number of features, not {width}")
    cols = width // 2 if gated else width
    copy_request = FP8_COPY if keeps_fp8 else NOTHING
    check_tensor("the rows' weights", weights, (rows,), x, torch.float32)
    has_kernels = runs_kernels(x)
    copies_in_kernel = (
        keeps_fp8
        and _casts_halves_apart(gated, cols, copy_request)
        and weights is None
        and request.groups is None
    )
    if bias is not None:
        in_kernel = has_kernels and weights is None and keeps_fp8 == copies_in_kernel
        if in_kernel and bias.dtype == x.dtype:
            # A copy, since FSDP may free the parameter before backward.
            bias = bias.clone(memory_format=torch.contiguous_format)
            check_tensor("the bias", bias, (width,), x)
        else:
            x, bias = (x + bias).to(x.dtype), None
    if not has_kernels:
        values = _weighted(_reference(x.float(), activation), weights)
        output = write_reference(values.to(x.dtype), request)
        return output, ActivationInput(cast(x, copy_request).rowwise or x)

    output, pointers = allocate(x, rows, cols, request)
    copy, copy_pointers = allocate(x, rows, width, copy_request if copies_in_kernel else NOTHING)
    kept = ActivationInput(x, bias, None if keeps_fp8 else _new_tile_amax(x, cols, request))
    call = ActivationCall.of(activation, kept, weights, x)
    shape = (DTYPE_CODES[x.dtype], rows, cols)
    kernels().activation_forward(device_stream(x), shape, call, pointers, copy_pointers)
    if keeps_fp8:
        kept = ActivationInput((copy if copies_in_kernel else cast(x, copy_request)).matrix())
    return output, kept


def activation_backward(
    grad: Tensor,
    kept: ActivationInput,
    activation: Activation,
    grad_request: Request,
    output_request: Request = NOTHING,
    weights: Tensor | None = None,
    grad_weights: Tensor | None = None,
) -> tuple[Operand, Operand]:
    """The input's gradient, and in the same pass the forward output once more. The gradient of the
    rows' weights is written to `grad_weights`. Both requests have forward's groups."""
    rows, cols = check_matrix("the activation's output gradient", grad)
    x, gated = kept.x, activation.gated
    width = 2 * cols if gated else cols
    if not isinstance(x, Fp8Matrix):
        check_tensor("the activation's input", x, (rows, width), grad)
    elif x.layout != layout_of(rows, width, E4M3, Granularity.ROW_BLOCK):
        raise ValueError("the FP8 input does not belong to this gradient")
    check_tensor("the bias", kept.bias, (width,), grad)
    for vector in (weights, grad_weights):
        check_tensor("the rows' weights", vector, (rows,), grad, torch.float32)
    groups = grad_request.groups
    if output_request.groups is not groups:
        raise ValueError("an activation's gradient and its output must have the same groups")
    if kept.tile_amax is not None:
        shape = _tile_amax_shape(rows, cols, groups)
        check_tensor("the input's amax", kept.tile_amax, shape, grad, torch.float32)

    if not runs_kernels(grad):
        x = x.dequantize() if isinstance(x, Fp8Matrix) else x.float()
        values = _reference(x, activation)
        if grad_weights is not None:
            torch.sum(values * grad, 1, out=grad_weights)
            grad_weights[groups.used_rows() if groups else rows :] = 0
        grad_values = _reference_grad(_weighted(grad, weights), x, activation)
        return (
            write_reference(grad_values.to(grad.dtype), grad_request),
            write_reference(_weighted(values, weights).to(grad.dtype), output_request),
        )
    in_kernel = _casts_halves_apart(gated, cols, grad_request)
    request = grad_request if in_kernel else PLAIN.within(groups)
    grad_input, grad_pointers = allocate(grad, rows, width, request)
    output, pointers = allocate(grad, rows, cols, output_request)
    sums = None if weights is None else weights.new_empty(blocks(cols), rows)
    kernels().activation_backward(
        device_stream(grad),
        (DTYPE_CODES[grad.dtype], rows, cols),
        ActivationCall.of(activation, kept, weights, grad),
        grad.data_ptr(),
        address(sums),
        grad_pointers,
        pointers,
    )
    if sums is not None and grad_weights is not None:
        torch.sum(sums, 0, out=grad_weights)
    return grad_input if in_kernel else cast(grad_input.values, grad_request), output


def _new_tile_amax(x: Tensor, cols: int, request: Request) -> Tensor | None:
    """Room for it, if the output's `request` shows that backward will measure its result too."""
    scaling = request.scaling
    if scaling is None or scaling.granularity is not Granularity.TENSOR:
        return None
    if not scaling.measure or scaling.expected is not None or x.numel() < LARGE_INPUT:
        return None
    return x.new_empty(_tile_amax_shape(x.shape[0], cols, request.groups), dtype=torch.float32)


def _tile_amax_shape(rows: int, cols: int, groups: Groups | None) -> tuple[int, int, int]:
    return groups.tiles if groups else blocks(rows), blocks(cols), AMAX_PARTS


def _casts_halves_apart(gated: bool, cols: int, request: Request) -> bool:
    """Whether no block with a scale of its own, and no thread's write, straddles the two halves."""
    has_blocks = request.scaling and request.scaling.granularity is not Granularity.TENSOR
    return not gated or cols % (BLOCK if has_blocks else LANE) == 0


def _weighted(values: Tensor, weights: Tensor | None) -> Tensor:
    return values if weights is None else values * weights[:, None]


def _apply(function: Function, x: Tensor) -> Tensor:
    if function is Function.SILU:
        return F.silu(x)
    if function is Function.SQUARED_RELU:
        return F.relu(x).square()
    if function is Function.QUICK_GELU:
        return x * torch.sigmoid(QUICK_GELU_SLOPE * x)
    return F.gelu(x, approximate="tanh" if function is Function.GELU_TANH else "none")


def _chain(function: Function, grad: Tensor, x: Tensor) -> Tensor:
    if function is Function.SILU:
        return torch.ops.aten.silu_backward(grad, x)
    if function is Function.SQUARED_RELU:
        return 2 * F.relu(x) * grad
    if function is Function.QUICK_GELU:
        return torch.ops.aten.silu_backward(grad, QUICK_GELU_SLOPE * x)
    approximate = "tanh" if function is Function.GELU_TANH else "none"
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


def _gate_and_factor(x: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    (gate, factor), limit = x.chunk(2, dim=1), activation.limit
    if limit < math.inf:
        gate, factor = gate.clamp(max=limit), factor.clamp(-limit, limit)
    return gate, factor + activation.offset if activation.offset else factor


def _reference(x: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return _apply(activation.function, x)
    gate, factor = _gate_and_factor(x, activation)
    return _apply(activation.function, gate) * factor


def _reference_grad(grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
    function, grad = activation.function, grad.float()
    if not activation.gated:
        return _chain(function, grad, x)
    gate, factor = _gate_and_factor(x, activation)
    grads = _chain(function, grad, gate) * factor, _apply(function, gate) * grad
    if activation.limit < math.inf:
        first, second = x.chunk(2, dim=1)
        grads[0].masked_fill_(first > activation.limit, 0)
        grads[1].masked_fill_(second.abs() > activation.limit, 0)
    return torch.cat(grads, dim=1)
