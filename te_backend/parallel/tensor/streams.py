"""The streams of an overlapped schedule. On the CPU they do nothing, and calls run in order."""

from collections.abc import Callable
from typing import Any, Self

import torch

from te_backend.ops.extension import kernels, warn_of_fallback, why_gemms_take_turns


class Streams:
    """`puts` carries all of a group's puts, and `flags` its signals and waits, in the host's order.
    On one stream, the copy engine would stand idle during every signal and wait."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self.puts, self.flags = self._new(urgent=True), self._new(urgent=True)
        self.side = self._new(urgent=False)
        obstacle = why_gemms_take_turns(device.index if device.type == "cuda" else -1)
        if obstacle:
            warn_of_fallback(f"an overlapped GEMM's pieces run on one stream, because {obstacle}")
        self.lanes = 1 if obstacle else 2

    def current(self) -> Any:
        return self._api.current_stream(self._device)

    def switch(self, stream: Any) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_stream(stream)

    def _new(self, urgent: bool) -> Any:
        if self._device.type != "cuda":
            return torch.cpu.Stream()
        handle = kernels().userbuffers.new_stream(self._device.index, urgent)
        return torch.cuda.ExternalStream(handle, self._device)


def handle_of(stream: Any) -> int:
    return getattr(stream, "cuda_stream", 0)


class Lanes:
    """Runs a GEMM's pieces on two streams in turn, so that each fills the SMs that the one before
    it leaves idle. On leaving, the caller's stream waits for all of them."""

    def __init__(self, streams: Streams, alternate: bool = True) -> None:
        self._streams, self._count, self._main = streams, 0, streams.current()
        self._sides = (streams.side,) if alternate and streams.lanes > 1 else ()

    def __enter__(self) -> Self:
        self.start = self._main.record_event()
        for stream in self._sides:
            stream.wait_event(self.start)
        return self

    def run(self, work: Callable[[], object], after: Any = None) -> Any:
        """Runs `work` once the event `after` has come, and returns its stream."""
        lane = self._sides[0] if self._sides and self._count % 2 else self._main
        self._count += 1
        if after is not None:
            lane.wait_event(after)
        self._streams.switch(lane)
        work()
        return lane

    def __exit__(self, *_: object) -> None:
        self._streams.switch(self._main)
        for stream in self._sides:
            self._main.wait_stream(stream)
