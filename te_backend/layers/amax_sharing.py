"""Reduces a step's amax where all ranks meet, in a loop that will not say when the step ends.

A rank may then evaluate alone, with the scales that the next training pass will have.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from te_backend.fp8.delayed import share_recorded
from te_backend.layers.backward_hooks import around_backward
from te_backend.layers.core import LinearCore
from te_backend.parallel.collectives import group_size

# Ordered alike on all ranks. A core may lead back to its model, which must stay free to go.
_waiting = weakref.WeakKeyDictionary[nn.Module, list["weakref.ref[LinearCore]"]]()


def share_when_ranks_meet(model: nn.Module, cores: Sequence[LinearCore]) -> None:
    """It replaces the model's earlier request, so an empty `cores` withdraws that."""
    _waiting.pop(model, None)
    if shared := [c for c in cores if c.histories and group_size(c.histories[0].group) > 1]:
        _install_hooks()
        _waiting[model] = [*map(weakref.ref, shared)]


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)
    original = DistributedDataParallel._post_forward

    @torch.compiler.disable
    def post_forward(ddp: DistributedDataParallel, *args: Any) -> object:
        outputs = original(ddp, *args)
        if _waiting and ddp.require_backward_grad_sync:
            around_backward(outputs, after=functools.partial(_after_grad_sync, ddp))
        return outputs

    DistributedDataParallel._post_forward = post_forward  # type: ignore[method-assign]


def _after_grad_sync(ddp: DistributedDataParallel) -> None:
    for model in _models_with(ddp.parameters()):
        _share(_waiting[model])


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Only the first counts, since ZeRO's inner optimizer has other weights on each rank."""
    if _waiting:
        for model in _models_with(p for group in optimizer.param_groups for p in group["params"]):
            _share(_waiting.pop(model))


def _models_with(parameters: Iterable[Tensor]) -> list[nn.Module]:
    """One rank may train another model by itself, and that must start no collective."""
    given = {*map(id, parameters)}
    return [model for model in _waiting if not given.isdisjoint(map(id, model.parameters()))]


def _share(references: Sequence["weakref.ref[LinearCore]"]) -> None:
    cores = filter(None, (reference() for reference in references))
    share_recorded(history for core in cores for history in core.histories)
