"""Bias-dropout-add: alone, and as one autograd node with the linear layer before it.

In that node, the kernel that masks the gradient writes FP8 for the GEMMs. Both give the same bits.
"""

from typing import Any

from torch import Tensor

from te_backend.layers.core import LinearCall
from te_backend.layers.dense.functions import linear_forward, rebuilt_input, save, saved
from te_backend.layers.dense.linear import Linear
from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.gradients import vector_grad
from te_backend.layers.shapes import as_rows, check_input, from_rows
from te_backend.ops.dropout import Dropout, bias_dropout_add
from te_backend.ops.operand import PLAIN, Operand, Request


def linear_dropout_add(
    layer: Linear, x: Tensor, residual: Tensor, probability: float, skip_bias_add: bool
) -> Tensor:
    """`residual + dropout(layer(x))`. With `skip_bias_add` the bias joins the rounded product."""
    check_input(x, layer.weight)
    call, late_bias = layer._call(not skip_bias_add), layer.bias if skip_bias_add else None
    return _LinearDropoutAdd.apply(
        call, layer._keeps_input, probability, residual, late_bias, x, call.weight, call.bias
    )


def dropout_forward(
    rows: Tensor, bias: Tensor | None, residual: Tensor, probability: float
) -> tuple[Tensor, Tensor]:
    """The output, and the seed of its mask."""
    dropout = Dropout.draw(probability, rows.device)
    return bias_dropout_add(rows, bias, residual, dropout, PLAIN).values, dropout.seed


def dropout_backward(
    grad: Tensor, bias: Tensor | None, dropout: Dropout, request: Request
) -> tuple[Operand, Tensor | None]:
    """The input's gradient in the requested forms, and that of the bias."""
    if bias is not None and bias.requires_grad:
        request = request._replace(column_sums=True)
    masked = bias_dropout_add(grad, None, None, dropout, request)
    return masked, vector_grad(bias, masked.column_sums, accumulate=False)


class BiasDropoutAdd(DirectFunction):
    """`residual + dropout(x + bias)`."""

    @staticmethod
    def forward(
        ctx: Any, probability: float, residual: Tensor, bias: Tensor | None, x: Tensor
    ) -> Tensor:
        output, seed = dropout_forward(as_rows(x), bias, as_rows(residual), probability)
        ctx.probability, ctx.bias = probability, bias
        ctx.save_for_backward(seed)
        return from_rows(output, x.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        dropout = Dropout(ctx.probability, *ctx.saved_tensors)
        masked, grad_bias = dropout_backward(as_rows(grad), ctx.bias, dropout, PLAIN)
        return None, grad, grad_bias, masked.values.view(*grad.shape)


class _LinearDropoutAdd(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        call: LinearCall,
        keep_input: bool,
        probability: float,
        residual: Tensor,
        late_bias: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        product, kept = linear_forward(call, as_rows(x), keep_input)
        output, seed = dropout_forward(product, late_bias, as_rows(residual), probability)
        ctx.call, ctx.probability, ctx.late_bias, ctx.shape = call, probability, late_bias, x.shape
        save(ctx, kept, seed, weight)
        return from_rows(output, residual.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        call, (kept, seed, _), needs_input_grad = ctx.call, saved(ctx), ctx.needs_input_grad[5]
        dropout, request = Dropout(ctx.probability, seed), call.grad_request(needs_input_grad)
        grad, grad_late_bias = dropout_backward(
            as_rows(grad_output), ctx.late_bias, dropout, request
        )
        grad_rows, *grads = call.backward(grad, rebuilt_input(call, kept), needs_input_grad)
        grad_input = None if grad_rows is None else grad_rows.view(*ctx.shape)
        return None, None, None, grad_output, grad_late_bias, grad_input, *grads
