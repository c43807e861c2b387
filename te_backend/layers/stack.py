"""One parameter for each group, which autograd sees as a single tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from te_backend.layers.gradients import (
    is_awaited,
    main_grad_of,
    placeholder_grad,
    vector_placeholder,
)
from te_backend.ops.cast import cast_stack
from te_backend.ops.operand import PLAIN


class Stack:
    """`tensor` has a leading axis for the groups. For weights it has no memory, since kernels read
    the `members` where they lie."""

    def __init__(self, members: Sequence[Tensor], accumulate_main_grad: bool) -> None:
        self.members, self._accumulate = members, accumulate_main_grad
        self._versions = self._unawaited = None
        if torch.is_grad_enabled():
            self._versions = _versions(members)
            self._unawaited = _unawaited_main_grads(members, accumulate_main_grad)
        if self._unawaited:  # autograd's visit to each member would take longer than the GEMM
            self.tensor = _stand_in(members).requires_grad_()
        else:
            self.tensor = _Stacked.apply(accumulate_main_grad, *members)

    def check_unchanged(self) -> None:
        """autograd does not see the members being read, so it cannot notice."""
        if self._versions != _versions(self.members):
            raise RuntimeError("a parameter was modified in place between forward and backward")

    def gradient(self, write: Callable[[Sequence[Tensor], bool], None]) -> Tensor | None:
        """The gradient of `tensor`, or None once `write(outputs, accumulate)` has added it to each
        member's `main_grad`."""
        if main_grads := self._unawaited or _main_grads(self.members, self._accumulate):
            write(main_grads, True)
            return None
        grad = self.tensor.new_empty(self.tensor.shape)
        write(grad.unbind(), False)
        return grad


def _versions(members: Sequence[Tensor]) -> list[int]:
    try:
        return [member._version for member in members]
    except RuntimeError:  # those made in inference mode have none
        return [0 if member.is_inference() else member._version for member in members]


def _main_grads(members: Sequence[Tensor], accumulate: bool) -> list[Tensor] | None:
    """None unless every member that learns has one. The frozen ones share a scratch tensor."""
    found: list[Any] = [main_grad_of(m, accumulate) if m.requires_grad else False for m in members]
    if any(grad is None for grad in found):
        return None
    if any(grad is False for grad in found):
        scratch = torch.empty_like(next(grad for grad in found if grad is not False))
        return [scratch if grad is False else grad for grad in found]
    return found


def _unawaited_main_grads(members: Sequence[Tensor], accumulate: bool) -> list[Tensor] | None:
    """None unless autograd can leave all members out."""
    if any(is_awaited(member) or not member.requires_grad for member in members):
        return None
    return _main_grads(members, accumulate)


def _stand_in(members: Sequence[Tensor]) -> Tensor:
    first = members[0]
    if first.dim() == 1:
        with torch.no_grad():
            return cast_stack(members, PLAIN).values
    shape = (len(members), *first.shape)
    return torch.empty_strided(shape, (0, 0, 0), dtype=first.dtype, device=first.device)


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, accumulate: bool, *members: Tensor) -> Tensor:
        ctx.members, ctx.accumulate = members, accumulate
        ctx.set_materialize_grads(False)
        return _stand_in(members)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        members = ctx.members
        if grad is not None:
            return None, *grad.unbind()
        if _main_grads(members, ctx.accumulate) is None:
            return (None,) * (1 + len(members))
        if members[0].dim() == 1:
            return None, *map(vector_placeholder, members)
        blank = torch.empty_like(members[0])
        return None, *(placeholder_grad(member, blank) for member in members)
