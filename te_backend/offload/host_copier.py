"""Copies between a device and the host, on a stream for each direction, and the time they cost."""

import functools
import statistics
import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.ops.extension import is_capturing

PROBE_BYTES = 64 << 20


class Transfer(NamedTuple):
    """A copy under way. `stream` is the one whose memory it reads or writes."""

    done: torch.cuda.Event
    stream: torch.cuda.Stream


class HostCopier:
    """For tensors that are on the CPU already. Each copy is over when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stalled = 0.0

    def is_capturing(self) -> bool:
        return is_capturing(self.device)

    def copy(self, whole: Tensor, parts: Sequence[Tensor], to_host: bool) -> Transfer | None:
        start = time.perf_counter()
        _copy(whole, parts, to_host)
        self._stalled += time.perf_counter() - start
        return None

    def wait(self, transfer: Transfer | None) -> None:
        """Makes the work that follows wait for `transfer`."""

    def mark(self) -> Any:
        """A point in the device's time, for `seconds_between`."""
        return time.perf_counter() - self._stalled

    def seconds_between(self, start: Any, end: Any) -> float:
        return end - start

    def seconds_stalled(self) -> float:
        """Since it was made. On a GPU, it waits for what has been launched."""
        return self._stalled

    def bytes_per_second(self, to_host: bool) -> float:
        whole = torch.zeros(PROBE_BYTES, dtype=torch.uint8, device=self.device)
        part = torch.zeros(PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=whole.is_cuda)
        _copy(whole, [part], to_host=True)  # takes it out of the CPU's caches
        marks = [self.mark()]
        for _ in range(6):
            _copy(whole, [part], to_host)
            marks.append(self.mark())
        return PROBE_BYTES / statistics.median(starmap(self.seconds_between, pairwise(marks)))


class CudaCopier(HostCopier):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._waits: deque[tuple[Any, Any]] = deque()

    def copy(self, whole: Tensor, parts: Sequence[Tensor], to_host: bool) -> Transfer:
        compute, side = torch.cuda.current_stream(self.device), _stream(self.device, to_host)
        side.wait_stream(compute)
        with torch.cuda.stream(side):
            _copy(whole, parts, to_host)
        return Transfer(side.record_event(), compute)

    def wait(self, transfer: Transfer | None) -> None:
        if transfer is None:
            return
        current = torch.cuda.current_stream(self.device)
        if transfer.stream != current:  # that stream could reuse the memory, once it is freed
            transfer.stream.wait_event(transfer.done)
        if self.is_capturing():
            current.wait_event(transfer.done)
            return
        start = self.mark()
        current.wait_event(transfer.done)
        self._waits.append((start, self.mark()))
        while self._waits and self._waits[0][1].query():
            self._stalled += self.seconds_between(*self._waits.popleft())

    def mark(self) -> Any:
        return torch.cuda.current_stream(self.device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def seconds_stalled(self) -> float:
        while self._waits:
            self._stalled += self.seconds_between(*self._waits.popleft())
        return self._stalled


def copier_for(device: torch.device) -> HostCopier:
    return CudaCopier(device) if device.type == "cuda" else HostCopier(device)


@functools.cache
def _stream(device: torch.device, to_host: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _copy(whole: Tensor, parts: Sequence[Tensor], to_host: bool) -> None:
    for piece, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        target, source = (part, piece) if to_host else (piece, part)
        target.copy_(source, non_blocking=True)
