"""Reduces a step's amax where all ranks meet, in a loop that will not say when the step ends.

A rank may then evaluate alone, with the scales that the next training pass will have. Until a
loop has shown that its ranks meet, they also post their amax on a board.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from te_backend.fp8.amax_board import open_boards
from te_backend.fp8.delayed import share_recorded
from te_backend.layers.backward_hooks import AtEnd, around_backward
from te_backend.layers.core import LinearCore
from te_backend.ops.extension import is_capturing
from te_backend.parallel.collectives import group_size


class _OpenStep:
    def __init__(self, cores: Sequence[LinearCore], expects_meeting: bool) -> None:
        # A core may lead back to its model, which must stay free to go.
        self._cores = [*map(weakref.ref, cores)]
        self.is_shared, self.expects_meeting = False, expects_meeting
        self.optimizer_id: int | None = None  # of the first that has begun to step

    def cores(self) -> list[LinearCore]:
        return [core for reference in self._cores if (core := reference()) is not None]

    def share(self) -> None:
        self.is_shared = True
        share_recorded(history for core in self.cores() for history in core.histories)

    def close_boards(self) -> None:
        for history in (history for core in self.cores() for history in core.histories):
            history.board = None


_steps = weakref.WeakKeyDictionary[nn.Module, _OpenStep]()  # in the same order on all ranks
_captured = weakref.WeakSet[LinearCore]()  # whose step signal a CUDA graph holds
_will_average = weakref.WeakSet[DistributedDataParallel]()  # in their next backward pass


def share_when_ranks_meet(model: nn.Module, cores: Sequence[LinearCore], will_end: bool) -> None:
    """Comes before the histories take in the last step. It replaces the model's earlier request."""
    last = _steps.pop(model, None)
    cores = [core for core in cores if core.histories and group_size(core.histories[0].group) > 1]
    histories = [history for core in cores for history in core.histories]
    if not cores:
        return
    # The last step may have been announced to a wrapper of this model, or to its inner module.
    last = last or next((step for step in _steps.values() if step.cores() == cores), None)
    is_idle = not any(history.is_pending for history in histories)
    has_met = bool(last and (last.is_shared or (last.expects_meeting and is_idle)))
    _steps[model] = step = _OpenStep(cores, expects_meeting=will_end or has_met)
    if is_capturing(cores[0].device):
        _captured.update(cores)
    # A graph's replays begin steps unseen, which would outdate a board.
    if will_end or not _captured.isdisjoint(cores):
        step.close_boards()
    else:
        open_boards(histories, is_needed=not has_met)
    if not will_end:
        _install_hooks()


def note_shared(cores: Sequence[LinearCore]) -> None:
    for step in _steps.values():
        if {*step.cores()} <= {*cores}:
            step.is_shared = True
            step.close_boards()


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_optimizer_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_optimizer_step))
    original = DistributedDataParallel._post_forward

    @torch.compiler.disable
    def post_forward(ddp: DistributedDataParallel, *args: Any) -> object:
        outputs = original(ddp, *args)
        if _steps and ddp.require_backward_grad_sync and torch.is_grad_enabled():
            _will_average.add(ddp)
            around_backward(outputs, functools.partial(_begin_backward, ddp))
        return outputs

    DistributedDataParallel._post_forward = post_forward  # type: ignore[method-assign]


def _begin_backward(ddp: DistributedDataParallel) -> AtEnd | None:
    """DDP averages once for any number of forward passes, and never in `torch.autograd.grad`."""
    if ddp not in _will_average or not torch.autograd._is_checkpoint_valid():
        return None
    _will_average.remove(ddp)
    return functools.partial(_after_averaging, ddp)


def _after_averaging(ddp: DistributedDataParallel) -> None:
    for step in _steps_of(ddp.parameters()):
        step.share()


def _before_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """Only the outermost counts, since ZeRO's inner optimizer has other weights on each rank."""
    if any(not step.is_shared for step in _steps.values()):
        for step in _steps_of(p for group in optimizer.param_groups for p in group["params"]):
            step.optimizer_id = step.optimizer_id or id(optimizer)


def _after_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """Not before it, since a closure runs its passes inside the step."""
    for step in [*_steps.values()]:
        if step.optimizer_id == id(optimizer) and not step.is_shared:
            step.share()


def _steps_of(parameters: Iterable[Tensor]) -> list[_OpenStep]:
    """One rank may train another model by itself, and that must start no collective."""
    given = {*map(id, parameters)}
    return [
        step for model, step in _steps.items() if not given.isdisjoint(map(id, model.parameters()))
    ]
