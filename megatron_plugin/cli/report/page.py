"""One HTML file, with no scripts and nothing to fetch."""

from collections.abc import Iterator
from html import escape

from megatron_plugin.cli.report import charts
from megatron_plugin.cli.report.series import TENSORS, Run
from megatron_plugin.cli.report.summary import TEXT_COLUMNS, WORST, Summary

SCALE_HISTORIES = 5
MAPS = {
    "relative_error%": ("Error", "relative_error%: about 2.2 is healthy in E4M3, and 4.5 in E5M2."),
    "mse": ("Error", "mse: the mean of (q - x)²."),
    "underflows%": ("Underflow", "underflows%: the elements that quantizing turned to zero."),
    "dynamic_range": (
        "Dynamic range",
        "dynamic_range: log₂ of the largest over the least above 0.",
    ),
    "amax": ("Largest magnitude", "amax: the greatest |x|."),
}
CSS = """
body { max-width: 1120px; margin: 32px auto; padding: 0 24px; color: #1f2933; background: white;
       font: 15px/1.5 system-ui, "Liberation Sans", sans-serif }
h1 { margin: 0; font-size: 26px }
h2 { margin: 28px 0 2px; font-size: 18px }
p { margin: 0 0 10px; color: #52606d }
.alarm, .warning { margin: 12px 0; padding: 8px 14px; border-left: 4px solid }
.alarm { color: #9b1020; background: #fdeeee; font-weight: 600 }
.warning { color: #7a5200; background: #fff8e1 }
section { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: 14px }
th, td { padding: 3px 10px; border-bottom: 1px solid #e4e7eb; text-align: left }
th { border-color: #9aa5b1 }
.number { text-align: right; font-variant-numeric: tabular-nums }
pre, td:first-child { font: 13px/1.5 ui-monospace, Menlo, Consolas, monospace }
pre { margin: 0; padding: 12px 16px; border-radius: 6px; background: #f3f5f7; overflow-x: auto }
summary { padding: 6px 10px; color: #2563a8; font-size: 14px; cursor: pointer }
svg { width: 100%; min-width: 720px; height: auto }
svg image { image-rendering: pixelated }
"""


def render(run: Run, summary: Summary, name: str, warnings: list[str]) -> str:
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _tag("title", f"FP8 report: {name}"),
        f"<style>{CSS}</style>",
        _tag("h1", "FP8 report"),
        _tag("p", " · ".join([name, *_extent(run)])),
        _tag("p", summary.alarm, "alarm") if summary.alarm else "",
        *(_tag("p", f"Warning: {warning}", "warning") for warning in warnings),
        *_sections(run, summary),
        "</html>\n",
    ]
    return "\n".join(lines)


def _extent(run: Run) -> Iterator[str]:
    if run.series:
        yield f"{len({layer for layer, _, _ in run.series})} of {len(run.recipes)} layers watched"
        first = min(series.steps[0] for series in run.series.values())
        yield f"steps {first} to {max(series.steps[-1] for series in run.series.values())}"


def _sections(run: Run, summary: Summary) -> Iterator[str]:
    verdict, snippet = summary.advice
    yield _section("Worst layers", summary.basis, _ranking(summary))
    yield _section("What to try", verdict, snippet and _tag("pre", snippet))
    for statistic in filter(MAPS.__contains__, summary.statistics):
        title, meaning = MAPS[statistic]
        note = f"{meaning} A cell is the worst of its steps, or white if none was logged."
        yield _section(title, note, charts.heat_maps(run, statistic))
    if worst_steps := _worst_with_scales(run, summary):
        note = (
            "log₂ of scale_inv in the worst layers, from its least to its greatest. "
            "The dotted line is the layer's worst step."
        )
        yield _section("Scales", note, charts.scale_histories(run, worst_steps))


def _worst_with_scales(run: Run, summary: Summary) -> dict[str, int]:
    found = [
        (peak.layer, peak.step)
        for peak in summary.ranking
        if any(charts.scales(run, peak.layer, tensor) for tensor in TENSORS)
    ]
    return dict(found[:SCALE_HISTORIES])


def _ranking(summary: Summary) -> str:
    worst, others = summary.rows[:WORST], summary.rows[WORST:]
    html = _table(summary.headings, worst) if worst else ""
    if others:
        table = _table(summary.headings, others)
        html += f"<details><summary>{len(others)} more</summary>{table}</details>"
    return html


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [_row("th", headings), *(_row("td", cells) for cells in rows)]
    return "\n".join(["<table>", *lines, "</table>"])


def _row(tag: str, cells: list[str]) -> str:
    texts = [_tag(tag, cell) for cell in cells[: len(TEXT_COLUMNS)]]
    numbers = [_tag(tag, cell, "number") for cell in cells[len(TEXT_COLUMNS) :]]
    return f"<tr>{''.join(texts + numbers)}</tr>"


def _section(title: str, note: str, html: str) -> str:
    return f"<section>\n{_tag('h2', title)}\n{_tag('p', note)}\n{html}\n</section>"


def _tag(name: str, text: str, style: str = "") -> str:
    """All text from a log passes through here, or through matplotlib, and is escaped."""
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{escape(text, quote=False)}</{name}>"
