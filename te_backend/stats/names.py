"""The statistics: their names, and how each follows from a row of totals."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from te_backend.ops.tally import Total

CAST_TENSORS = ("activation", "weight", "gradient")
TENSORS = (*CAST_TENSORS, "output", "dgrad", "wgrad")
BLOCK_RANGE = "max_blockwise_dynamic_range"

Formula = Callable[[Sequence[float]], float]


class View(NamedTuple):
    """The FP8 form that a tensor is held against. Without a recipe, that of training itself."""

    recipe: str = ""
    columnwise: bool = False


class Blocks(NamedTuple):
    """Runs of `size` values, or with two `dims` squares of that side."""

    size: int = 32
    dims: int = 1


class Statistic(NamedTuple):
    name: str
    measure: str
    view: View | Blocks = View()

    @property
    def is_quantized(self) -> bool:
        return self.measure in QUANTIZED

    def label(self, tensor: str) -> str:
        if not isinstance(self.view, Blocks):
            return self.name
        suffix = "_max_over_orientations" if both_orientations(tensor) else ""
        return f"{self.name}_block_size_{self.view.size}_dims_{self.view.dims}{suffix}"

    def value(self, totals: Sequence[float]) -> float | None:
        """None if the tensor was not seen, had no finite value, or was not cast from exact ones."""
        if self.measure == "non_finite":
            return totals[Total.NON_FINITE] if any(totals[: Total.NON_ZERO]) else None
        was_cast = totals[Total.MAX_SCALE] > -math.inf
        if totals[Total.MAX] == -math.inf or (self.is_quantized and not was_cast):
            return None
        value = (QUANTIZED if self.is_quantized else PLAIN)[self.measure](totals)
        return None if math.isnan(value) else value


def both_orientations(tensor: str) -> bool:
    return tensor in ("activation", "weight")


def _mean(total: Total, factor: float = 1) -> Formula:
    return lambda t: factor * t[total] / t[Total.FINITE]


def _amax(t: Sequence[float]) -> float:
    return max(t[Total.MAX], t[Total.MIN])


def _std(t: Sequence[float]) -> float:
    return math.sqrt(max(_mean(Total.SQUARES)(t) - _mean(Total.SUM)(t) ** 2, 0))


PLAIN: dict[str, Formula] = {
    "min": lambda t: -t[Total.MIN],
    "max": lambda t: t[Total.MAX],
    "mean": _mean(Total.SUM),
    "std": _std,
    "l1_norm": lambda t: t[Total.MAGNITUDES],
    "l2_norm": lambda t: math.sqrt(t[Total.SQUARES]),
    "amax": _amax,
    "cur_amax": _amax,
    "dynamic_range": lambda t: math.log2(_amax(t) / -t[Total.LEAST_MAGNITUDE] or 1),
    BLOCK_RANGE: lambda t: t[Total.MAX],
}
QUANTIZED: dict[str, Formula] = {
    "underflows%": _mean(Total.UNDERFLOWS, 100),
    "overflows%": _mean(Total.OVERFLOWS, 100),
    "relative_error%": lambda t: 100 * t[Total.RELATIVE_ERRORS] / max(t[Total.NON_ZERO], 1),
    "mse": _mean(Total.SQUARE_ERRORS),
    "scale_inv_min": lambda t: -t[Total.MIN_SCALE],
    "scale_inv_max": lambda t: t[Total.MAX_SCALE],
}
_PREFIXES = {
    "": "",
    **dict.fromkeys(("delayed_", "fp8_delayed_scaling_"), "delayed"),
    **dict.fromkeys(("tensorwise_", "fp8_current_scaling_"), "tensorwise"),
    **dict.fromkeys(("blockwise_", "fp8_block_scaling_"), "blockwise"),
}
STATISTICS = {
    statistic.name: statistic
    for statistic in (
        *(Statistic(name, name) for name in (*PLAIN, "non_finite") if name != BLOCK_RANGE),
        Statistic(BLOCK_RANGE, BLOCK_RANGE, Blocks()),
        *(
            Statistic(prefix + measure + suffix, measure, View(_PREFIXES[prefix], bool(suffix)))
            for prefix, measure, suffix in itertools.product(
                _PREFIXES, QUANTIZED, ("", "_columnwise")
            )
        ),
    )
}
