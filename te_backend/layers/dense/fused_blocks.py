"""Runs of layers as few autograd nodes, in which each kernel writes FP8 for the next GEMM.

They round wherever the single layers do, so both ways give the same bits.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.layers.dense.dropout import dropout_backward, dropout_forward
from te_backend.layers.dense.functions import (
    LinearFunction,
    NormLinearCall,
    NormLinearFunction,
    ResidualNormFunction,
    activated_linear_backward,
    norm_parameter_grads,
    save,
    saved,
)
from te_backend.layers.dense.linear import Linear, NormLinear
from te_backend.layers.dense.lora import DenseCall, Lora, with_lora
from te_backend.layers.dense.norm import LayerNorm, NormModule, RMSNorm
from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.gradients import vector_grad
from te_backend.layers.handoff import Handoff, nothing_to_wait_for
from te_backend.layers.shapes import as_rows, check_input, from_rows
from te_backend.ops.activation import Activation, ActivationInput, activation_forward
from te_backend.ops.cast import cast
from te_backend.ops.dropout import Dropout
from te_backend.ops.norm import Norm, NormInput
from te_backend.ops.operand import PLAIN, Request
from te_backend.ops.qk_norm import qk_norm_backward, qk_norm_forward
from te_backend.ops.rope import Rotation, gather_heads


class Heads(NamedTuple):
    """How a projection's output divides: for each group, its queries, one key and one value."""

    groups: int
    queries_per_group: int
    head_dim: int


def lora_linear(layer: Linear, lora: Lora | None, x: Tensor, with_bias: bool) -> Tensor:
    """A frozen layer, its norm if it has one, and its adapter."""
    check_input(x, layer.weight)
    if isinstance(layer, NormLinear):
        norm_call = layer._norm_call(with_bias, lora)
        return NormLinearFunction.apply(norm_call, x, *norm_call.parameters)
    call, keep_input = with_lora(layer._call(with_bias), lora), True
    return LinearFunction.apply(call, keep_input, x, *call.parameters)


