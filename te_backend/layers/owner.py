"""The life of a core's FP8 state: its module's moves and loads, and each step's start."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from te_backend.fp8 import saved_state
from te_backend.fp8.delayed import share_recorded, update_histories
from te_backend.fp8.weight_audit import raise_if_stale
from te_backend.fp8.weight_snapshot import WeightSnapshot
from te_backend.layers import amax_sharing
from te_backend.layers.core import LinearCore
from te_backend.ops.groups import raise_if_bad_counts


class CoreOwner(nn.Module):
    """A module with a linear core, whose state follows the module's moves and loads."""

    core: LinearCore

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.core.move(fn(torch.empty(0, device=self.core.device)).device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.core.refresh_recipe()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for history in self.core.histories:
            history.catch_up()
        for slot, place in enumerate(self._history_prefixes(prefix) if self.core.histories else ()):
            destination[place + saved_state.KEY] = saved_state.pack(self.core.histories, slot)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self.core.refresh_recipe()
        places, histories = self._history_prefixes(prefix), self.core.histories
        saved = [self._saved_histories(state_dict, place) for place in places if histories]
        for place in places:  # even without histories, since other recipes have no use for them
            for key in saved_state.own_keys(state_dict, place):
                del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.core.reset()
        for slot, states in enumerate(saved):
            for history, state in zip(histories, () if states is None else states, strict=False):
                history.restore(state, slot)

    def _history_prefixes(self, prefix: str) -> list[str]:
        """Where a state dict has the histories: one place for each of their slots."""
        return [prefix]

    def _saved_histories(self, state_dict: Any, prefix: str) -> Tensor | None:
        return saved_state.find(state_dict, prefix)


def begin_step(model: nn.Module) -> None:
    """Announces an optimizer step's first microbatch to every linear layer in `model`.

    Their FP8 weights are then cast once for the step's training passes, and delayed scaling takes
    in the last step's amax. Every rank of an `amax_group` must make the call.
    """
    announce_step(model, async_amax_reduction=False)


def announce_step(
    model: nn.Module, async_amax_reduction: bool, microbatches: int | None = None
) -> None:
    """Who knows the step's `microbatches` promises an `end_step`. That saves watching the weights
    for an update, and comparing all of them in every pass."""
    raise_if_stale()
    raise_if_bad_counts()
    cores = [module.core for module in model.modules() if isinstance(module, CoreOwner)]
    will_end = microbatches is not None
    snapshot = None if will_end else WeightSnapshot(model.parameters())
    for core in cores:
        core.begin_step(snapshot, microbatches)
    amax_sharing.share_when_ranks_meet(model, cores, will_end)
    update_histories((h for core in cores for h in core.histories), async_amax_reduction)


def end_step(models: Iterable[nn.Module]) -> None:
    """Ends the step, and reduces its amax. Every rank of an `amax_group` must call."""
    cores = [m.core for model in models for m in model.modules() if isinstance(m, CoreOwner)]
    for core in cores:
        core.scale_choice.end_step()
    amax_sharing.note_shared(cores)
    share_recorded(history for core in cores for history in core.histories)
    raise_if_stale()
