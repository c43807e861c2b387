"""The statistics: their names, and how each follows from a row of totals."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from te_backend.ops.accumulate_stats import StatField

CAST_TENSORS = ("activation", "weight", "gradient")
TENSORS = (*CAST_TENSORS, "output", "dgrad", "wgrad")
BLOCK_RANGE = "max_blockwise_dynamic_range"

Formula = Callable[[Sequence[float]], float]


class View(NamedTuple):
    """The FP8 form that a tensor is compared with. Without a recipe, that of training itself."""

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
            return totals[StatField.NON_FINITE] if any(totals[: StatField.NON_ZERO]) else None
        was_cast = totals[StatField.MAX_SCALE] > -math.inf
        if totals[StatField.MAX] == -math.inf or (self.is_quantized and not was_cast):
            return None
        value = (QUANTIZED if self.is_quantized else PLAIN)[self.measure](totals)
        return None if math.isnan(value) else value


def both_orientations(tensor: str) -> bool:
    return tensor in ("activation", "weight")


def _mean(total: StatField, factor: float = 1) -> Formula:
    return lambda t: factor * t[total] / t[StatField.FINITE]


def _amax(t: Sequence[float]) -> float:
    return max(t[StatField.MAX], t[StatField.MIN])


def _std(t: Sequence[float]) -> float:
    return math.sqrt(max(_mean(StatField.SQUARES)(t) - _mean(StatField.SUM)(t) ** 2, 0))


PLAIN: dict[str, Formula] = {
    "min": lambda t: -t[StatField.MIN],
    "max": lambda t: t[StatField.MAX],
    "mean": _mean(StatField.SUM),
    "std": _std,
    "l1_norm": lambda t: t[StatField.MAGNITUDES],
    "l2_norm": lambda t: math.sqrt(t[StatField.SQUARES]),
    "amax": _amax,
    "cur_amax": _amax,
    "dynamic_range": lambda t: math.log2(_amax(t) / -t[StatField.LEAST_MAGNITUDE] or 1),
    BLOCK_RANGE: lambda t: t[StatField.MAX],
}
QUANTIZED: dict[str, Formula] = {
    "underflows%": _mean(StatField.UNDERFLOWS, 100),
    "overflows%": _mean(StatField.OVERFLOWS, 100),
    "relative_error%": lambda t: 100 * t[StatField.RELATIVE_ERRORS] / max(t[StatField.NON_ZERO], 1),
    "mse": _mean(StatField.SQUARE_ERRORS),
    "scale_inv_min": lambda t: -t[StatField.MIN_SCALE],
    "scale_inv_max": lambda t: t[StatField.MAX_SCALE],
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
