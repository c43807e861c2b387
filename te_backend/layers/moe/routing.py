"""The autograd function of the router."""

from typing import Any

from torch import Tensor

from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.ops.moe.router import Router, router_backward, router_forward


def route(logits: Tensor, router: Router, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weights and the choices of `router_forward`."""
    return _Route.apply(router, logits.contiguous(), bias)


class _Route(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any, router: Router, logits: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights, chosen, kept = router_forward(logits, router, bias)
        ctx.router = router
        ctx.set_materialize_grads(False)  # The choices would get a gradient of zeros.
        ctx.save_for_backward(logits, kept)
        return weights, chosen

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Grads:
        if grad is None:
            return None, None, None
        logits, chosen = ctx.saved_tensors
        return None, router_backward(grad.contiguous(), logits, chosen, ctx.router), None