def project_qkv(
    layer: NormLinear,
    x: Tensor,
    heads: Heads,
    rotation: Rotation | None,
    qk_norms: Sequence[LayerNorm | RMSNorm] = (),
    lora: Lora | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Norm, projection and RoPE of [sequence, batch, features]. `qk_norms`, if given, are those of
    the queries and of the keys, and come before RoPE.

    Returns query, key and value as [sequence, batch, heads, head_dim], then `x` for use as the
    residual, whose gradient the norm's kernel then adds in.
    """
    check_input(x, layer.weight)
    call = layer._norm_call(lora=lora)
    norms = [module._norm() for module in qk_norms]
    accumulate = [module._accumulate_main_grad for module in qk_norms]
    parameters = (*call.parameters, *[one for norm in norms for one in (norm.weight, norm.bias)])
    return _ProjectQkv.apply(call, heads, rotation, norms, accumulate, x, *parameters)


def residual_norm(
    layer: NormModule, x: Tensor, branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`layer(x + branch)`, and then that sum for use as the residual."""
    norm, accumulate = layer._norm(), layer._accumulate_main_grad
    check_input(x, norm.weight)
    return ResidualNormFunction.apply(norm, accumulate, x, branch, norm.weight, norm.bias)


def mlp(
    first: NormLinear,
    activation: Activation,
    second: Linear,
    x: Tensor,
    branch: Tensor | None = None,
    skip_bias_add: bool = False,
    wait_for_second: Callable[[], None] = nothing_to_wait_for,
    first_lora: Lora | None = None,
    second_lora: Lora | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`second(activation(first(x)))`. With a `branch`, the input is `x + branch`, and is added to
    the output as its residual.

    With `skip_bias_add` the GEMMs add no bias, as in Megatron's MLP. The first bias joins the
    rounded product, and the second is left to the caller. `wait_for_second` is called before
    anything of `second` is read.

    With a `dropout` probability the block ends in bias-dropout-add. It then adds the second bias
    itself, and its input is the residual even without a `branch`.
    """
    check_input(x, first.weight)
    up, handoff = first._norm_call(not skip_bias_add, first_lora), Handoff()
    hidden_bias = first.bias if skip_bias_add else None
    has_residual = branch is not None or dropout > 0
    link = _MlpUp.apply(handoff, up, has_residual, x, branch, hidden_bias, *up.parameters)
    wait_for_second()
    down = with_lora(second._call(not skip_bias_add), second_lora)
    sums_hidden = hidden_bias is not None and hidden_bias.requires_grad
    after = _Downstream(up.linear, activation, down, sums_hidden, x.shape, dropout)
    late_bias = second.bias if skip_bias_add and dropout else None
    return _MlpDown.apply(handoff, after, link, late_bias, *down.parameters)


class _ProjectQkv(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        call: NormLinearCall,
        heads: Heads,
        rotation: Rotation | None,
        qk_norms: Sequence[Norm],
        accumulate: Sequence[bool],
        x: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        packed, kept = call.forward(as_rows(x))
        groups, queries, head_dim = heads
        packed = packed.view(-1, x.shape[1], groups, queries + 2, head_dim)
        parts = packed.split_with_sizes((queries, 1, 1), 3)
        ctx.call, ctx.heads, ctx.rotation = call, heads, rotation
        ctx.norms, ctx.accumulate = qk_norms, accumulate
        intermediate = call.linear.take_intermediate()
        ctx.save_for_backward(*kept, packed if qk_norms else None, intermediate, *parameters)

        if qk_norms:  # Backward needs `packed`, so attention reads the values where they lie.
            return *qk_norm_forward(parts, ctx.norms, rotation), parts[2].squeeze(3), x
        if rotation is None and queries == 1:  # attention reads all three where they lie
            return *packed.unbind(3), x
        unpacked = gather_heads(parts, rotation, PLAIN).values
        unpacked = unpacked.view(-1, x.shape[1], groups * (queries + 2), head_dim)
        return *unpacked.split_with_sizes((groups * queries, groups, groups), 2), x

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        *grad_qkv, grad_residual = grads
        call, (*kept, packed, intermediate) = ctx.call, ctx.saved_tensors[:5]
        call.linear.restore_intermediate(intermediate)
        groups, queries, _ = ctx.heads
        parts = [torch.unflatten(grad, 2, (groups, -1)) for grad in grad_qkv]
        request = call.linear.grad_request()
        of_norms: Grads = ()
        if ctx.norms:
            inputs = packed.split_with_sizes((queries, 1, 1), 3)
            grad, sums = qk_norm_backward(parts, inputs, ctx.norms, ctx.rotation, request)
            for norm, of_norm, accumulate in zip(ctx.norms, sums, ctx.accumulate, strict=True):
                of_norms += norm_parameter_grads(norm, of_norm, accumulate)
        else:
            grad = gather_heads(parts, ctx.rotation, request, inverse=True, grouped=True)
        grad_input, of_call = call.backward(grad, NormInput(*kept), as_rows(grad_residual))
        grad_input = grad_input.view(*grad_residual.shape)
        return None, None, None, None, None, grad_input, *of_call, *of_norms


class _MlpUp(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        handoff: Handoff,
        up: NormLinearCall,
        has_residual: bool,
        x: Tensor,
        branch: Tensor | None,
        hidden_bias: Tensor | None,
        *parameters: Tensor | None,
    ) -> Tensor:
        hidden, kept = up.forward(as_rows(x), None if branch is None else as_rows(branch))
        ctx.up, ctx.hidden_bias, ctx.shape = up, hidden_bias, x.shape
        ctx.save_for_backward(*kept, up.linear.take_intermediate(), *parameters)
        return handoff.link(ctx, hidden, hidden_bias, kept.x if has_residual else None)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, _: None) -> Grads:
        up, (grad_hidden, grad_residual) = ctx.up, ctx.handoff.take()
        accumulate = up.linear.accumulate_main_grad
        grad_bias = vector_grad(ctx.hidden_bias, grad_hidden.column_sums, accumulate)
        *kept, intermediate = ctx.saved_tensors[:4]
        up.linear.restore_intermediate(intermediate)
        grad_input, grads = up.backward(grad_hidden, NormInput(*kept), grad_residual)
        grad_input = grad_input.view(*ctx.shape)
        grad_branch = grad_input if ctx.needs_input_grad[4] else None
        return None, None, None, grad_input, grad_branch, grad_bias, *grads


class _Downstream(NamedTuple):
    """What follows FC1's GEMM in a dense MLP."""

    up: DenseCall
    activation: Activation
    down: DenseCall
    sums_hidden: bool  # whether a bias that was added after that GEMM learns
    shape: torch.Size
    dropout: float  # its probability

    def hidden_grad_request(self) -> Request:
        request = self.up.grad_request()
        return request._replace(column_sums=True) if self.sums_hidden else request


class _MlpDown(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        handoff: Handoff,
        after: _Downstream,
        link: Tensor,
        late_bias: Tensor | None,
        *parameters: Tensor | None,
    ) -> Tensor:
        hidden, hidden_bias, residual = handoff.take()
        activated, kept = activation_forward(
            hidden, after.activation, after.down.input_request(), bias=hidden_bias
        )
        del hidden
        output, seed = after.down.forward(activated), None
        del activated
        if after.dropout:
            output, seed = dropout_forward(output, late_bias, residual, after.dropout)
        elif residual is not None:
            output += residual
        ctx.handoff, ctx.after, ctx.has_residual = handoff, after, residual is not None
        ctx.late_bias = late_bias
        save(ctx, after.down.take_intermediate(), seed, *kept, *parameters)
        return from_rows(output, after.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        after, grad_rows = ctx.after, as_rows(grad_output)
        intermediate, seed, *kept = saved(ctx)[:5]
        after.down.restore_intermediate(intermediate)
        request = after.down.grad_request()
        if after.dropout:
            dropout = Dropout(after.dropout, seed)
            grad, grad_late_bias = dropout_backward(grad_rows, ctx.late_bias, dropout, request)
        else:
            grad, grad_late_bias = cast(grad_rows, request), None
        grad_hidden, grads = activated_linear_backward(
            after.down, grad, ActivationInput(*kept), after.activation, after.hidden_grad_request()
        )
        if ctx.needs_input_grad[2]:
            ctx.handoff.give(grad_hidden, grad_rows if ctx.has_residual else None)
        return None, None, None, grad_late_bias, *grads
