"""Times work that all ranks of a group do together."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from te_backend.ops.gemm_plan import USES_BEFORE_TUNING

REPEATS = 4
CYCLES_PER_SECOND = 2e9  # near enough, for holding the GPU back


def slowest_seconds(
    work: Callable[[], object], group: dist.ProcessGroup, device: torch.device
) -> float:
    """What one call of `work` takes on the group's slowest rank; the same figure on all of them.

    On a GPU it leaves out the time to launch, as a training step does whose host runs ahead.
    """
    for _ in range(USES_BEFORE_TUNING):
        work()
    seconds = torch.zeros(1, dtype=torch.float32, device=device)
    dist.all_reduce(seconds, group=group)
    seconds.item()  # all ranks start together
    start = time.perf_counter()
    for _ in range(REPEATS):
        work()
    elapsed = time.perf_counter() - start
    if device.type == "cuda":
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        torch.cuda._sleep(int(2 * elapsed * CYCLES_PER_SECOND))
        work()  # brings the ranks back in step
        marks[0].record()
        for _ in range(REPEATS):
            work()
        marks[1].record()
        marks[1].synchronize()
        elapsed = marks[0].elapsed_time(marks[1]) / 1e3
    dist.all_reduce(seconds.fill_(elapsed / REPEATS), dist.ReduceOp.MAX, group)
    return seconds.item()
