"""Notices the ways of changing a weight that its own version counter misses."""

import functools
import weakref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from te_backend.ops.copy_on_write import storage_address

optimizer_steps = 0  # of all torch optimizers, which Megatron's are built on
watched_accesses = 0  # the sum of all `data_accesses`

_DATA = vars(torch._C.TensorBase)["data"]
_COUNTER = "_data_accesses"
# `.data` gives a parameter's memory to a tensor with another version counter, such as DDP's buffer.
# These are the living ones, by the parameter's id and their own. A parameter must stay picklable.
_aliases: dict[int, dict[int, "weakref.ref[Tensor]"]] = {}


@functools.cache
def start_counting() -> None:
    register_optimizer_step_post_hook(_note_step)
    # A subclass would cost parameters their fast paths in torch's optimizers and compiler.
    nn.Parameter.data = property(_get_data, _set_data)  # type: ignore[assignment]


def state_of(weight: Tensor) -> tuple[object, ...]:
    """It changes when torch writes the weight in place, by itself or through an alias."""
    state: tuple[int, ...] = (storage_address(weight), weight._version, data_accesses(weight))
    if references := _aliases.get(id(weight)):
        for reference in [*references.values()]:  # A collection may remove one meanwhile.
            if (alias := reference()) is not None:
                state += (alias._version,)
    return state


def has_known_aliases(weight: Tensor) -> bool:
    return id(weight) in _aliases


def aliases_of(weight: Tensor) -> list["weakref.ref[Tensor]"]:
    return [*_aliases.get(id(weight), {}).values()]


def data_accesses(weight: Tensor) -> int:
    """How often `.data` has been used since this was first asked."""
    return weight.__dict__.setdefault(_COUNTER, 0)


def _note_step(*_: object) -> None:
    global optimizer_steps
    optimizer_steps += 1


def _note_access(parameter: nn.Parameter, alias: Tensor) -> None:
    global watched_accesses
    state = vars(parameter)
    if _COUNTER in state:
        state[_COUNTER] += 1
        watched_accesses += 1
    # Parameters are left out, since `swap_tensors` refuses what has a weak reference.
    if type(alias) is Tensor and not alias.is_inference():
        forget = functools.partial(_forget, id(parameter), id(alias))
        _aliases.setdefault(id(parameter), {})[id(alias)] = weakref.ref(alias, forget)


def _forget(owner: int, alias: int, _: object) -> None:
    aliases = _aliases.get(owner, {})
    aliases.pop(alias, None)
    if not aliases:
        _aliases.pop(owner, None)


def _get_data(parameter: nn.Parameter) -> Tensor:
    alias = _DATA.__get__(parameter)
    _note_access(parameter, alias)
    return alias


def _set_data(parameter: nn.Parameter, values: Tensor) -> None:
    _DATA.__set__(parameter, values)
    _note_access(parameter, values if values._base is None else values._base)
