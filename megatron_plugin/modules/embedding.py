"""Fused gradient accumulation for an embedding that is tied to the output layer.

Megatron fuses only untied embeddings, because DDP adds a tied weight's `.grad` to `main_grad`.
A placeholder of sparse zeros makes that addition free, and leaves other uses of the weight right.
"""

from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel.layers import EmbeddingWithGradAccumulationFusion as Untied
from torch import Tensor

from te_backend.layers.gradients import placeholder_grad


class FusedEmbedding(Untied):
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor | None]:
        _, untied_placeholder = Untied.backward(ctx, grad_output)
        tied = getattr(ctx.weight, "zero_out_wgrad", False)
        return None, placeholder_grad(ctx.weight) if tied else untied_placeholder


def fuses_if_tied_too(original: Callable[..., bool], embedding: Any, weight: Any) -> bool:
    if not getattr(weight, "zero_out_wgrad", False):
        return original(embedding, weight)
    weight.zero_out_wgrad = False
    try:
        return original(embedding, weight)
    finally:
        weight.zero_out_wgrad = True
