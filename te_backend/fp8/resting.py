"""Tells when a weight that is not being trained is still the one that was cast.

torch's version counter misses collectives, aliases from `.data` and other people's kernels. But a
copy-on-write storage loses that mark as soon as anybody asks for a pointer to write through. With
no second owner, neither marking it nor losing the mark copies anything.

torch's own multi-tensor kernels for CUDA write through a constant pointer, and keep the mark. Of
those, the `_foreach` operators raise the version, and the fused optimizers count as steps.
"""

import contextlib
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from te_backend.fp8 import untracked_writes
from te_backend.fp8.fp8_parameter import Fp8Parameter

_TOKEN = "_resting_token"
_is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_tokens = itertools.count()
_SOLE_OWNER = 2  # The parameter holds its storage, and so does the object by which we ask.


def states_of(weights: Sequence[Tensor], has_learnt: bool) -> list[object] | None:
    """They stay equal while the weights are unchanged and `seal`ed. None if that cannot be told.

    Once a layer `has_learnt`, a CUDA graph may replay its optimizer's step, which nothing counts.
    """
    may_rest = torch.is_inference_mode_enabled() and not has_learnt
    states: list[object] = []
    for weight in weights:
        if weight.requires_grad and not may_rest:
            return None
        if isinstance(weight, Fp8Parameter) and not weight.store.is_relocated:
            states.append((weight.store, weight.store.version))
            continue
        if type(weight) is not nn.Parameter or weight.is_inference():
            return None
        # A storage with other owners, such as DDP's buffer, is written or unmarked all the time.
        storage = weight.untyped_storage()._cdata
        if torch._C._storage_Use_Count(storage) != _SOLE_OWNER:
            return None
        if not (_is_copy_on_write(weight) and _TOKEN in vars(weight)):
            vars(weight)[_TOKEN] = next(_tokens)  # Other layers that share the weight see this too.
        may_step = weight.requires_grad or weight.grad is not None
        counts = (
            untracked_writes.data_accesses(weight),
            may_step and untracked_writes.optimizer_steps,
        )
        states.append((vars(weight)[_TOKEN], storage, weight._version, *counts))
    return states


def seal(weights: Sequence[Tensor]) -> None:
    """Comes after the cast, which may take the mark off."""
    untracked_writes.start_counting()
    # Memory that torch does not own alone cannot be marked, and so is cast every time.
    with contextlib.suppress(RuntimeError), torch.no_grad():
        for weight in weights:
            if type(weight) is nn.Parameter:
                torch._lazy_clone(weight)
