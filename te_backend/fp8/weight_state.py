"""Tells when a weight is still the one that was cast.

torch's version counter misses collectives, aliases from `.data` and other people's kernels. But a
storage's copy-on-write mark shows those.

torch's own multi-tensor kernels for CUDA write through a constant pointer, and keep the mark. Of
those, the `_foreach` operators raise the version, and the fused optimizers count as steps.
"""

import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from te_backend.fp8 import buffer_guard, untracked_writes
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.ops import copy_on_write

_TOKEN = "_resting_token"
_tokens = itertools.count()
_SOLE_OWNER = 2  # The parameter holds its storage, and so does the object by which we ask.


def resting_states(weights: Sequence[Tensor], has_learnt: bool) -> list[object] | None:
    """They stay equal while the weights are unchanged and `seal`ed, and show every write if the
    weights `have_no_aliases`. None if that cannot be told, or if the weights are being trained.

    Once a layer `has_learnt`, a CUDA graph may replay its optimizer's step, which nothing counts.
    """
    may_rest = torch.is_inference_mode_enabled() and not has_learnt
    states: list[object] = []
    for weight in weights:
        if weight.requires_grad and not may_rest:
            return None
        if isinstance(weight, Fp8Parameter) and not weight.store.is_relocated:
            states.append((weight.store.state(), weight.is_inference() or weight._version))
            continue
        if type(weight) is not nn.Parameter or weight.is_inference():
            return None
        may_step = weight.requires_grad or weight.grad is not None
        states.append((_marked_state(weight), may_step and untracked_writes.optimizer_steps))
    return states


def have_no_aliases(weights: Sequence[Tensor]) -> bool:
    return all(type(weight) is not nn.Parameter or _owns_storage(weight) for weight in weights)


def state_within_step(weight: Tensor) -> object:
    """A state for a weight that trains, and may lie in a buffer. None if that cannot be told."""
    if isinstance(weight, Fp8Parameter):
        store, state = weight.store, (weight.store.state(), weight._version)
        return _guarded_state(store.bytes, state) if store.is_relocated else state
    # Nothing counts the changes of a passing tensor, or of one that was made in inference mode.
    if type(weight) is not nn.Parameter or weight.is_inference():
        return None
    if _lies_in_buffer(weight):
        return _guarded_state(weight, untracked_writes.state_of(weight))
    return _marked_state(weight)


class BufferWatch:
    """A quick way to see that weights in a buffer, such as DDP's, keep their `state_within_step`.

    It also fails for a use of any weight's `.data`, and a write to any buffer. The states
    themselves must then be compared.
    """

    def __init__(self, weights: Sequence[Tensor] = ()) -> None:
        self._counts = untracked_writes.watched_accesses, buffer_guard.epoch()
        self._weights: list[tuple[int, int, int]] = []
        self._aliases: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        if all(type(weight) is nn.Parameter and _lies_in_buffer(weight) for weight in weights):
            self._weights = [(id(one), one._version, one.data_ptr()) for one in weights]
            self._aliases = {
                id(alias): (reference, alias._version)
                for weight in weights
                for reference in untracked_writes.aliases_of(weight)
                if (alias := reference()) is not None
            }

    def sees_no_change(self, weights: Sequence[Tensor]) -> bool:
        counts = untracked_writes.watched_accesses, buffer_guard.epoch()
        if not self._weights or self._counts != counts:
            return False
        for reference, version in self._aliases.values():
            # One that is gone may have been written first.
            if (alias := reference()) is None or alias._version != version:
                return False
        try:
            return self._weights == [(id(one), one._version, one.data_ptr()) for one in weights]
        except RuntimeError:  # It has been replaced by a tensor without a version or an address.
            return False

    def __reduce__(self) -> tuple[object, ...]:
        """A copied or unpickled layer has other weights."""
        return BufferWatch, ()


def can_follow_aliases(weight: Tensor) -> bool:
    """Asked at a cast. A later alias comes from `.data`, which changes the state, or shares the
    weight's version counter, as do those that saved-tensor hooks make in every pass."""
    if isinstance(weight, Fp8Parameter):
        return True
    return untracked_writes.has_known_aliases(weight) or _owns_storage(weight)


def seal(weights: Sequence[Tensor]) -> None:
    """Comes after the cast, which may take the mark off."""
    for weight in weights:
        if type(weight) is nn.Parameter and (_owns_storage(weight) or _fills_storage(weight)):
            copy_on_write.mark(weight)


def _owns_storage(weight: Tensor) -> bool:
    """A storage with other owners, such as DDP's buffer, is written or unmarked all the time."""
    return torch._C._storage_Use_Count(weight.untyped_storage()._cdata) == _SOLE_OWNER


def _lies_in_buffer(weight: Tensor) -> bool:
    has_aliases = untracked_writes.has_known_aliases(weight)
    return has_aliases and (buffer_guard.is_guarded(weight) or not _fills_storage(weight))


def _fills_storage(weight: Tensor) -> bool:
    return not weight.storage_offset() and weight.untyped_storage().nbytes() == weight.nbytes


def _guarded_state(memory: Tensor, state: object) -> object:
    writes = buffer_guard.writes_to(memory)
    return None if writes is None else (writes, state)


def _marked_state(weight: Tensor) -> object:
    if not (copy_on_write.is_marked(weight) and _TOKEN in vars(weight)):
        vars(weight)[_TOKEN] = next(_tokens)  # Other layers that share the weight see this too.
    return vars(weight)[_TOKEN], untracked_writes.state_of(weight)
