#!/usr/bin/env python3
"""Draws the two charts of docs/performance.md. Needs matplotlib.

Usage: plot.py ROWS.jsonl CURVES.json FOLDER
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from compare import DENSE, RECIPES, pick, read_rows


def speed(rows: list[dict], path: Path) -> None:
    figure, panels = plt.subplots(1, len(DENSE), figsize=(11, 3.2), layout="constrained")
    for panel, workload in zip(panels, DENSE, strict=True):
        for shift, backend, label, color in (
            (-0.2, "te", "Transformer Engine", "#999999"),
            (0.2, "te_backend", "te-backend", "#1f6fb2"),
        ):
            best = [min(r["ms"] for r in pick(rows, backend, workload, name)) for name in RECIPES]
            places = [index + shift for index in range(len(RECIPES))]
            bars = panel.bar(places, best, 0.4, label=label, color=color)
            panel.bar_label(bars, fmt="%.1f", fontsize=8)
        panel.set(title=workload, xticks=range(len(RECIPES)), xticklabels=RECIPES)
        panel.margins(y=0.1)
    panels[0].set_ylabel("best ms a microbatch (less is faster)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=100)


def losses(curves: dict, path: Path) -> None:
    figure, (whole, gap) = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    reference = dict(curves["BF16"]["loss"])
    for name, curve in curves.items():
        steps, values = zip(*curve["loss"], strict=True)
        [line] = whole.plot(steps, values, label=name, linewidth=1)
        if "seed" not in name:  # another seed reads other batches
            gaps = [100 * (value / reference[step] - 1) for step, value in curve["loss"]]
            gap.plot(steps, gaps, color=line.get_color(), linewidth=1)
    whole.set(xlabel="step", ylabel="training loss", ylim=(0.5, 3))
    gap.set(xlabel="step", ylabel="training loss against BF16, %")
    whole.legend(fontsize=8, ncols=2)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    rows, curves, folder = map(Path, sys.argv[1:])
    speed(read_rows(rows), folder / "speed.png")
    losses(json.loads(curves.read_text()), folder / "losses.png")
