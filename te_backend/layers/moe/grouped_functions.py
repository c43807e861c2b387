"""The autograd functions of experts.

The fused MLP and the single layers keep the same tensors for backward, and give the same bits.
Neither keeps the activation's output. A node that permutes too keeps tokens in place of rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.layers.dense.functions import (
    LinearFunction,
    save,
    saved,
)
from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.handoff import Handoff
from te_backend.layers.moe import fused_gemms
from te_backend.layers.moe.grouped_call import GroupedCall
from te_backend.layers.moe.parameter_stack import ParameterStack
from te_backend.layers.shapes import as_rows, from_rows
from te_backend.ops.activation import (
    Activation,
    ActivationInput,
    activation_backward,
    activation_forward,
)
from te_backend.ops.cast import cast, sum_groups
from te_backend.ops.groups import Groups
from te_backend.ops.moe.biases import BiasGrads, RowBiases, add_biases, biases_backward
from te_backend.ops.moe.permute import unpermute
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import EMPTY, NOTHING, PLAIN, Operand


class _Origin(NamedTuple):
    """What an activation's output can be rebuilt from, so long as it is at this `version`."""

    activation: Activation
    kept: ActivationInput
    weights: Tensor | None
    groups: Groups
    version: int = 0


def linear(call: GroupedCall, x: Tensor, keep_input: bool) -> Tensor:
    origin = getattr(x, "_origin", None)
    if origin and origin.version == x._version and origin.groups is call.groups:
        return _LinearAfterActivation.apply(call, origin, x, call.weight, call.bias)
    return LinearFunction.apply(call, keep_input, x, call.weight, call.bias)


def activate(
    hidden: Tensor, activation: Activation, weights: Tensor | None, groups: Groups
) -> Tensor:
    """The activation, times one weight for each row."""
    origins: list[_Origin] = []
    output = _Activation.apply(origins, activation, groups, hidden, weights)
    if output.requires_grad:
        output._origin = origins[0]._replace(version=output._version)
    return output


def mlp(
    up: GroupedCall,
    activation: Activation,
    make_down: Callable[[], GroupedCall],
    x: Tensor,
    weights: Tensor | None,
    permutation: TokenPermutation | None,
    make_biases: Callable[[torch.dtype], ParameterStack] | None = None,
    addends: Sequence[Tensor] = (),
) -> Tensor:
    """With a `permutation`, `x` and the result are tokens, whose permuted copy is never stored.
    The biases of `make_biases` are added to the rows as by `add_weighted_biases`. Any `addends`
    are added to the tokens in turn, and give the result their [..., features] shape."""
    handoff = Handoff()
    before = _Upstream(up, activation, permutation, weights)
    link = _MlpUp.apply(handoff, before, x, up.weight, up.bias)
    down = make_down()
    stack = make_biases(x.dtype) if make_biases else None
    after = _Downstream(up, activation, down, stack, permutation, x.requires_grad)
    biases = stack.tensor if stack else None
    return _MlpDown.apply(handoff, after, link, weights, biases, down.weight, down.bias, *addends)


def stack_biases(biases: Sequence[Tensor], dtype: torch.dtype, accumulate: bool) -> ParameterStack:
    members = [(bias if bias.dtype is dtype else bias.to(dtype)).contiguous() for bias in biases]
    return ParameterStack(members, accumulate)


def add_weighted_biases(
    rows: Tensor, biases: Sequence[Tensor], weights: Tensor, groups: Groups, accumulate: bool
) -> Tensor:
    """Adds to each row its group's bias, times the row's weight."""
    stack = stack_biases(biases, rows.dtype, accumulate)
    return _WeightedBiases.apply(stack, groups, rows, stack.tensor, weights.contiguous())


class _Upstream(NamedTuple):
    """FC1's GEMM and what its kernel may take on. The weights' gradient is `_MlpDown`'s."""

    up: GroupedCall
    activation: Activation
    permutation: TokenPermutation | None
    weights: Tensor | None


class _MlpUp(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any, handoff: Handoff, before: _Upstream, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        (up, activation, permutation, weights), x = before, as_rows(x)
        rows, hidden = fused_gemms.first_layer(up, x, permutation, activation, weights)
        ctx.up, ctx.permutation = up, permutation
        save(ctx, (rows.transposed or x) if up.needs_weight_grad else None)
        return handoff.link(ctx, x, hidden)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, _: None) -> Grads:
        up, permutation = ctx.up, ctx.permutation
        (grad_hidden,), (x,) = ctx.handoff.take(), saved(ctx)
        if isinstance(x, Tensor):
            rows = fused_gemms.rows_of(x, permutation, up.rebuild_request())
        else:
            rows = Operand(transposed=x)
        grad_input, *grads = up.backward(grad_hidden, rows, ctx.needs_input_grad[2])
        if permutation is not None and grad_input is not None:
            grad_input = unpermute(grad_input, permutation)
        return None, None, grad_input, *grads


