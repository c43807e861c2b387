"""Sees writes to a buffer of weights, such as DDP's, that raise no version counter.

Collectives and other people's kernels take the copy-on-write mark off the buffer, but so do most
kernels that only read it. So the mark is put on when a model's pass ends, and looked for when the
next one begins. Outside such passes, nothing vouches for the weights in a buffer.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from te_backend.fp8.backward_pass import is_in_backward
from te_backend.ops import copy_on_write

_all_writes = 0
_depth = 0  # of `guarded_pass`
_is_open = False  # from `begin_pass` to `end_pass`


@dataclass
class _Guard:
    buffer: "weakref.ref[Tensor]"
    is_being_gathered: Callable[[], bool]
    holds_cast_weights: bool = False
    writes: int = 0


_guards = weakref.WeakKeyDictionary[torch.UntypedStorage, _Guard]()


def guard(buffer: Tensor, is_being_gathered: Callable[[], bool]) -> None:
    _guards[buffer.untyped_storage()] = _Guard(weakref.ref(buffer), is_being_gathered)


def is_guarded(weight: Tensor) -> bool:
    return weight.untyped_storage() in _guards


def epoch() -> int | None:
    """A count that rises when any buffer is written. None outside a guarded pass."""
    global _is_open
    if not _depth and not is_in_backward():  # A backward pass that raises never ends its guard.
        _is_open = False
    return _all_writes if _is_open else None


def writes_to(weight: Tensor) -> int | None:
    """A count that rises when the weight's buffer is written. None if that cannot be told."""
    if epoch() is None or (found := _guards.get(weight.untyped_storage())) is None:
        return None
    found.holds_cast_weights = True
    return found.writes


@contextlib.contextmanager
def guarded_pass() -> Iterator[None]:
    """The code inside must write no weight that it has used, unless it raises a version counter."""
    global _depth
    if not _depth:
        begin_pass()
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            end_pass()


def begin_pass() -> None:
    global _all_writes, _is_open
    for found, buffer in _watched():
        if buffer is None or not copy_on_write.is_marked(buffer):
            found.writes += 1
            _all_writes += 1
    _is_open = True


def end_pass() -> None:
    global _is_open
    if not _is_open:  # A pass inside this one has ended it, and a write may have followed.
        return
    _is_open = False
    for found, buffer in _watched():
        # Marking makes a second owner for a moment, and gloo's thread would then move the memory.
        if buffer is not None and not found.is_being_gathered():
            copy_on_write.mark(buffer)


def _watched() -> Iterator[tuple[_Guard, Tensor | None]]:
    """There is no buffer if it has been dropped or given other memory, leaving weights behind."""
    for storage, found in _guards.items():
        if found.holds_cast_weights:
            buffer = found.buffer()
            is_same = buffer is not None and buffer.untyped_storage() is storage
            yield found, buffer if is_same else None
