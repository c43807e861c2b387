"""A layer's amax histories as one plain tensor. docs/checkpoints.md states the format, and every
later release must go on reading it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_backend.fp8.delayed import AmaxHistory

VERSION = 1
KEY = f"amax_history_v{VERSION}"
WAY_OUT = "use another checkpoint, or load this one with another recipe, which needs no history"
_ANY_VERSION = re.compile(r"amax_history_v(\d+)")


def version_of(key: str) -> int | None:
    """None if `key` names something else than a layer's histories."""
    match = _ANY_VERSION.fullmatch(key.rpartition(".")[2])
    return int(match[1]) if match else None


def pack(histories: Sequence[AmaxHistory], slot: int = 0) -> Tensor:
    return torch.stack([history.state(slot) for history in histories])


def find(state_dict: Mapping[str, Any], prefix: str) -> Tensor | None:
    """The checked state of the layer at `prefix`, if there is any."""
    for key in own_keys(state_dict, prefix):
        check_version(key)
    return check(prefix + KEY, state_dict[prefix + KEY]) if prefix + KEY in state_dict else None


def own_keys(state_dict: Mapping[str, Any], prefix: str) -> list[str]:
    ours = (key for key in state_dict if key.startswith(prefix))
    return [key for key in ours if _ANY_VERSION.fullmatch(key, len(prefix))]


def check_version(key: str) -> None:
    if version_of(key) != VERSION:
        raise ValueError(
            f"{key} is in version {version_of(key)} of the checkpoint format, and this release "
            f"reads version {VERSION}; upgrade te-backend"
        )


def check(key: str, state: Any) -> Tensor:
    if not isinstance(state, Tensor) or state.dtype != torch.float32:
        raise damaged(key, f"it is {getattr(state, 'dtype', type(state))}, not torch.float32")
    if state.dim() != 2 or state.shape[0] != 2 or state.shape[1] < 2:
        raise damaged(key, f"its shape is {list(state.shape)}, not [2, 1 + history length]")
    # The step under way may have overflowed. Such a step never enters the history.
    if (state < 0).any() or not state[:, 1:].isfinite().all():
        raise damaged(key, "it holds an amax that is negative or not finite")
    return state


def damaged(key: str, why: str) -> ValueError:
    return ValueError(f"{key} is damaged: {why}; {WAY_OUT}")
