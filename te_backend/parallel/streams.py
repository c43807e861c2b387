"""The streams of an overlapped schedule. On the CPU they do nothing, and calls run in order."""

from collections.abc import Callable
from typing import Any, Self

import torch

from te_backend.ops.extension import kernels


class Streams:
    """`transfers` carries all of a group's puts, signals and waits, in the host's order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self.transfers, self.side = self._new(), self._new()

    def current(self) -> Any:
        return self._api.current_stream(self._device)

    def switch(self, stream: Any) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_stream(stream)

    def _new(self) -> Any:
        if self._device.type != "cuda":
            return torch.cpu.Stream()
        handle = kernels().userbuffers.new_stream(self._device.index)
        return torch.cuda.ExternalStream(handle, self._device)


def handle_of(stream: Any) -> int:
    return getattr(stream, "cuda_stream", 0)


class Lanes:
    """Runs a GEMM's pieces on two streams in turn, so that each fills the SMs that the one before
    it leaves idle. On leaving, the caller's stream waits for all of them, and for the transfers."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self._count = streams, 0

    def __enter__(self) -> Self:
        self._main = self._streams.current()
        start = self._main.record_event()
        self._streams.side.wait_event(start)
        self._streams.transfers.wait_event(start)
        return self

    def run(self, work: Callable[[], object], after: Any = None) -> Any:
        """Runs `work` once the event `after` has come, and returns its stream."""
        lane = (self._main, self._streams.side)[self._count % 2]
        self._count += 1
        if after is not None:
            lane.wait_event(after)
        self._streams.switch(lane)
        work()
        return lane

    def __exit__(self, *_: object) -> None:
        self._streams.switch(self._main)
        self._main.wait_stream(self._streams.side)
        self._main.wait_stream(self._streams.transfers)
