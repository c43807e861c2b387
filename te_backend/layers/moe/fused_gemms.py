"""The GEMMs beside the experts' activation, with whatever else their kernel can take on.

On Hopper it gathers tokens as it loads them, and applies the activation or its gradient to its
sums. The bits are those of the separate kernels, which run everywhere else.
"""

from typing import NamedTuple

from torch import Tensor

from te_backend.layers.dense.functions import activated_linear_backward
from te_backend.layers.differentiation import Grads
from te_backend.layers.moe.grouped_call import GroupedCall
from te_backend.ops.activation import Activation, ActivationInput, activation_forward
from te_backend.ops.cast import cast
from te_backend.ops.moe.activated_gemm import (
    gemm_activation,
    gemm_activation_backward,
    has_epilogue,
)
from te_backend.ops.moe.permute import permute
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import Operand, Request
from te_backend.ops.quantized import Granularity


class Activated(NamedTuple):
    """What FC1's epilogue made, for an FC2 that turns out to make this `request`."""

    request: Request
    output: Operand
    kept: ActivationInput


def rows_of(matrix: Tensor, permutation: TokenPermutation | None, request: Request) -> Operand:
    return cast(matrix, request) if permutation is None else permute(matrix, permutation, request)


def first_layer(
    up: GroupedCall,
    x: Tensor,
    permutation: TokenPermutation | None,
    activation: Activation,
    weights: Tensor | None,
) -> tuple[Operand, Tensor | Activated]:
    """FC1's input as it was cast, and its result for `activate`."""
    # Tokens that several experts share are smaller than the FP8 copy of their rows.
    request = up.input_request(keep_transposed=x.shape[0] >= up.groups.rows)
    if not up.can_fuse():
        rows = rows_of(x, permutation, request)
        return rows, up.forward(rows)
    token_of_row = None
    if permutation is not None and _can_gather(x, request):
        permutation.check(x.shape[0], up.groups.rows, x)
        rows, token_of_row = cast(x, request.within(None)), permutation.token_of_row
    else:
        rows = rows_of(x, permutation, request)
    product = up.forward_gemm(rows, token_of_row)
    # FC2 cannot be asked yet, since its weight may still be on its way. It mostly wants the same.
    request = request._replace(transposed=False)
    cols, is_blockwise = product.shape[0] / 2, _is_blockwise(request)
    if _has_history(request) or not has_epilogue(activation, product.dtype, cols, is_blockwise):
        return rows, product.of(rows.matrix())
    results = gemm_activation(product, rows.matrix(), activation, request, weights)
    return rows, Activated(request, *results)


def activate(
    hidden: Tensor | Activated, activation: Activation, request: Request, weights: Tensor | None
) -> tuple[Operand, ActivationInput]:
    if isinstance(hidden, Tensor):
        return activation_forward(hidden, activation, request, weights)
    if not _has_history(request) and request == hidden.request:
        return hidden.output, hidden.kept
    assert isinstance(hidden.kept.x, Tensor)
    return activation_forward(hidden.kept.x, activation, request, weights)


def second_layer_backward(
    down: GroupedCall,
    grad: Operand,
    kept: ActivationInput,
    activation: Activation,
    request: Request,
    weights: Tensor | None,
    grad_weights: Tensor | None,
) -> tuple[Operand, Grads]:
    """As `activated_linear_backward`."""
    again = down.rebuild_request()
    is_blockwise = any(map(_is_blockwise, (request, again, grad)))
    if not (
        down.can_fuse()
        and has_epilogue(activation, down.weight.dtype, down.weight.shape[2], is_blockwise)
        and not (_measures(request) or _measures(again))
    ):
        return activated_linear_backward(
            down, grad, kept, activation, request, weights, grad_weights
        )
    grad_hidden, activated = gemm_activation_backward(
        down.input_grad_gemm(),
        grad.matrix(),
        kept,
        activation,
        request,
        again,
        weights,
        grad_weights,
    )
    whole_grad = down.receive_grad(grad)
    return grad_hidden, down.parameter_grads(grad, whole_grad, down.receive_input(activated))


def _can_gather(tokens: Tensor, request: Request) -> bool:
    """With a scale for each expert, a token has other bytes in each."""
    is_shared = request.scaling is None or _is_blockwise(request)
    return is_shared and not request.transposed and tokens.shape[0] > 0


def _is_blockwise(forms: Request | Operand) -> bool:
    return forms.scaling is not None and forms.scaling.granularity is not Granularity.TENSOR


def _has_history(request: Request) -> bool:
    scaling = request.scaling
    return scaling is not None and not (scaling.expected is None and scaling.record is None)


def _measures(request: Request) -> bool:
    return request.scaling is not None and request.scaling.measure and not _is_blockwise(request)
