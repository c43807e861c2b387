"""Heat maps and scale histories, as SVG to put inside a page."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from megatron_plugin.cli.report.series import TENSORS, Run, Series

COLUMNS = 100  # few enough that each is some pixels wide
WIDTH, ROW = 8.4, 0.15  # inches
# Powers of ten. They are fixed where a figure has a meaning of its own, so a healthy run is blue.
RANGES = {"relative_error%": (0, 2), "underflows%": (-1, 2)}
SHADES = [(0, "#e6f0f9"), (0.35, "#bcd7ee"), (0.5, "#fed976"), (0.75, "#f03b20"), (1, "#67001f")]
COLORS = LinearSegmentedColormap.from_list("alarm", SHADES)
INK, FAINT, BLUE, RED = "#1f2933", "#c5ccd3", "#2563a8", "#bd0026"
STYLE = {
    "svg.fonttype": "none",  # names stay text
    "svg.hashsalt": "te-backend",  # the same log gives the same page
    "text.parse_math": False,
    "font.size": 8,
    "text.color": INK,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": INK,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.formatter.useoffset": False,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}


@contextmanager
def _styled() -> Iterator[None]:
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        yield


@_styled()
def heat_maps(run: Run, statistic: str) -> str:
    """Layers by steps, with a map for each tensor."""
    logged = [(layer, tensor) for layer, tensor, name in run.series if name == statistic]
    layers = list(dict.fromkeys(layer for layer, _ in logged))
    tensors = sorted({tensor for _, tensor in logged}, key=TENSORS.index)
    rows = (tensors[first : first + 3] for first in range(0, len(tensors), 3))
    return "\n".join(_row_of_maps(run, statistic, layers, row) for row in rows)


def _row_of_maps(run: Run, statistic: str, layers: list[str], tensors: list[str]) -> str:
    figure, panels = _panels(1, len(tensors), ROW * max(len(layers), 4), gap=0.06)
    for axes, tensor in zip(panels[0], tensors, strict=True):
        rows = [run.series.get((layer, tensor, statistic)) for layer in layers]
        _heat_map(axes, rows, tensor, RANGES.get(statistic))
    first = panels[0, 0]
    for row, layer in enumerate(layers):  # far quicker than as many ticks
        first.text(
            -0.02, row, layer, transform=first.get_yaxis_transform(), ha="right", va="center"
        )
    return _svg(figure)


def _heat_map(
    axes: Axes, rows: list[Series | None], title: str, limits: tuple[int, int] | None
) -> None:
    starts = _column_starts([row for row in rows if row])
    cells = np.array([_binned(row, starts, np.fmax) for row in rows])
    low, high = limits or _decades(cells)
    powers = np.log10(np.maximum(cells, np.finfo(float).tiny))
    image = axes.imshow(powers, COLORS, vmin=low, vmax=high, aspect="auto", interpolation="none")
    axes.hlines(np.arange(1, len(rows)) - 0.5, *axes.get_xlim(), color="white", linewidth=0.5)
    ticks = np.unique(np.linspace(0, len(starts), 4, endpoint=False).astype(int))
    axes.set_xticks(ticks, [str(step) for step in starts[ticks]])
    axes.set(xlabel="step", yticks=[])

    _color_key(axes, image, title, range(low, high + 1, (high - low + 2) // 3))


def _color_key(axes: Axes, image: AxesImage, title: str, powers: range) -> None:
    """Above the map, which may be many screens tall."""
    inch = axes.figure.dpi / axes.bbox.height  # as a share of the map's height
    key = axes.inset_axes((0.1, 1 + 0.26 * inch, 0.8, 0.08 * inch))
    key.set_title(title)
    bar = axes.figure.colorbar(image, key, orientation="horizontal")
    bar.set_ticks(powers, labels=[f"{float(f'1e{power}'):g}" for power in powers])


@_styled()
def scale_histories(run: Run, worst_steps: dict[str, int]) -> str:
    """A row for each of these layers, and a column for each tensor."""
    scaled = {tensor for layer in worst_steps for tensor in TENSORS if scales(run, layer, tensor)}
    tensors = sorted(scaled, key=TENSORS.index)
    figure, panels = _panels(len(worst_steps), len(tensors), 1.15 * len(worst_steps), gap=0.2)
    for row, (layer, step) in zip(panels, worst_steps.items(), strict=True):
        row[0].text(-0.16, 0.5, layer, transform=row[0].transAxes, ha="right", va="center")
        for axes, tensor in zip(row, tensors, strict=True):
            _scale_history(axes, scales(run, layer, tensor), step)
    for top, bottom, tensor in zip(panels[0], panels[-1], tensors, strict=True):
        top.set_title(tensor)
        bottom.set_xlabel("step")
    return _svg(figure)


def scales(run: Run, layer: str, tensor: str) -> list[Series]:
    keys = [(layer, tensor, name) for name in ("scale_inv_min", "scale_inv_max")]
    return [run.series[key] for key in keys if key in run.series]


def _scale_history(axes: Axes, bounds: list[Series], worst_step: int) -> None:
    if not bounds:
        axes.set(xticks=[], yticks=[], frame_on=False)
        return
    starts = _column_starts(bounds)
    least = np.fmin.reduce([_binned(series, starts, np.fmin) for series in bounds])
    most = np.fmax.reduce([_binned(series, starts, np.fmax) for series in bounds])
    least, most = (np.log2(np.where(line > 0, line, np.nan)) for line in (least, most))
    axes.axvline(worst_step, color=RED, linewidth=0.8, linestyle=":")
    axes.fill_between(starts, least, most, color=BLUE, alpha=0.2, linewidth=0)
    for line in (least, most):
        axes.plot(starts, line, color=BLUE, linewidth=0.9, marker="." if len(starts) < 20 else "")
    low, high = axes.get_ylim()
    axes.set_ylim(low - 1, high + 1)  # or a steady scale's jitter would fill the panel
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def _column_starts(rows: list[Series]) -> np.ndarray:
    """The first step of each column. Only logged steps take room."""
    steps = np.unique(np.concatenate([row.steps for row in rows]))
    return steps[:: -(-len(steps) // COLUMNS)]


def _binned(series: Series | None, starts: np.ndarray, extreme: np.ufunc) -> np.ndarray:
    """Each column's extreme, because a mean would hide a spike of one step."""
    cells = np.full(len(starts), np.nan)
    if series:
        extreme.at(cells, np.searchsorted(starts, series.steps, "right") - 1, series.values)
    return cells


def _decades(cells: np.ndarray) -> tuple[int, int]:
    powers = np.log10(cells[cells > 0]) if (cells > 0).any() else np.zeros(1)
    return int(np.floor(powers.min())), int(np.floor(powers.max())) + 1


def _panels(rows: int, columns: int, height: float, gap: float) -> tuple[Figure, np.ndarray]:
    """They fill the figure. Saving adds room for the labels, however long those are."""
    figure = Figure((WIDTH, height))
    figure.subplots_adjust(0, 0, 1, 1, wspace=gap, hspace=0.45)
    return figure, figure.subplots(rows, columns, squeeze=False)


def _svg(figure: Figure) -> str:
    text, no_metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", bbox_inches="tight", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
