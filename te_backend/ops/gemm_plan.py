"""A cuBLASLt plan, and the timing that picks its algorithm."""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.ops.extension import DTYPE_CODES, DeviceStream, is_capturing, kernels
from te_backend.ops.gemm_trial import Trial, medians_in_turns
from te_backend.ops.log import notice

WORKSPACE_BYTES = 32 << 20  # what cuBLASLt recommends for Hopper
USES_BEFORE_TUNING = 3  # a shape that comes only once or twice is not worth timing
# Each tuning waits for the GPU. A job with fixed lengths needs fewer than this many, and beyond
# them a shape must come back ever more often, so that changing lengths soon stop costing any.
PROMPT_TUNINGS, TUNINGS_TO_DOUBLE = 64, 8
# Between two powers of two, a model has at most so many widths that meet the same other two sizes.
# Any more are lengths that change, and tuning one of those, which takes up to 160 launches, is put
# off until it has proved common.
STEADY_SIZES, USES_OF_A_CHANGING_LENGTH = 4, 1024
ROUNDS = 9
FACTOR_SPACING = 4  # elements between the zero and the one, so that both are aligned to 16 bytes
TUNING = "timing cuBLASLt's algorithms for each new GEMM shape, which slows the first steps"


class GemmData(NamedTuple):
    """The addresses of one call: the struct of this name in csrc/kernels/gemm.h."""

    a: int
    a_scales: int
    b: int
    b_scales: int
    bias: int
    output: int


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
        # Where it can see that beta is 1, cuBLASLt lets TMA add a product that is
        # already rounded. That is harmless only in FP32.
        self._hides_factors = accumulate and output != DTYPE_CODES[torch.float32]
        self._problem, self._accumulate = (a, b, k, output, fast, self._hides_factors), accumulate
        self._gemm: Any = None
        self._uses = 0
        # The tokens are the rows of an activation, and the terms of a weight gradient's sum.
        self._similar = _similar_sizes(a[1], None, b[1], k), _similar_sizes(k, a[1], b[1], None)
        self._trial: Trial | None = None

    def run(
        self, stream: DeviceStream, data: GemmData, output: Tensor, deterministic: bool
    ) -> None:
        """`output` is the tensor at `data.output`."""
        if self._gemm is None:
            self._gemm = kernels().Gemm(stream[0], *self._problem, data, WORKSPACE_BYTES)
        if deterministic or torch.are_deterministic_algorithms_enabled():
            return self._launch(stream, 0, data, output)
        if self.fastest is None:
            self._uses += 1
            if self._is_worth_tuning() and not is_capturing(output.device):
                notice(TUNING)
                Plan.tunings += 1
                self.fastest = self._time_algorithms(stream, data, output)
        if self._trial is None or is_capturing(output.device):
            return self._launch(stream, self.fastest or 0, data, output)
        winner = self._trial.run(lambda one: self._launch(stream, one, data, output), stream[0])
        if winner is not None:
            self.fastest, self._trial = winner, None
        return None

    def _is_worth_tuning(self) -> bool:
        if self._uses < USES_OF_A_CHANGING_LENGTH and max(map(len, self._similar)) > STEADY_SIZES:
            return False
        doublings = max(Plan.tunings - PROMPT_TUNINGS, 0) // TUNINGS_TO_DOUBLE
        return self._uses >= USES_BEFORE_TUNING << doublings

    def _time_algorithms(self, stream: DeviceStream, data: GemmData, output: Tensor) -> int:
        """Times the candidates in turns on the real operands, so that clock drift hits all.

        It allocates nothing: a sum that is being accumulated gets zero times the product.
        """
        alpha = 0 if self._accumulate else 1
        with torch.cuda.device(stream[0]):
            candidates = []
            for algorithm in range(self._gemm.algorithms):
                # An activation must not change with tuning: scoring has to equal training.
                if not (self._accumulate or self._gemm.splits_like_first(algorithm)):
                    continue
                # The first launch loads the kernel, for which a full GPU may have no room.
                with contextlib.suppress(RuntimeError):
                    self._launch(stream, algorithm, data, output, alpha)
                    candidates.append(algorithm)
            if len(candidates) < 2:
                return candidates[0] if candidates else 0
            order = candidates * ROUNDS
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
            # Holds the GPU back until all is queued, or a small GEMM would time the host.
            torch.cuda._sleep(len(order) * 100_000)
            marks[0].record()
            for algorithm, mark in zip(order, marks[1:], strict=True):
                self._launch(stream, algorithm, data, output, alpha)
                mark.record()
            marks[-1].synchronize()
        medians = medians_in_turns(itertools.pairwise(marks), len(candidates))
        self._trial = Trial.among(dict(zip(candidates, medians, strict=True)))
        return candidates[medians.index(min(medians))]

    def _launch(
        self, stream: DeviceStream, algorithm: int, data: GemmData, output: Tensor, alpha: int = 1
    ) -> None:
        """`alpha` is 0 or 1."""
        if not self._hides_factors:
            zero, workspace = _fixed_addresses(stream)
        else:  # what a capture makes holds its values only in that graph's replays
            factors = (_new_factors if is_capturing(output.device) else _kept_factors)(stream)
            zero, workspace = factors.data_ptr(), _workspace(stream).data_ptr()
        step = FACTOR_SPACING * 4
        alpha_address, beta_address = zero + alpha * step, zero + self._accumulate * step
        self._gemm.run(stream, algorithm, data, alpha_address, beta_address, workspace)


def restart_tuning() -> None:
    """New shapes are then tuned as promptly as in a new process."""
    Plan.tunings = 0
    _sizes_seen.cache_clear()


def _similar_sizes(size: int, *shape: int | None) -> set[int]:
    """Notes `size`, which stands for the None in `shape`. The set goes on growing with others."""
    seen = _sizes_seen(shape, (size - 1).bit_length())
    seen.add(size)
    return seen


@functools.lru_cache(maxsize=4096)
def _sizes_seen(shape: tuple[int | None, ...], power_of_two: int) -> set[int]:
    return set()


@functools.cache
def _fixed_addresses(stream: DeviceStream) -> tuple[int, int]:
    """Of the factors on the host, and of the stream's workspace."""
    return _kept_factors(None).data_ptr(), _workspace(stream).data_ptr()


def _new_factors(stream: DeviceStream | None) -> Tensor:
    """A zero and a one, for the stream's kernels to read, or else on the host."""
    places = torch.arange(2 * FACTOR_SPACING, device=stream[0] if stream else "cpu")
    return (places >= FACTOR_SPACING).float()


_kept_factors = functools.cache(_new_factors)


@functools.cache
def _workspace(stream: DeviceStream) -> Tensor:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=stream[0])
