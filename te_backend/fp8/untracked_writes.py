"""Notices the ways of changing a weight that torch's version counter misses."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from te_backend.ops.checksum import checksums
from te_backend.ops.extension import is_capturing

optimizer_steps = 0  # of all torch optimizers, which Megatron's are built on

_DATA = vars(torch._C.TensorBase)["data"]
_COUNTER = "_data_accesses"


class WeightSnapshot:
    """The checksums of a layer's trainable weights, which tell an update from a read of `.data`,
    and from a swap that has been undone."""

    def __init__(self, learners: Sequence[Tensor]) -> None:
        self._learners, self._states = learners, [*map(state_of, learners)]
        self._versions = [one._version for one in learners]
        self._sums = _checksums_of(learners)

    @staticmethod
    def of(weights: Sequence[Tensor]) -> "WeightSnapshot | None":
        """An FP8 parameter is left out, since only an optimizer has its master weight."""
        plain = (one for one in weights if type(one) is nn.Parameter and not one.is_inference())
        learners = [one for one in plain if one.requires_grad]
        return WeightSnapshot(learners) if learners else None

    def differs(self, always_reads: bool) -> bool:
        """Reading waits for the device, so otherwise it takes a sign that they were touched."""
        states = [*map(state_of, self._learners)]
        if states == self._states and not always_reads:
            return False
        if self._sums is None or (sums := _checksums_of(self._learners)) is None:
            return self._versions != [one._version for one in self._learners]
        if not torch.equal(sums.cpu(), self._sums.cpu()):
            return True
        self._states = states
        return False


def _checksums_of(weights: Sequence[Tensor]) -> Tensor | None:
    """None for weights without memory, and in a CUDA graph, whose replays nobody would compare."""
    first = weights[0]
    if first.is_meta or not first.untyped_storage().nbytes() or is_capturing(first.device):
        return None
    return checksums([one.detach().contiguous().view(-1).view(torch.int16) for one in weights])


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
