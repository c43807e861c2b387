"""Attention's autograd function, for any strategy and kernel. Sinks are added outside both."""

from typing import Any

import torch
from torch import Tensor

from te_backend.attention.choice import Choice
from te_backend.attention.problem import Attended, Problem
from te_backend.layers.differentiation import Grads, first_order_only
from te_backend.ops.sinks import dot_heads, scale_heads
from te_backend.parallel.context.strategies import Local


def attention(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, sinks: Tensor | None, strategy: Local
) -> tuple[Tensor, Choice]:
    """The output, and the kernel that made its first piece."""
    choices: list[Choice] = []
    return _Attention.apply(choices, strategy, problem, q, k, v, problem.bias, sinks), choices[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        choices: list[Choice],
        strategy: Local,
        problem: Problem,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        output, lse, ctx.state = strategy.forward(q, k, v, problem)
        choices.append(ctx.state[0][0])
        if sinks is not None:  # one more key, whose value is zero
            without, lse = lse, lse.logaddexp(sinks.float())
            scale_heads(output, (without - lse).exp())
        ctx.strategy, ctx.problem = strategy, problem._replace(bias=None, mask=None)
        output = output.detach()
        ctx.save_for_backward(q, k, v, output, lse, bias, problem.mask, sinks)
        return output

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        q, k, v, output, lse, bias, mask, sinks = ctx.saved_tensors
        if bias is not None:
            bias = bias.detach().requires_grad_(ctx.needs_input_grad[6])
        problem, result = (
            ctx.problem._replace(bias=bias, mask=mask),
            Attended(output, lse, ctx.state),
        )
        grad_sinks = None
        if ctx.needs_input_grad[7]:
            grad_sinks = -((sinks - lse).exp() * dot_heads(grad, output)).sum((0, 1))
        return None, None, None, *ctx.strategy.backward(grad, q, k, v, result, problem), grad_sinks
