"""A tensor-parallel group whose ranks are all this process, for overlap.py.

All signals and waits run, and none has to wait. A copy within one GPU is a kernel, which competes
with the GEMM, whereas a put between GPUs takes a copy engine. So does a copy to pinned host memory,
and one of those stands in for each put, shortened so that it lasts as long as the put would.
"""

import enum
import statistics

import clock
import torch

from te_backend.parallel.tensor.bootstrap import Bootstrap
from te_backend.parallel.tensor.userbuffers import Region, Userbuffers

NVLINK_RATE = 360e9  # bytes a second each way; assumed
PROBE_BYTES = 32 << 20 if clock.ON_GPU else 1 << 20
ALIGNMENT, LEAST_BYTES = 256, 4
ROUNDS, COPIES = 7, 8


class Puts(enum.Enum):
    NONE = enum.auto()
    PINNED = enum.auto()
    LOCAL = enum.auto()  # the product's own calls, into this rank's buffer


class CopyEngine:
    def __init__(self) -> None:
        self._source = torch.zeros(PROBE_BYTES, dtype=torch.uint8, device=clock.DEVICE)
        self._host = torch.zeros(PROBE_BYTES, dtype=torch.uint8, pin_memory=clock.ON_GPU)
        # A copy also has a fixed cost, and long ones run slower. Either would make this rate too
        # low, and so the stand-ins too short.
        short, long = (self._seconds(PROBE_BYTES // parts) for parts in (32, 8))
        self.rate = (PROBE_BYTES // 8 - PROBE_BYTES // 32) / (
            long - short if clock.ON_GPU else long
        )

    def _seconds(self, size: int) -> float:
        times = []
        for _ in range(ROUNDS):
            clock.pause(1e-3)
            start = clock.mark()
            for _ in range(COPIES):
                self._copy(size)
            times.append(clock.seconds_between(start, clock.mark()) / COPIES)
        return statistics.median(times)

    def stand_in_for(self, size: int) -> None:
        """Keeps a copy engine busy, on the current stream, for as long as NVLink takes."""
        left = max(LEAST_BYTES, int(size * self.rate / NVLINK_RATE) // ALIGNMENT * ALIGNMENT)
        while left > 0:
            self._copy(min(left, PROBE_BYTES))
            left -= PROBE_BYTES

    def _copy(self, size: int) -> None:
        self._host[:size].copy_(self._source[:size], non_blocking=True)


class OwnPeers(Userbuffers):
    def __init__(self, size: int, engine: CopyEngine) -> None:
        bootstrap = Bootstrap(size // 2, tuple(range(size)), lambda value: [value] * size)
        super().__init__(bootstrap, clock.DEVICE, 20)
        self.engine, self.puts, self.signals = engine, Puts.LOCAL, True
        self.sent: list[int] = []  # the bytes of each put to a peer

    def _copy(
        self, region: Region, distance: int, offset: int, source: int, runs: tuple[int, ...]
    ) -> None:
        width, height, *_ = runs
        if distance:
            self.sent.append(width * height)
        if distance == 0 or self.puts is Puts.LOCAL:
            super()._copy(region, distance, offset, source, runs)
        elif self.puts is Puts.PINNED:
            before = self.streams.current()
            self.streams.switch(self.streams.puts)
            self.engine.stand_in_for(width * height)
            self.streams.switch(before)

    def _meet(self, *args: object) -> None:
        if self.signals:
            super()._meet(*args)
