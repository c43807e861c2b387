"""Notices the ways of changing a weight that torch's version counter misses."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from te_backend.ops.checksum import checksums
from te_backend.ops.extension import is_capturing

optimizer_steps = 0  # of all torch optimizers, which Megatron's are built on

_DATA = vars(torch._C.TensorBase)["data"]
_COUNTER = "_data_accesses"


class DataWatch:
    """Tells a write through a weight's `.data` from a read. It costs nothing until that is used."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._before: Tensor | None = None
        self._is_due = False

    @staticmethod
    def of(weight: Tensor) -> "DataWatch":
        """It watches for as long as somebody holds it."""
        return _watches.setdefault(id(weight), DataWatch(weight))

    def note_access(self) -> None:
        self._is_due = True
        if self._before is None:
            self._before = self._checksum()

    def has_seen_write(self) -> bool:
        if not self._is_due or self._before is None or (now := self._checksum()) is None:
            return False
        self._is_due = now.item() != self._before.item()
        return self._is_due

    def _checksum(self) -> Tensor | None:
        weight = self._weight.detach()
        if not weight.untyped_storage().nbytes() or weight.is_meta or is_capturing(weight.device):
            return None
        return checksums([weight.flatten().view(torch.int16)])


_watches = weakref.WeakValueDictionary[int, DataWatch]()  # by the weight's id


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
    if watch := _watches.get(id(parameter)):
        watch.note_access()


def _get_data(parameter: nn.Parameter) -> Tensor:
    _note_access(parameter)
    return _DATA.__get__(parameter)


def _set_data(parameter: nn.Parameter, values: Any) -> None:
    _note_access(parameter)
    _DATA.__set__(parameter, values)
