#!/usr/bin/env python3
"""Draws the manual's charts from results/, and prints the README's table of whole jobs.

Usage: plot.py [FOLDER]    (where the charts go; docs/ by default)

To publish new figures, replace results/h100-whole-jobs.jsonl with rows from whole_jobs.py.
"""

import json
import sys
from pathlib import Path

from backends import BACKENDS
from matplotlib.figure import Figure

HERE = Path(__file__).resolve().parent
WHOLE_JOBS = HERE / "results" / "h100-whole-jobs.jsonl"
CURVES = HERE / "results" / "h200-convergence.json"
TITLES = {
    "llama3-8b": "Llama 3 8B",
    "llama3-1b": "Llama 3.2 1B",
    "deepseek-v3": "DeepSeek-V3",
    "qwen3-moe": "Qwen3-30B-A3B",
    "gpt-oss": "gpt-oss-20b",
}
MEASURES = {  # a key of the rows: its axis label, and how its values are written
    "ms": ("Time per iteration, ms", "{:,.0f}"),
    "peak_gib": ("Peak GPU memory, GiB", "{:.1f}"),
}
SIDES = (("Transformer Engine", "#999999"), ("te-backend", "#1f6fb2"))

Jobs = dict[str, list[dict]]  # by title: TE's row, then ours


def read_jobs(path: Path) -> Jobs:
    """The jobs that ran on one rank. A job that lacks a side is an error, not a gap."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    found = {(row["job"], row["backend"]): row for row in rows if row["expert_ranks"] == 1}
    names = dict.fromkeys(job for job, _ in found)
    for name in names:
        for backend in BACKENDS:
            if not MEASURES.keys() <= found.get((name, backend), {}).keys():
                sys.exit(f"error: {path} has no time and peak memory for {name} on {backend}")
    return {
        TITLES.get(name, name): [found[name, backend] for backend in BACKENDS]
        for name in {**TITLES, **names}
        if name in names
    }


def table(jobs: Jobs) -> str:
    lines = [
        "| Job | TE, ms | Ours, ms | Speedup | In GPU time alone "
        "| TE's peak, GiB | Our peak, GiB | Memory ratio |",
        "|---" * 8 + "|",
    ]
    for title, (theirs, ours) in jobs.items():
        cells = [title]
        for key, (_, form) in MEASURES.items():
            cells += form.format(theirs[key]), form.format(ours[key])
            cells.append(f"{theirs[key] / ours[key]:.2f}x")
        kernel_times = [sum(row["gpu_ms"].values()) for row in (theirs, ours)]
        cells.insert(4, f"{kernel_times[0] / kernel_times[1]:.2f}x")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def whole_jobs(jobs: Jobs) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(MEASURES), sharey=True, gridspec_kw={"wspace": 0.06})
    for panel, (key, (label, form)) in zip(panels, MEASURES.items(), strict=True):
        for side, (name, color) in enumerate(SIDES):
            places = [index + 0.4 * side - 0.2 for index in range(len(jobs))]
            values = [rows[side][key] for rows in jobs.values()]
            bars = panel.barh(places, values, 0.4, label=name, color=color)
            panel.bar_label(bars, fmt=form, fontsize=8, padding=2)
        panel.set(title=f"{label} (lower is better)", yticks=range(len(jobs)), yticklabels=[*jobs])
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def losses(curves: dict) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    whole, gap = figure.subplots(1, 2)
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
    return figure


def main(arguments: list[str]) -> None:
    folder = Path(arguments[0]) if arguments else HERE.parent / "docs"
    if len(arguments) > 1 or not folder.is_dir():
        sys.exit(__doc__)
    jobs = read_jobs(WHOLE_JOBS)
    whole_jobs(jobs).savefig(folder / "whole-jobs.png", dpi=100)
    losses(json.loads(CURVES.read_text())).savefig(folder / "losses.png", dpi=100)
    print(table(jobs))


if __name__ == "__main__":
    main(sys.argv[1:])
