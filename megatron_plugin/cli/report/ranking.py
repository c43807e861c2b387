"""Orders layers by their worst tensor's worst step."""

import math
from statistics import median_low
from typing import NamedTuple

import numpy as np

from megatron_plugin.cli.report.series import TENSORS, Run, Series, merged


class Measure(NamedTuple):
    """A sum of statistics. A layer stands out above `factor * median + margin`."""

    statistics: tuple[str, ...]
    factor: float
    margin: float = 0

    @property
    def name(self) -> str:
        return " + ".join(self.statistics)

    def of(self, run: Run, layer: str, tensor: str, prefix: str = "") -> Series | None:
        keys = [(layer, tensor, prefix + statistic) for statistic in self.statistics]
        parts = [run.series[key] for key in keys if key in run.series]
        return merged(parts, np.add) if parts else None


MEASURES = (  # the most telling first
    Measure(("relative_error%",), factor=1.5),  # the format alone sets it, in a healthy layer
    Measure(("underflows%", "overflows%"), factor=2, margin=1),  # the median is often zero
    Measure(("mse",), factor=10),  # it grows with the square of the values
    Measure(("dynamic_range",), factor=1, margin=4),  # a logarithm already
    Measure(("amax",), factor=10),
)


class Peak(NamedTuple):
    layer: str
    tensor: str
    step: int
    value: float


def best_measure(run: Run) -> Measure | None:
    return next((measure for measure in MEASURES if any(map(run.has, measure.statistics))), None)


def peaks(run: Run, measure: Measure | None) -> list[Peak]:
    """Of every tensor, the worst first. Those that stand out are worse than any that do not."""
    found = []
    if (first := run.non_finite) and not first.is_aftermath:
        found.append(Peak(first.layer, first.tensor, first.step, np.inf))
    for layer in run.recipes:
        for tensor in TENSORS:
            if measure and (series := measure.of(run, layer, tensor)):
                worst = series.values.argmax()
                step, value = int(series.steps[worst]), float(series.values[worst])
                found.append(Peak(layer, tensor, step, value))
    outliers = set(standing_out(found, measure))
    return sorted(found, key=lambda peak: (peak not in outliers, -peak.value))


def standing_out(every: list[Peak], measure: Measure | None) -> list[Peak]:
    """Among tensors of their kind: a healthy gradient has twice a healthy activation's error."""
    values: dict[str, list[float]] = {}
    for peak in every:
        if math.isfinite(peak.value):
            values.setdefault(peak.tensor, []).append(peak.value)
    limits = {
        tensor: measure.factor * median_low(some) + measure.margin
        for tensor, some in values.items()
        if measure
    }
    return [peak for peak in every if peak.value > limits.get(peak.tensor, 0)]


def one_a_layer(ordered: list[Peak]) -> list[Peak]:
    first: dict[str, Peak] = {}
    for peak in ordered:
        first.setdefault(peak.layer, peak)
    return list(first.values())
