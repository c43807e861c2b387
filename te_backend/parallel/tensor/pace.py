"""How many peers' tokens each piece of a ring's GEMM takes, by a model of how long things last.

Few pieces cost least, but a long one must wait for all of its tokens. The model reads only shapes,
so every rank and every run cuts alike. Its rates are an H100's, and only their ratios matter much.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from te_backend.ops.gemm import BoundGemm

# All are for a microsecond, or in microseconds.
FLOPS = {1: 1.35e9, 2: 7.2e8, 4: 5e7}  # by an operand's bytes for each element
LINK_BYTES, MEMORY_BYTES = 3.6e5, 3e6
PUT, SIGNALS = 2.5, 20  # what each put adds, and the signals before the first and after the last
PIECE, LAUNCH = 3, 1.5  # what each piece adds on the GPU, and what its launch is taken to cost


class Pace(NamedTuple):
    """The microseconds for one rank's tokens."""

    gemm: float
    transfer: float
    least_gemm: float  # However few its tokens, a piece reads the whole weight.

    @classmethod
    def of(cls, product: BoundGemm, rows: int, sent_bytes: int) -> "Pace":
        weight = product.b
        if isinstance(weight, Tensor):
            elements, width = weight.numel(), weight.element_size()
        else:
            elements, width = weight.layout.rows * weight.layout.cols, 1
        gemm = 2 * rows * elements / FLOPS[width]
        return cls(gemm, sent_bytes / LINK_BYTES + PUT, elements * width / MEMORY_BYTES)

    @property
    def transfers_end_last(self) -> bool:
        return self.transfer + SIGNALS > self.gemm


@functools.lru_cache(maxsize=1024)
def run_lengths(size: int, pace: Pace, aggregate: bool | None) -> tuple[int, ...]:
    """The peers in each piece of an all-gather. A reduce-scatter is one that runs backwards.

    A run's length is a power of two that divides its first distance, as ring.py needs.
    """
    if aggregate is not None:
        pairs = (size - 2) // 2 * aggregate
        return (1, *[2] * pairs, *[1] * (size - 2 - 2 * pairs))

    def duration(length: int) -> float:
        return max(length * pace.gemm, pace.least_gemm) + PIECE

    # For the first distances, and for each number of pieces: the earliest end, and its runs.
    best: list[dict[int, tuple[float, tuple[int, ...]]]] = [{0: (duration(1), ())}]
    for last in range(1, size):
        found: dict[int, tuple[float, tuple[int, ...]]] = {}
        arrival, length = SIGNALS + last * pace.transfer, 1
        while length <= last and (last + 1) % length == 0:
            for count, (end, runs) in best[last - length].items():
                option = max(end, arrival) + duration(length), (*runs, length)
                found[count + 1] = min(option, found.get(count + 1, option))
            length *= 2
        best.append(found)
    return min(best[-1].values(), key=lambda option: option[0] + LAUNCH * len(option[1]))[1]
