"""Grouped GEMMs whose epilogue is a gated activation, or its backward pass.

They give the bits of the GEMM and the activation's own kernel, one after the other.
"""

import torch
from torch import Tensor

from te_backend.ops.activation import (
    NO_OUTPUT,
    Activation,
    ActivationCall,
    ActivationInput,
    new_tile_amax,
)
from te_backend.ops.checks import check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, device_stream, kernels
from te_backend.ops.moe.grouped_gemm import BoundGroupedGemm
from te_backend.ops.operand import Operand, Request, allocate
from te_backend.ops.quantized import BLOCK, Fp8Matrix, Granularity, blocks

STORED_COLUMNS = 64  # that a warp writes at a time, and that must not straddle the two halves


def has_epilogue(activation: Activation, dtype: torch.dtype, cols: float, blockwise: bool) -> bool:
    """Whether the kernels take an activation with `cols` output features."""
    fits = cols % (BLOCK if blockwise else STORED_COLUMNS) == 0
    return fits and activation.gated and not activation.keeps_fp8 and dtype == torch.bfloat16


def gemm_activation(
    product: BoundGroupedGemm,
    a: Tensor | Fp8Matrix,
    activation: Activation,
    request: Request,
    weights: Tensor | None = None,
) -> tuple[Operand, ActivationInput]:
    """`activation_forward(product.of(a), ...)`, for forms that go by rows."""
    described, _memory = product.describe(a)
    rows, width = product.groups.rows, product.shape[0]
    _check(product, activation, width / 2, described.blockwise, request)
    if product.input_grad or request.transposed or request.column_sums:
        raise ValueError("the activation's epilogue follows a forward GEMM, and writes only rows")
    x = torch.empty(rows, width, dtype=product.dtype, device=product.groups.device)
    check_tensor("the rows' weights", weights, (rows,), x, torch.float32)
    output, pointers = allocate(x, rows, width // 2, request)
    kept = ActivationInput(x, tile_amax=new_tile_amax(x, width // 2, request))
    call = ActivationCall.of(activation, kept, weights, x)
    stream, shape = device_stream(x), (DTYPE_CODES[x.dtype], rows, width // 2)
    kernels().grouped_gemm_activation(stream, described, shape, call, pointers)
    if pointers.measure:  # The epilogue found the amax, and a cast can follow only now.
        pointers = pointers._replace(measure=False)
        kernels().activation_forward(stream, shape, call, pointers, NO_OUTPUT)
    return output, kept


def gemm_activation_backward(
    product: BoundGroupedGemm,
    grad: Tensor | Fp8Matrix,
    kept: ActivationInput,
    activation: Activation,
    grad_request: Request,
    output_request: Request,
    weights: Tensor | None = None,
    grad_weights: Tensor | None = None,
) -> tuple[Operand, Operand]:
    """`activation_backward(product.of(grad), ...)`, for requests that need no amax measured."""
    described, _memory = product.describe(grad)
    rows, cols, x = product.groups.rows, product.shape[1], kept.x
    for request in (grad_request, output_request):
        _check(product, activation, cols, described.blockwise, request)
    assert isinstance(x, Tensor) and kept.bias is None and product.input_grad
    product.groups.check(rows, x)
    check_tensor("the activation's input", x, (rows, 2 * cols), x, product.dtype)
    for vector in (weights, grad_weights):
        check_tensor("the rows' weights", vector, (rows,), x, torch.float32)
    grad_input, grad_pointers = allocate(x, rows, 2 * cols, grad_request)
    output, pointers = allocate(x, rows, cols, output_request)
    if grad_pointers.measure or pointers.measure:
        raise ValueError("an epilogue cannot measure its result's amax before it casts")
    sums = None if weights is None else weights.new_empty(blocks(cols), rows)
    kernels().grouped_gemm_activation_backward(
        device_stream(x),
        described,
        (DTYPE_CODES[x.dtype], rows, cols),
        ActivationCall.of(activation, kept, weights, x),
        address(sums),
        grad_pointers,
        pointers,
    )
    if sums is not None and grad_weights is not None:
        torch.sum(sums, 0, out=grad_weights)
    return grad_input, output


def _check(
    product: BoundGroupedGemm,
    activation: Activation,
    cols: float,
    blockwise: bool,
    request: Request,
) -> None:
    blockwise |= bool(request.scaling and request.scaling.granularity is not Granularity.TENSOR)
    if not has_epilogue(activation, product.dtype, cols, blockwise):
        raise ValueError(f"no epilogue has {activation} on {cols} features of {product.dtype}")
    if request.groups is not product.groups:
        raise ValueError("an epilogue's results must have the GEMM's groups")
