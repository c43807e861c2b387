"""Shares a step's amax through the process group's store, in a loop whose ranks meet nowhere else.

Each rank posts its amax before its gradients can be averaged. So a rank whose weights have been
updated finds the maximum there, and needs no collective.
"""

import contextlib
import secrets
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from te_backend.fp8.backward_pass import at_end_of_backward
from te_backend.fp8.delayed import AmaxHistory
from te_backend.ops.extension import is_capturing

_steps = weakref.WeakKeyDictionary[dist.ProcessGroup, int]()  # All ranks count alike.


class AmaxBoard:
    """The running maximum of one step's histories. Taking it in early changes no bit of training,
    since the next step's all-reduce gives the same maximum."""

    def __init__(self, members: Sequence[AmaxHistory], store: dist.Store, key: str) -> None:
        self._members, self._store, self._key = members, store, key
        earlier = {member.board for member in members if isinstance(member.board, AmaxBoard)}
        self._old_keys: set[str] = {key for one in earlier for key in (one._key, *one._old_keys)}
        self._has_backward: bool = any(board._has_backward for board in earlier)
        self._readers: set[int] = set()
        self._is_read = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a model takes no part in its step."""
        return type(None), ()

    def post_in_backward(self) -> None:
        """At its start for the inputs, since hooks may average before its end, and at its end for
        the gradients."""
        if at_end_of_backward(self._post):
            self._has_backward = True
            self._post()

    def post_after_frozen_forward(self) -> None:
        """No backward pass may ever cross the layer, as when only a head on top of it learns."""
        if not self._has_backward:
            self._post()

    def read(self, reader: AmaxHistory) -> None:
        """One exchange serves a pass over the model, which is over when a layer asks again."""
        if is_capturing(reader.recorded.device):
            return
        if id(reader) in self._readers or not self._is_read:
            self._readers.clear()
            self._is_read = True
            with _unless_store_is_gone():
                self._take_in(self._exchange())
        self._readers.add(id(reader))

    def _post(self) -> None:
        if is_capturing(self._members[0].recorded.device):
            return
        self._is_read = False
        with _unless_store_is_gone():
            self._exchange()
            # That waited for this step's all-reduce, so all ranks have left the earlier steps.
            while self._old_keys:
                self._store.delete_key(self._old_keys.pop())

    def _exchange(self) -> np.ndarray:
        """Returns the maximum as integers, in which magnitudes keep their order and NaN wins."""
        for member in self._members:
            member.wait_for_amax()
        device = self._members[0].recorded.device
        own = torch.cat([member.recorded.to(device) for member in self._members])
        bits = own.abs().view(torch.int32).cpu().numpy()
        while True:
            posted = self._compare_set(b"", bits.tobytes())  # This only reads a key that exists.
            bits = np.maximum(bits, np.frombuffer(posted, np.int32))
            if bits.tobytes() == posted:
                return bits
            self._compare_set(posted, bits.tobytes())

    def _compare_set(self, expected: bytes, desired: bytes) -> bytes:
        return self._store.compare_set(self._key, expected, desired)  # type: ignore[arg-type]

    def _take_in(self, bits: np.ndarray) -> None:
        amax = torch.from_numpy(bits).view(torch.float32).to(self._members[0].recorded.device)
        parts = amax.split([len(member.recorded) for member in self._members])
        for member, part in zip(self._members, parts, strict=True):
            if member.board is self:  # A history that has been loaded since has left.
                member.recorded.copy_(part)


def _unless_store_is_gone() -> contextlib.suppress:
    """The rank that keeps the store may have finished, and then no step will follow."""
    return contextlib.suppress(dist.DistNetworkError)


def open_boards(histories: Iterable[AmaxHistory], is_needed: bool) -> None:
    """Every rank of the histories' groups must call it when a step begins."""
    by_group: dict[Any, list[AmaxHistory]] = defaultdict(list)
    for history in histories:
        by_group[history.group].append(history)
    for group, members in by_group.items():
        device, board = members[0].recorded.device, None
        if dist.get_backend(group) != "mpi":  # That has no store.
            _steps[group] = step = (_steps.get(group) or _random_start(group, device)) + 1
            if is_needed:
                board = AmaxBoard(members, group.get_group_store(), f"te_backend/amax/{step}")
        for member in members:
            member.board = board


def _random_start(group: dist.ProcessGroup, device: torch.device) -> int:
    """A store can outlast its group, as when torchrun restarts a job, and keep the last key."""
    start = torch.tensor(secrets.randbits(62), device=device)
    dist.all_reduce(start, dist.ReduceOp.MAX, group)
    return int(start)
