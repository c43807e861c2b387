"""One group's userbuffers: memory that grows on demand, and the steps of an exchange.

Every exchange is `open`, then any puts, with one `hand_over` for each peer after its last put. What
is needed only later may follow, with a second `hand_over` in the phase REST_ARRIVED.
docs/overlap.md says why that is safe.
"""

import ctypes
import enum
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from te_backend.ops.extension import is_capturing, kernels, why_no_extension
from te_backend.parallel.tensor.bootstrap import Bootstrap
from te_backend.parallel.tensor.ring import reverse
from te_backend.parallel.tensor.streams import Streams, handle_of

READY, ARRIVED, REST_ARRIVED, SHARED = range(4)  # the extension's phases
SEQUENCE_BITS, SIGNATURE_BITS = 12, 20
GROWTH = 1.25  # so that slowly rising lengths do not register anew at every step


class BufferSlot(enum.IntEnum):
    """A column layer's backward has an all-gather and a reduce-scatter under way at once."""

    GATHER = 0
    SUM = 1


class Region:
    """A registered buffer. What it holds lasts until its next exchange opens."""

    def __init__(self, buffer: Any, device: torch.device) -> None:
        self.buffer, self.size = buffer, buffer.bytes
        self.memory = _bytes_at(buffer.address, buffer.bytes, device)
        self.is_in_a_graph = False


class Userbuffers:
    """Every rank of the group makes the same calls in the same order, the constructor's too."""

    def __init__(self, bootstrap: Bootstrap, device: torch.device, timeout_seconds: float) -> None:
        self.device = device
        self.rank, self.size = bootstrap.rank, len(bootstrap.ranks)
        self.peers = tuple(range(1, self.size))  # by distance
        self._group = kernels().userbuffers.Group(
            self.rank,
            bootstrap.ranks,
            bootstrap.all_gather,
            bootstrap.barrier,
            device.index if device.type == "cuda" else -1,
            timeout_seconds,
        )
        self.streams = Streams(device)
        self._words = _bytes_at(self._group.words, 4 * self.size, device).view(torch.float32)
        self._regions: dict[BufferSlot, Region] = {}
        self._refused: tuple[float, str] = (float("inf"), "")  # the least size, and why
        self._sequences = {READY: 0, SHARED: 0}
        self._ticket = (0, False)
        # A distance, and an event for which the first put to any other must wait.
        self._unready: tuple[int, Any] | None = None

    def reserve(self, slot: BufferSlot, size: int) -> Region:
        """A region of at least `size` bytes. Raises `Unavailable` on all ranks or on none."""
        region, capturing = self._regions.get(slot), is_capturing(self.device)
        if region is None or region.size < size:
            if capturing:
                raise unavailable()("buffers cannot grow while a CUDA graph is being captured")
            if size >= self._refused[0]:
                raise unavailable()(self._refused[1])
            region = self._grow(slot, size)
        region.is_in_a_graph |= capturing
        return region

    def open(self, after: Any, first: int, *signature: int) -> None:
        """Once the event `after` has come, tells all peers that this rank's region is free. A put
        waits until its peer has said the same, and is about to do what this rank is. The first put
        goes `first` ahead, and need not wait for the other peers."""
        puts, flags = self.streams.puts, self.streams.flags
        self._ticket = self._next_ticket(READY, signature)
        flags.wait_event(after)
        back = reverse(self.size, first)
        self._meet(handle_of(flags), READY, [back], *self._ticket)
        puts.wait_stream(flags)
        if others := [distance for distance in self.peers if distance != back]:
            self._meet(handle_of(flags), READY, others, *self._ticket)
            self._unready = first, flags.record_event()

    def put(
        self, region: Region, distance: int, offset: int, source: int, runs: tuple[int, ...]
    ) -> None:
        """`runs` is a width, a height, and the source's and the target's pitch."""
        if self._unready and distance not in (0, self._unready[0]):
            self.streams.puts.wait_event(self._unready[1])
            self._unready = None
        self._copy(region, distance, offset, source, runs)

    def _copy(
        self, region: Region, distance: int, offset: int, source: int, runs: tuple[int, ...]
    ) -> None:
        # A copy within one GPU is a kernel. Among the puts, it would hold them up for an SM.
        stream = self.streams.puts if distance else self.streams.current()
        self._group.put(handle_of(stream), region.buffer, distance, offset, source, runs)

    def hand_over(self, sent: Any, distances: Sequence[int], phase: int = ARRIVED) -> Any:
        """Once the event `sent` has come, tells the ranks so far ahead, and awaits the same from
        those behind. Returns the event of their data's arrival."""
        flags, (ticket, clear) = self.streams.flags, self._ticket
        flags.wait_event(sent)
        # Most exchanges have no rest, so its flag could keep a ticket until that came round again.
        self._meet(handle_of(flags), phase, distances, ticket, clear or phase == REST_ARRIVED)
        return flags.record_event()

    def largest(self, amax: Tensor) -> Tensor:
        """The maximum over all ranks. An exchange must follow before the next call, since only
        that shows the words to have been read."""
        stream = handle_of(self.streams.current())
        self._group.spread(stream, amax.data_ptr())
        self._meet(stream, SHARED, self.peers, *self._next_ticket(SHARED, ()))
        return torch.amax(self._words, 0, keepdim=True, out=amax)

    def _meet(
        self, stream: int, phase: int, distances: Sequence[int], ticket: int, clear: bool
    ) -> None:
        self._group.signal(stream, phase, distances, ticket)
        self._group.wait(stream, phase, distances, ticket, clear)

    def _next_ticket(self, phase: int, signature: tuple[int, ...]) -> tuple[int, bool]:
        """A ticket is never zero, and never the one before it. A graph replays its tickets, so they
        take the sequence number 0, and its waits clear their flags."""
        summary = hash(signature) % (2**SIGNATURE_BITS - 1) + 1
        if is_capturing(self.device):
            return summary, True
        self._sequences[phase] = self._sequences[phase] % (2**SEQUENCE_BITS - 1) + 1
        return self._sequences[phase] << SIGNATURE_BITS | summary, False

    def _grow(self, slot: BufferSlot, size: int) -> Region:
        # An empty exchange drains the old region, and names a rank that would not come.
        self.open(self.streams.current().record_event(), 1, slot, -size)
        self.hand_over(self.streams.puts.record_event(), self.peers)
        if self.device.type == "cuda":
            self.streams.flags.synchronize()
        old = self._regions.pop(slot, None)
        if old and not old.is_in_a_graph:
            old.buffer.release()
        try:
            buffer = self._group.add_buffer(max(size, int(old.size * GROWTH) if old else 1))
        except unavailable():
            torch.cuda.empty_cache()
            try:
                buffer = self._group.add_buffer(max(size, 1))
            except unavailable() as error:
                self._refused = size, f"a buffer of {size:,} bytes cannot be registered: {error}"
                raise unavailable()(self._refused[1]) from None
        self._regions[slot] = Region(buffer, self.device)
        return self._regions[slot]


class _Unavailable(RuntimeError):
    """Stands in for the extension's error where there is no extension."""


@functools.cache
def unavailable() -> type[Exception]:
    """The error that tells all ranks of a group, together, to fall back."""
    return _Unavailable if why_no_extension() else kernels().userbuffers.Unavailable


def _bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(mode=False):
        if device.type != "cuda":
            return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
