"""Notices the ways of changing a weight that torch's version counter misses."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

optimizer_steps = 0  # of all torch optimizers, which Megatron's are built on

_DATA = vars(torch._C.TensorBase)["data"]
_COUNTER = "_data_accesses"


@functools.cache
def start_counting() -> None:
    register_optimizer_step_post_hook(_note_step)
    # A subclass would cost parameters their fast paths in torch's optimizers and compiler.
    nn.Parameter.data = property(_get_data, _set_data)  # type: ignore[assignment]


def state_of(weight: Tensor) -> tuple[int, int, int]:
    """Its address, its version, and how often `.data` has been used since this was first asked."""
    return weight.data_ptr(), weight._version, data_accesses(weight)


def data_accesses(weight: Tensor) -> int:
    return weight.__dict__.setdefault(_COUNTER, 0)


def _note_step(*_: object) -> None:
    global optimizer_steps
    optimizer_steps += 1


def _note_access(parameter: nn.Parameter) -> None:
    state = vars(parameter)
    if _COUNTER in state:
        state[_COUNTER] += 1


def _get_data(parameter: nn.Parameter) -> Tensor:
    _note_access(parameter)
    return _DATA.__get__(parameter)


def _set_data(parameter: nn.Parameter, values: Any) -> None:
    _note_access(parameter)
    _DATA.__set__(parameter, values)
