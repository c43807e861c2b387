"""Cached cuBLASLt plans, and the timing that picks each one's algorithm."""

import functools
import statistics

import torch
from torch import Tensor

from te_backend.ops.extension import kernels
from te_backend.ops.quantized import Granularity

type Layout = tuple[int, int, int, bool, Granularity]  # the fields of a GemmOperand
type Problem = tuple[Layout, Layout, int, int, bool]  # a, b, k, output dtype, fast accumulation
type Queue = tuple[int, int]

WORKSPACE_BYTES = 32 << 20  # what cuBLASLt recommends for Hopper
MOST_PLANS = 8192
USES_BEFORE_TUNING = 3  # a shape that comes only once or twice is not worth timing
ROUNDS = 5


class Plan:
    def __init__(
        self, device: int, problem: Problem, accumulate: bool, example: tuple[int, ...]
    ) -> None:
        self._gemm = kernels().Gemm(device, *problem, example, WORKSPACE_BYTES)
        self._accumulate = accumulate
        self._uses = 0
        self.fastest: int | None = None

    def run(self, queue: Queue, inputs: tuple[int, ...], output: Tensor, fixed: bool) -> None:
        self._launch(queue, 0 if fixed else self.fastest or 0, inputs, output)

    def wants_tuning(self) -> bool:
        self._uses += 1
        return self.fastest is None and self._uses >= USES_BEFORE_TUNING

    def tune(self, queue: Queue, inputs: tuple[int, ...], scratch: Tensor) -> None:
        """Times the candidates in turns on the real operands, so that clock drift hits all alike."""
        candidates = range(self._gemm.algorithms)
        times: list[list[float]] = [[] for _ in candidates]
        with torch.cuda.device(queue[0]):
            for algorithm in candidates:  # the first launch loads the kernel
                self._launch(queue, algorithm, inputs, scratch)
            order = [algorithm for _ in range(ROUNDS) for algorithm in candidates]
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
            # Holds the GPU back until all is queued, or a small GEMM would time the host.
            torch.cuda._sleep(len(order) * 100_000)
            marks[0].record()
            for algorithm, mark in zip(order, marks[1:], strict=True):
                self._launch(queue, algorithm, inputs, scratch)
                mark.record()
            marks[-1].synchronize()
        for algorithm, start, end in zip(order, marks, marks[1:], strict=False):
            times[algorithm].append(start.elapsed_time(end))
        self.fastest = min(candidates, key=lambda algorithm: statistics.median(times[algorithm]))

    def _launch(
        self, queue: Queue, algorithm: int, inputs: tuple[int, ...], output: Tensor
    ) -> None:
        data = (*inputs, output.data_ptr())
        self._gemm.run(queue, algorithm, data, self._accumulate, _workspace(queue).data_ptr())


_plans: dict[tuple[int, Problem, bool, bool], Plan] = {}


def plan_for(device: int, problem: Problem, accumulate: bool, example: tuple[int, ...]) -> Plan:
    """`example` holds the addresses of a call, as a GemmData."""
    key = (device, problem, accumulate, example[4] != 0)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= MOST_PLANS:
            del _plans[next(iter(_plans))]
        plan = _plans[key] = Plan(device, problem, accumulate, example)
    return plan


@functools.cache
def _workspace(queue: Queue) -> Tensor:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=queue[0])
