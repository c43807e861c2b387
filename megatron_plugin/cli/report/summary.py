"""The findings in words and cells, which the terminal and the page both show."""

import math
from dataclasses import dataclass

from megatron_plugin.cli.report.advice import Advice, advise
from megatron_plugin.cli.report.ranking import (
    MEASURES,
    Measure,
    Peak,
    best_measure,
    one_a_layer,
    peaks,
)
from megatron_plugin.cli.report.series import Run
from megatron_plugin.debug.log import SPOILT_EARLIER

WORST = 10
TEXT_COLUMNS = ("layer", "recipe", "tensor")  # numbers follow


@dataclass(frozen=True)
class Summary:
    alarm: str  # the first non-finite value, or empty
    basis: str
    ranking: list[Peak]
    statistics: list[str]
    rows: list[list[str]]  # one for each of `ranking`
    advice: Advice

    @property
    def headings(self) -> list[str]:
        return [*TEXT_COLUMNS, "worst step", *self.statistics]

    def text(self) -> str:
        table = _aligned([self.headings, *self.rows[:WORST]]) if self.rows else ""
        paragraphs = (self.alarm, self.basis, table, *self.advice)
        return "\n\n".join(paragraph.rstrip() for paragraph in paragraphs if paragraph)


def summarize(run: Run) -> Summary:
    measure = best_measure(run)
    ranking = one_a_layer(peaks(run, measure))
    error = "relative_error%" if run.has("relative_error%") else "mse"
    wanted = (error, "underflows%", "overflows%", *(measure.statistics if measure else ()))
    statistics = list(filter(run.has, dict.fromkeys(wanted)))
    rows = [_row(run, peak, statistics) for peak in ranking]
    return Summary(_alarm(run), _basis(measure), ranking, statistics, rows, advise(run, measure))


def _alarm(run: Run) -> str:
    if not (first := run.non_finite):
        return ""
    return (
        f"First non-finite value: {first.layer}, {first.tensor}, "
        f"step {first.step}, rank {first.rank}, microbatch {first.microbatch}."
    ) + f" {SPOILT_EARLIER}" * first.is_aftermath


def _basis(measure: Measure | None) -> str:
    if measure:
        return (
            f"Layers are ranked by {measure.name}, in the worst step of their worst tensor. "
            "Those that stand out come first."
        )
    names = ", ".join(name for measure in MEASURES for name in measure.statistics)
    return f"To rank layers, log one of {names}."


def _row(run: Run, peak: Peak, statistics: list[str]) -> list[str]:
    cells = [peak.layer, run.recipes.get(peak.layer, "-"), peak.tensor, str(peak.step)]
    for statistic in statistics:
        series = run.series.get((peak.layer, peak.tensor, statistic))
        value = series.at(peak.step) if series else None
        cells.append("-" if value is None else format(value, ".2f" if "%" in statistic else ".3g"))
    if statistics and math.isinf(peak.value):
        cells[-len(statistics)] = "non-finite"
    return cells


def _aligned(rows: list[list[str]]) -> str:
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        pad = str.ljust if index < len(TEXT_COLUMNS) else str.rjust
        columns.append([pad(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(row) for row in zip(*columns, strict=True))
