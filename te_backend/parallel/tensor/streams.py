"""The streams of an overlapped schedule. On the CPU they do nothing, and calls run in order."""

from collections.abc import Callable
from typing import Any, Self

import torch

from te_backend.ops.extension import kernels, warn_of_fallback, why_gemms_take_turns


class Streams:
    """`transfers` carries all of a group's puts, signals and waits, in the host's order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self.transfers, self.side = self._new(urgent=True), self._new(urgent=False)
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
    it leaves idle. On leaving, the caller's stream waits for all of them, and for the transfers."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self._count = streams, 0
        self._others = (streams.side, streams.transfers)

    def __enter__(self) -> Self:
        self._main = self._streams.current()
        start = self._main.record_event()
        for stream in self._others:
            stream.wait_event(start)
        return self

    def run(self, work: Callable[[], object], after: Any = None) -> Any:
        """Runs `work` once the event `after` has come, and returns its stream."""
        lane = self._streams.side if self._count % self._streams.lanes else self._main
        self._count += 1
        if after is not None:
            lane.wait_event(after)
        self._streams.switch(lane)
        work()
        return lane

    def __exit__(self, *_: object) -> None:
        self._streams.switch(self._main)
        for stream in self._others:
            self._main.wait_stream(stream)
