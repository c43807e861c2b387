"""`gemm` where code would call torch's own product, whose cuBLAS may lose a sum's last terms."""

from typing import Any

import torch
from torch import Tensor

from te_backend.ops.gemm import gemm


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`[m, k] @ [k, n] + bias` as `dtype`, which autograd and torch.compile can follow.

    A shape always takes the same algorithm, so that recompute and replicas round alike.
    """
    is_followed = torch.is_grad_enabled() or torch.compiler.is_compiling()
    return (_operator if is_followed else _compute)(a, b, dtype, bias)


def _compute(a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    return gemm(a, b.t(), dtype, bias=bias, deterministic=True)


_operator = torch.library.custom_op("te_backend::matmul", _compute, mutates_args=())


@_operator.register_fake
def _(a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (wants_a, wants_b, _, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
    dtype = torch.promote_types(grad.dtype, a.dtype)
    return (
        _operator(grad.to(dtype), b.t().to(dtype), a.dtype, None) if wants_a else None,
        _operator(grad.t().to(dtype), a.to(dtype), b.dtype, None).t() if wants_b else None,
        None,
        grad.sum(0) if wants_bias else None,
    )


_operator.register_autograd(_backward, setup_context=_save)
