"""Chooses interventions for the worst layers, and writes them as YAML."""

import glob
import math
from typing import NamedTuple

import numpy as np
import yaml

from megatron_plugin.cli.report.ranking import Measure, Peak, one_a_layer, peaks, standing_out
from megatron_plugin.cli.report.series import Run

MOST_LAYERS = 5


class Advice(NamedTuple):
    verdict: str
    snippet: str  # empty if there is nothing to try


def advise(run: Run, measure: Measure | None) -> Advice:
    run = run.under_current_recipes()  # or a layer that was cured would be treated again
    every = peaks(run, measure)
    in_fp8 = [peak for peak in every if run.recipes.get(peak.layer, "off") != "off"]
    if not in_fp8:
        return Advice("No layer that is now in FP8 is ranked, so there is nothing to try.", "")
    outliers = one_a_layer([peak for peak in standing_out(every, measure) if peak in in_fp8])
    chosen = outliers[:MOST_LAYERS] or in_fp8[:1]
    recipes = {peak.layer: _recipe(run, measure, peak) for peak in chosen}
    return Advice(_verdict(len(outliers)), _snippet(recipes))


def _recipe(run: Run, measure: Measure | None, peak: Peak) -> str:
    if measure is None or run.recipes[peak.layer] == "blockwise":
        return "off"
    real = measure.of(run, peak.layer, peak.tensor)
    what_if = measure.of(run, peak.layer, peak.tensor, "blockwise_")
    if real is None or what_if is None:
        return "off"
    # Only in steps that have both: a figure that is logged less often may have missed the spike.
    before = real.values[np.isin(real.steps, what_if.steps)].max(initial=0)
    after = what_if.values[np.isin(what_if.steps, real.steps)].max(initial=0)
    return "blockwise" if before > 0 and after <= before / 2 else "off"


def _verdict(outliers: int) -> str:
    if outliers == 0:
        return "No layer in FP8 stands out. To try the worst anyway, add this to the options file:"
    if outliers == 1:
        return "One layer stands out. To treat it, add this to the options file:"
    which = "them" if outliers <= MOST_LAYERS else f"the worst {MOST_LAYERS}"
    return f"{outliers} layers stand out. To treat {which}, add this to the options file:"


class _Dumper(yaml.SafeDumper):
    """Writes as the manual does: lists are indented, and quotes are double."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def choose_scalar_style(self) -> str:
        return super().choose_scalar_style().replace("'", '"')


def _snippet(recipes: dict[str, str]) -> str:
    rules = [{"layers": [glob.escape(name)], "recipe": recipe} for name, recipe in recipes.items()]
    return yaml.dump(
        {"interventions": rules},
        Dumper=_Dumper,
        default_flow_style=None,
        allow_unicode=True,
        width=math.inf,
    )
