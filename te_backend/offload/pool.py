"""The pinned memory that offloaded tensors share."""

import bisect
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.offload.host_memory import share_of_memory

# Powers of two, to which torch would round them anyway.
SMALLEST_SLAB, LARGEST_SLAB = 1 << 12, 1 << 28
ALIGNMENT = 512
IDLE_PASSES = 8


class PoolFull(torch.OutOfMemoryError):
    pass


class Extent(NamedTuple):
    slab: int
    start: int
    stop: int


class Lease(NamedTuple):
    extents: list[Extent]
    parts: list[Tensor]
    home: list[Extent]  # the free list to return to
    since: int  # the pass


class PinnedPool:
    """A tensor may lie in several extents, so changing lengths waste nothing."""

    def __init__(self, pinned: bool, limit: int, retains: bool) -> None:
        self._pinned, self._limit, self._retains = pinned, limit, retains
        self._slabs: dict[int, Tensor] = {}
        self._last_use: dict[int, int] = {}
        self._passes = self._longest_lease = 0
        self._free: list[Extent] = []
        self._free_in_graphs: list[Extent] = []  # a replay writes these, so eager code must not

    @property
    def size(self) -> int:
        return sum(map(len, self._slabs.values()))

    def take(self, size: int, capturing: bool) -> Lease:
        home = self._free_in_graphs if capturing else self._free
        lease = Lease([], [], home, self._passes)
        while size > 0:
            source = home or self._free
            if not source:
                source = self._grow(size, lease)
            slab, start, stop = source.pop(0)
            end = min(stop, start + size + -size % ALIGNMENT)
            if end < stop:
                source.insert(0, Extent(slab, end, stop))
            lease.extents.append(Extent(slab, start, end))
            lease.parts.append(self._slabs[slab][start : min(end, start + size)])
            size -= end - start
        return lease

    def give_back(self, lease: Lease) -> None:
        free = lease.home
        self._longest_lease = max(self._longest_lease, self._passes - lease.since)
        for slab, start, stop in lease.extents:
            self._last_use[slab] = self._passes
            at = bisect.bisect(free, (slab, start))
            if at < len(free) and free[at][:2] == (slab, stop):
                stop = free.pop(at).stop
            if at and (free[at - 1].slab, free[at - 1].stop) == (slab, start):
                at -= 1
                start = free.pop(at).start
            free.insert(at, Extent(slab, start, stop))

    def begin_pass(self) -> None:
        """Unless it retains them, hands slabs that have lain idle back to torch."""
        self._passes += 1
        for extent in () if self._retains else list(self._free):
            slab, start, stop = extent
            # A pipeline needs its last slabs only once it has filled.
            is_idle = self._passes - self._last_use[slab] > IDLE_PASSES + self._longest_lease
            if is_idle and stop - start == len(self._slabs[slab]):
                self._free.remove(extent)
                del self._slabs[slab], self._last_use[slab]

    def _grow(self, wanted: int, lease: Lease) -> list[Extent]:
        room = self._limit - self.size
        if room < SMALLEST_SLAB:
            self.give_back(lease)
            raise PoolFull(
                f"activation offload needs more than its limit of {self._limit / 2**30:.3g} GiB of "
                "pinned memory; offload fewer layers, or raise the limit"
            )
        wanted = min(max(wanted, self.size // 8, SMALLEST_SLAB), LARGEST_SLAB)
        size = min(1 << (wanted - 1).bit_length(), 1 << room.bit_length() - 1)
        slab = max(self._slabs, default=0) + 1
        self._slabs[slab] = torch.empty(
            size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned
        )
        self._last_use[slab] = self._passes
        self._free.append(Extent(slab, 0, size))
        return self._free


@functools.cache
def shared_pool(device: torch.device, limit: int | None, retains: bool) -> PinnedPool:
    """Without a `limit`, it may take half of this rank's share of the host's memory."""
    if limit is None:
        limit = share_of_memory() // 2
    return PinnedPool(device.type == "cuda", limit, retains)
