"""One parameter for each group, which autograd sees as a single tensor."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from te_backend.layers.differentiation import DirectFunction, first_order_only
from te_backend.layers.gradients import main_grads_of, placeholder_grads
from te_backend.ops.groups import stack_vectors


class GradientWriter(Protocol):
    def __call__(self, outputs: Sequence[Tensor], *, accumulate: bool) -> None:
        """Writes each member's gradient to its output, or with `accumulate` adds it there."""


class ParameterStack:
    """`tensor` has a leading axis for the groups. For weights it has no memory, since kernels read
    the `members` where they lie."""

    def __init__(self, members: Sequence[Tensor], accumulate_main_grad: bool) -> None:
        self.members, self._accumulate = members, accumulate_main_grad
        self._versions = _versions(members) if torch.is_grad_enabled() else None
        self.tensor = _Stacked.apply(*members)

    def check_unchanged(self) -> None:
        """autograd does not see the members being read, so it cannot notice."""
        if self._versions != _versions(self.members):
            raise RuntimeError("a parameter was modified in place between forward and backward")

    def gradient(
        self, write: GradientWriter, submit: Callable[[Any], object] = operator.call
    ) -> Tensor | None:
        """The gradient of `tensor`, or None once `write(outputs, accumulate)` has added it to each
        member's `main_grad`. `submit` gets that call, and may put it off."""
        if main_grads := _main_grads(self.members, self._accumulate):
            submit(partial(write, main_grads, accumulate=True))
            return None
        grad = self.tensor.new_empty(self.tensor.shape)
        write(grad.unbind(), accumulate=False)
        return grad


def _versions(members: Sequence[Tensor]) -> list[int]:
    try:
        return [member._version for member in members]
    except RuntimeError:  # those made in inference mode have none
        return [0 if member.is_inference() else member._version for member in members]


def _main_grads(members: Sequence[Tensor], accumulate: bool) -> list[Tensor] | None:
    """None unless every member that learns has one. The frozen ones share a scratch tensor."""
    learners = [member for member in members if member.requires_grad]
    found = main_grads_of(learners, accumulate) if learners else None
    if found is None or len(found) == len(members):
        return found
    scratch, remaining = torch.empty_like(found[0]), iter(found)
    return [next(remaining) if member.requires_grad else scratch for member in members]


class _Stacked(DirectFunction):
    @staticmethod
    def forward(ctx: Any, *members: Tensor) -> Tensor:
        ctx.members, first = members, members[0]
        ctx.set_materialize_grads(False)
        if first.dim() == 1:
            return stack_vectors(members)
        shape = (len(members), *first.shape)
        return torch.empty_strided(shape, (0, 0, 0), dtype=first.dtype, device=first.device)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return placeholder_grads(ctx.members) if grad is None else grad.unbind()
