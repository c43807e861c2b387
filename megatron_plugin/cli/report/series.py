"""A log in memory: the history of each statistic, of each tensor, of each layer."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

TENSORS = ("activation", "weight", "gradient", "output", "dgrad", "wgrad")


class Series(NamedTuple):
    """Steps rise. `is_current` is false where a resumed job has changed the recipe since."""

    steps: np.ndarray
    values: np.ndarray
    is_current: np.ndarray

    def where(self, chosen: np.ndarray) -> "Series":
        return Series(*(column[chosen] for column in self))

    def at(self, step: int) -> float | None:
        found = self.values[self.steps == step]
        return float(found[0]) if len(found) else None


def merged(parts: list[Series], combine: np.ufunc) -> Series:
    """One value a step: those that share a step are combined."""
    if len(parts) == 1 and (np.diff(parts[0].steps) > 0).all():
        return parts[0]  # the usual case, in which a tensor's statistics also share their steps
    whole = Series(*map(np.concatenate, zip(*parts, strict=True)))
    whole = whole.where(np.argsort(whole.steps, kind="stable"))
    steps, starts = np.unique(whole.steps, return_index=True)
    return Series(steps, combine.reduceat(whole.values, starts), whole.is_current[starts])


class NonFinite(NamedTuple):
    """The least is the earliest."""

    step: int
    order: int
    rank: int
    microbatch: int
    layer: str
    tensor: str

    @property
    def is_aftermath(self) -> bool:
        """One bad gradient spoils every weight, so this layer is merely the first to run."""
        return self.tensor == "weight"


@dataclass(frozen=True)
class Run:
    """`series` is by layer, tensor and statistic.

    A bare statistic is what training did; `blockwise_mse` is what that recipe would have given.
    """

    recipes: dict[str, str]  # the latest of each layer, in forward order
    series: dict[tuple[str, str, str], Series]
    non_finite: NonFinite | None

    def has(self, statistic: str) -> bool:
        return any(name == statistic for _, _, name in self.series)

    def under_current_recipes(self) -> "Run":
        current = {
            key: series if series.is_current.all() else series.where(series.is_current)
            for key, series in self.series.items()
            if series.is_current.any()
        }
        return replace(self, series=current)
