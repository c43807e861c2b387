"""Refuses second derivatives, which the kernels do not have."""

import functools
from collections.abc import Callable
from typing import Any

import torch

Grads = tuple[torch.Tensor | None, ...]


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For the `backward` of an autograd function.

    torch's `once_differentiable` raises only if a later pass happens to reach its marker.
    Otherwise the layer's share of the second derivative is silently zero.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "te-backend's layers have no second derivative, so backward cannot run through "
                "them with create_graph=True; use torch's layers for that part of the model"
            )
        return backward(ctx, *grads)

    return checked
