"""A cuBLASLt plan, and the timing that picks its algorithm."""

import contextlib
import functools
import itertools
import statistics
from typing import Any

import torch
from torch import Tensor

from te_backend.ops.extension import DTYPE_CODES, is_capturing, kernels

Queue = tuple[int, int]

WORKSPACE_BYTES = 32 << 20  # what cuBLASLt recommends for Hopper
USES_BEFORE_TUNING = 3  # a shape that comes only once or twice is not worth timing
# Each tuning waits for the GPU. A job with fixed lengths needs fewer than this many, and beyond
# them a shape must come back ever more often, so that changing lengths soon stop costing any.
PROMPT_TUNINGS, TUNINGS_TO_DOUBLE = 64, 8
ROUNDS = 9
FACTOR_SPACING = 4  # elements between the zero and the one, so that both are aligned to 16 bytes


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
        # Where it can see that beta is 1, cuBLASLt lets the copy engine add a product that is
        # already rounded. That is harmless only in FP32.
        self._hides_factors = accumulate and output != DTYPE_CODES[torch.float32]
        self._problem, self._accumulate = (a, b, k, output, fast, self._hides_factors), accumulate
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
        if self.fastest is None:
            self._uses += 1
            doublings = max(Plan.tunings - PROMPT_TUNINGS, 0) // TUNINGS_TO_DOUBLE
            if self._uses >= USES_BEFORE_TUNING << doublings and not is_capturing(output.device):
                Plan.tunings += 1
                self.fastest = self._time_algorithms(queue, inputs, output)
        return self._launch(queue, self.fastest or 0, inputs, output)

    def _time_algorithms(self, queue: Queue, inputs: tuple[int, ...], output: Tensor) -> int:
        """Times the candidates in turns on the real operands, so that clock drift hits all.

        It allocates nothing: a sum that is being accumulated gets zero times the product.
        """
        alpha = 0 if self._accumulate else 1
        with torch.cuda.device(queue[0]):
            candidates = []
            for algorithm in range(self._gemm.algorithms):
                # An activation must not change with tuning: scoring has to equal training.
                if not (self._accumulate or self._gemm.splits_like_first(algorithm)):
                    continue
                # The first launch loads the kernel, for which a full GPU may have no room.
                with contextlib.suppress(RuntimeError):
                    self._launch(queue, algorithm, inputs, output, alpha)
                    candidates.append(algorithm)
            if len(candidates) < 2:
                return candidates[0] if candidates else 0
            order = candidates * ROUNDS
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
            # Holds the GPU back until all is queued, or a small GEMM would time the host.
            torch.cuda._sleep(len(order) * 100_000)
            marks[0].record()
            for algorithm, mark in zip(order, marks[1:], strict=True):
                self._launch(queue, algorithm, inputs, output, alpha)
                mark.record()
            marks[-1].synchronize()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        medians = [statistics.median(times[i :: len(candidates)]) for i in range(len(candidates))]
        return candidates[medians.index(min(medians))]

    def _launch(
        self, queue: Queue, algorithm: int, inputs: tuple[int, ...], output: Tensor, alpha: int = 1
    ) -> None:
        """`alpha` is 0 or 1."""
        if not self._hides_factors:
            factors = _kept_factors(None)
        else:  # what a capture makes holds its values only in that graph's replays
            factors = (_new_factors if is_capturing(output.device) else _kept_factors)(queue)
        zero, step = factors.data_ptr(), FACTOR_SPACING * 4
        self._gemm.run(
            *(queue, algorithm, (*inputs, output.data_ptr())),
            *(zero + alpha * step, zero + self._accumulate * step, _workspace(queue).data_ptr()),
        )


def _new_factors(queue: Queue | None) -> Tensor:
    """A zero and a one, for the queue's kernels to read, or else on the host."""
    places = torch.arange(2 * FACTOR_SPACING, device=queue[0] if queue else "cpu")
    return (places >= FACTOR_SPACING).float()


_kept_factors = functools.cache(_new_factors)


@functools.cache
def _workspace(queue: Queue) -> Tensor:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=queue[0])
