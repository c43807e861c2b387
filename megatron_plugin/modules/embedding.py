"""Fused gradient accumulation for an embedding that is tied to the output layer.

Megatron fuses only untied embeddings, because DDP adds a tied weight's `.grad` to `main_grad`.
A placeholder of sparse zeros makes that addition free, and leaves other uses of the weight right.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from te_backend.layers.gradients import placeholder_grad


def with_sparse_placeholder(untied: Any) -> type:
    """A subclass of Megatron's autograd function."""

    class FusedEmbedding(untied):
        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor | None]:
            _, untied_placeholder = untied.backward(ctx, grad_output)
            tied = getattr(ctx.weight, "zero_out_wgrad", False)
            return None, placeholder_grad(ctx.weight) if tied else untied_placeholder

    return FusedEmbedding


def fuses_if_tied_too(original: Callable[..., bool], embedding: Any, weight: Any) -> bool:
    if not getattr(weight, "zero_out_wgrad", False):
        return original(embedding, weight)
    weight.zero_out_wgrad = False
    try:
        return original(embedding, weight)
    finally:
        weight.zero_out_wgrad = True
