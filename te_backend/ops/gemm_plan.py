"""A cuBLASLt plan, and the timing that picks its algorithm."""

import functools
import itertools
import statistics
from typing import Any

import torch
from torch import Tensor

from te_backend.ops.extension import is_capturing, kernels

Queue = tuple[int, int]

WORKSPACE_BYTES = 32 << 20  # what cuBLASLt recommends for Hopper
USES_BEFORE_TUNING = 3  # a shape that comes only once or twice is not worth timing
MOST_TUNINGS = 256  # each one waits for the GPU, and ever-changing shapes must not go on doing so
ROUNDS = 9


class Plan:
    tunings = 0

    def __init__(
        self,
        a: tuple[int, ...],
        b: tuple[int, ...],
        k: int,
        output: int,
        fast: bool,
        accumulate: bool,
    ) -> None:
        """`a` and `b` are GemmOperands, and `output` is a dtype's code."""
        self.output_shape = (a[1], b[1])
        self.fastest: int | None = None
        self._problem, self._accumulate = (a, b, k, output, fast), accumulate
        self._gemm: Any = None
        self._uses = 0

    def run(
        self, queue: Queue, inputs: tuple[int, ...], output: Tensor, deterministic: bool
    ) -> None:
        """`inputs` are the addresses of a GemmData, all but the output's."""
        if self._gemm is None:
            example = (*inputs, output.data_ptr())
            self._gemm = kernels().Gemm(queue[0], *self._problem, example, WORKSPACE_BYTES)
        if deterministic or torch.are_deterministic_algorithms_enabled():
            return self._launch(queue, 0, inputs, output)
        if self.fastest is None and Plan.tunings < MOST_TUNINGS:
            self._uses += 1
            if self._uses >= USES_BEFORE_TUNING and not is_capturing(output.device):
                Plan.tunings += 1
                scratch = torch.zeros_like(output) if self._accumulate else output
                self.fastest = self._time_algorithms(queue, inputs, scratch)
        return self._launch(queue, self.fastest or 0, inputs, output)

    def _time_algorithms(self, queue: Queue, inputs: tuple[int, ...], scratch: Tensor) -> int:
        """Times the candidates in turns on the real operands, so that clock drift hits all."""
        candidates = range(self._gemm.algorithms)
        order = [algorithm for _ in range(ROUNDS) for algorithm in candidates]
        with torch.cuda.device(queue[0]):
            for algorithm in candidates:  # the first launch loads the kernel
                self._launch(queue, algorithm, inputs, scratch)
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
            # Holds the GPU back until all is queued, or a small GEMM would time the host.
            torch.cuda._sleep(len(order) * 100_000)
            marks[0].record()
            for algorithm, mark in zip(order, marks[1:], strict=True):
                self._launch(queue, algorithm, inputs, scratch)
                mark.record()
            marks[-1].synchronize()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        return min(candidates, key=lambda first: statistics.median(times[first :: len(candidates)]))

    def _launch(
        self, queue: Queue, algorithm: int, inputs: tuple[int, ...], output: Tensor
    ) -> None:
        data = (*inputs, output.data_ptr())
        self._gemm.run(queue, algorithm, data, self._accumulate, _workspace(queue).data_ptr())


@functools.cache
def _workspace(queue: Queue) -> Tensor:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=queue[0])
