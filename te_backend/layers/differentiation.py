"""What our autograd functions share: a cheap call, and the refusal of second derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

Grads = tuple[torch.Tensor | None, ...]


class DirectFunction(torch.autograd.Function):
    """Skips the Python half of torch's `apply`, which prepares each argument for `torch.func`."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if is_dynamo_compiling():  # After a graph break, Dynamo starts anew in this frame.
            return _apply_uncompiled(cls, *args)
        if torch._C._are_functorch_transforms_active():  # torch says why they cannot run
            return super().apply(*args)
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]


@torch.compiler.disable
def _apply_uncompiled(function: type[DirectFunction], *args: Any) -> Any:
    return function.apply(*args)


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