class _Downstream(NamedTuple):
    """What follows FC1's GEMM in the experts' MLP."""

    up: GroupedCall
    activation: Activation
    down: GroupedCall
    biases: ParameterStack | None
    permutation: TokenPermutation | None
    needs_input_grad: bool


class _MlpDown(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        handoff: Handoff,
        after: _Downstream,
        link: Tensor,
        weights: Tensor | None,
        bias_values: Tensor | None,
        down_weight: Tensor,
        down_bias: Tensor | None,
        *addends: Tensor,
    ) -> Tensor:
        down, permutation = after.down, after.permutation
        activated, kept = fused_gemms.activate(
            handoff.take()[1], after.activation, down.input_request(), weights
        )
        output = down.forward(activated)
        ctx.handoff, ctx.after, ctx.addends = handoff, after, len(addends)
        save(ctx, weights, bias_values, *kept)
        biases = _row_biases(bias_values, weights, down.groups)
        if permutation is None:
            return output if biases is None else add_biases(output, biases)
        tokens = unpermute(output, permutation, biases=biases, addends=[*map(as_rows, addends)])
        return from_rows(tokens, addends[0].shape) if addends else tokens

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        up, activation, down, stack, permutation, needs_input_grad = ctx.after
        weights, bias_values, *kept = saved(ctx)
        hidden, of_addends = ActivationInput(*kept), (grad_output,) * ctx.addends
        grad_output, request = as_rows(grad_output), down.grad_request()
        biases = _row_biases(bias_values, weights, down.groups)
        of_biases = biases and biases_backward(grad_output, biases, request, permutation)
        grad = (
            of_biases.rows if of_biases else fused_gemms.rows_of(grad_output, permutation, request)
        )
        grad_weights = None if weights is None else torch.empty_like(weights)
        grad_hidden, grads = fused_gemms.second_layer_backward(
            down, grad, hidden, activation, up.grad_request(needs_input_grad), weights, grad_weights
        )
        if ctx.needs_input_grad[2]:
            ctx.handoff.give(grad_hidden)
        if not of_biases or grad_weights is None:
            return None, None, None, grad_weights, None, *grads, *of_addends
        grad_biases = _bias_grad(stack, of_biases, down.groups)
        return None, None, None, of_biases.weights + grad_weights, grad_biases, *grads, *of_addends


def _row_biases(values: Tensor | None, weights: Tensor | None, groups: Groups) -> RowBiases | None:
    return None if values is None or weights is None else RowBiases(values, weights, groups)


class _Activation(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        origins: list[_Origin],
        activation: Activation,
        groups: Groups,
        hidden: Tensor,
        weights: Tensor | None,
    ) -> Tensor:
        ctx.activation, ctx.request = activation, PLAIN.within(groups)
        output, kept = activation_forward(as_rows(hidden), activation, ctx.request, weights)
        origins.append(_Origin(activation, kept, weights, groups))
        save(ctx, weights, *kept)
        return output.values

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        weights, *kept = saved(ctx)
        grad_weights = None if weights is None else torch.empty_like(weights)
        grad_hidden, _ = activation_backward(
            as_rows(grad),
            ActivationInput(*kept),
            ctx.activation,
            ctx.request,
            NOTHING.within(ctx.request.groups),
            weights,
            grad_weights,
        )
        return None, None, None, grad_hidden.values, grad_weights


class _LinearAfterActivation(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any, call: GroupedCall, origin: _Origin, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        ctx.call, ctx.activation = call, origin.activation
        save(ctx, origin.weights, *origin.kept)
        return call.forward(cast(x, call.input_request()))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        call, (weights, *kept) = ctx.call, saved(ctx)
        grad = cast(as_rows(grad_output), call.grad_request())
        whole_grad = call.receive_grad(grad)
        grad_input, x = call.input_grad(whole_grad).wait(), EMPTY
        if call.needs_weight_grad:
            requests = (NOTHING.within(call.groups), call.rebuild_request())
            _, x = activation_backward(
                grad_input, ActivationInput(*kept), ctx.activation, *requests, weights
            )
        grad_weight = call.weight_grad(whole_grad, call.receive_input(x))
        return None, None, grad_input, grad_weight, call.bias_grad(grad)


class _WeightedBiases(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        stack: ParameterStack,
        groups: Groups,
        rows: Tensor,
        biases: Tensor,
        weights: Tensor,
    ) -> Tensor:
        ctx.stack, ctx.groups = stack, groups
        ctx.save_for_backward(biases, weights)
        return add_biases(as_rows(rows), RowBiases(biases, weights, groups))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        biases, weights = ctx.saved_tensors
        grads = biases_backward(
            as_rows(grad_output), RowBiases(biases, weights, ctx.groups), NOTHING
        )
        return None, None, grad_output, _bias_grad(ctx.stack, grads, ctx.groups), grads.weights


def _bias_grad(stack: ParameterStack, grads: BiasGrads, groups: Groups) -> Tensor | None:
    if not stack.tensor.requires_grad:
        return None
    return stack.gradient(partial(sum_groups, grads.bias_sums, groups))
