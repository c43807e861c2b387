"""Runs of layers as single autograd nodes, in which each kernel writes FP8 for the next GEMM.

They round wherever the single layers do, so both ways give the same bits.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.layers.core import LinearCall
from te_backend.layers.dense.functions import (
    NormLinearCall,
    activated_linear_backward,
    norm_grads,
    save,
    saved,
)
from te_backend.layers.dense.linear import Linear, NormLinear
from te_backend.layers.dense.norm import LayerNorm, RMSNorm
from te_backend.layers.differentiation import Grads, first_order_only
from te_backend.layers.gradients import vector_grad
from te_backend.layers.shapes import as_rows, check_input, from_rows
from te_backend.ops.activation import Activation, activation_forward
from te_backend.ops.cast import cast
from te_backend.ops.norm import Norm, NormInput, norm_forward
from te_backend.ops.operand import PLAIN
from te_backend.ops.rope import Rotation, gather_heads


class Heads(NamedTuple):
    """How a projection's output divides: for each group, its queries, one key and one value."""

    groups: int
    queries_per_group: int
    head_dim: int


def project_qkv(
    layer: NormLinear,
    x: Tensor,
    heads: Heads,
    rotation: Rotation | None,
    qk_norms: Sequence[LayerNorm | RMSNorm] = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Norm, projection and RoPE of [sequence, batch, features]. `qk_norms`, if given, are those of
    the queries and of the keys, and come before RoPE.

    Returns query, key and value as [sequence, batch, heads, head_dim], then `x` for use as the
    residual, whose gradient the norm's kernel then adds in.
    """
    check_input(x, layer.weight)
    call = layer._norm_call()
    norms = [_HeadNorm(module._norm(), module._accumulate_main_grad) for module in qk_norms]
    of_norms = (parameter for head in norms for parameter in (head.norm.weight, head.norm.bias))
    return _ProjectQkv.apply(call, heads, rotation, norms, x, *call.parameters, *of_norms)


def mlp(
    first: NormLinear,
    activation: Activation,
    second: Linear,
    x: Tensor,
    branch: Tensor | None = None,
    skip_bias_add: bool = False,
) -> Tensor:
    """`second(activation(first(x)))`. With a `branch`, the input is `x + branch`, and is added to
    the output as its residual.

    With `skip_bias_add` the GEMMs add no bias, as in Megatron's MLP. The first bias joins the
    rounded product, and the second is left to the caller.
    """
    check_input(x, first.weight)
    up, down = first._norm_call(not skip_bias_add), second._call(not skip_bias_add)
    hidden_bias = first.bias if skip_bias_add else None
    parameters = (*up.parameters, down.weight, down.bias)
    return _Mlp.apply(up, activation, down, x, branch, hidden_bias, *parameters)


class _HeadNorm(NamedTuple):
    """Over each head of a [sequence, batch, group, head, head_dim] view."""

    norm: Norm
    accumulate_main_grad: bool

    def forward(self, part: Tensor) -> tuple[Tensor, NormInput]:
        rows = gather_heads([part], None, PLAIN).values.view(-1, part.shape[-1])
        output, kept = norm_forward(rows, self.norm, PLAIN)
        return output.values.view(part.shape), kept

    def backward(
        self, grad: Tensor, rotation: Rotation | None, kept: NormInput
    ) -> tuple[Tensor, Grads]:
        """`grad` is that of the rotated output."""
        rows = gather_heads([grad], rotation, PLAIN, inverse=True).values.view(kept.x.shape)
        grad_input, *others = norm_grads(rows, kept, self.norm, self.accumulate_main_grad)
        return grad_input.view(grad.shape), tuple(others)


class _ProjectQkv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: NormLinearCall,
        heads: Heads,
        rotation: Rotation | None,
        norms: Sequence[_HeadNorm],
        x: Tensor,
        *parameters: Tensor | None,
    ) -> tuple[Tensor, ...]:
        packed, kept = call.forward(as_rows(x))
        groups, queries, head_dim = heads
        packed = packed.view(-1, x.shape[1], groups, queries + 2, head_dim)
        parts, all_kept = list(packed.split_with_sizes((queries, 1, 1), 3)), [*kept]
        for index, norm in enumerate(norms):
            parts[index], kept = norm.forward(parts[index])
            all_kept += kept
        ctx.call, ctx.heads, ctx.rotation, ctx.norms = call, heads, rotation, norms
        ctx.save_for_backward(*all_kept, *parameters)

        if rotation is None and queries == 1 and not norms:  # attention reads these where they lie
            return *packed.unbind(3), x
        unpacked = gather_heads(parts, rotation, PLAIN).values
        unpacked = unpacked.view(-1, x.shape[1], groups * (queries + 2), head_dim)
        return *unpacked.split_with_sizes((groups * queries, groups, groups), 2), x

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        *grad_qkv, grad_residual = grads
        call, tensors = ctx.call, iter(ctx.saved_tensors)
        kept = NormInput(*islice(tensors, 3))
        parts = [grad.unflatten(2, (ctx.heads.groups, -1)) for grad in grad_qkv]
        of_norms: Grads = ()
        for index, norm in enumerate(ctx.norms):
            of_head = NormInput(*islice(tensors, 3))
            parts[index], of_norm = norm.backward(parts[index], ctx.rotation, of_head)
            of_norms += of_norm
        rotation, request = None if ctx.norms else ctx.rotation, call.linear.grad_request()
        grad = gather_heads(parts, rotation, request, inverse=True, grouped=True)
        grad_input, of_call = call.backward(grad, kept, as_rows(grad_residual))
        return None, None, None, None, grad_input.view(grad_residual.shape), *of_call, *of_norms


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        up: NormLinearCall,
        activation: Activation,
        down: LinearCall,
        x: Tensor,
        branch: Tensor | None,
        hidden_bias: Tensor | None,
        *parameters: Tensor | None,
    ) -> Tensor:
        hidden, kept = up.forward(as_rows(x), None if branch is None else as_rows(branch))
        if hidden_bias is not None:
            hidden += hidden_bias
        activated, kept_hidden = activation_forward(hidden, activation, down.input_request())
        del hidden
        output = down.forward(activated)
        ctx.calls, ctx.has_residual = (up, activation, down), branch is not None
        ctx.hidden_bias = hidden_bias
        save(ctx, kept_hidden, *kept, *parameters)
        return from_rows(output if branch is None else output.add_(kept.x), x.shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        up, activation, down = ctx.calls
        hidden, *kept = saved(ctx)[:4]
        grad_rows = as_rows(grad_output)
        grad = cast(grad_rows, down.grad_request())
        request = up.linear.grad_request()
        if ctx.needs_input_grad[5]:
            request = request._replace(column_sums=True)
        grad_hidden, down_grads = activated_linear_backward(down, grad, hidden, activation, request)
        del grad
        grad_bias = vector_grad(
            ctx.hidden_bias, grad_hidden.column_sums, up.linear.accumulate_main_grad
        )
        grad_residual = grad_rows if ctx.has_residual else None
        grad_input, up_grads = up.backward(grad_hidden, NormInput(*kept), grad_residual)
        grad_input = grad_input.view(grad_output.shape)
        grad_branch = grad_input if ctx.has_residual else None
        return None, None, None, grad_input, grad_branch, grad_bias, *up_grads, *down_grads
