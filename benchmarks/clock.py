"""Times work on the GPU. Without one the benchmarks are only rehearsed, on the host's clock."""

import time

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
REHEARSAL = "There is no GPU: this is a rehearsal on the CPU, and its times mean nothing."
CYCLES_PER_SECOND = 2e9  # above any clock that the card reaches, so a pause is never too short

Mark = torch.cuda.Event | float


def mark() -> Mark:
    """The moment at which the current stream gets here."""
    if not ON_GPU:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Mark, end: Mark) -> float:
    if not ON_GPU:
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def pause(seconds: float) -> None:
    """Keeps the current stream in a kernel of one thread for at least this long."""
    if ON_GPU:
        torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))
