"""Reads a folder of the logs that `watching/log.py` writes."""

import json
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from megatron_plugin.report.series import TENSORS, NonFinite, Run, Series, merged
from megatron_plugin.watching.log import FORMAT, VERSION

PREFIXES = {
    "delayed_": "delayed",
    "fp8_delayed_scaling_": "delayed",
    "tensorwise_": "tensorwise",
    "fp8_current_scaling_": "tensorwise",
    "blockwise_": "blockwise",
    "fp8_block_scaling_": "blockwise",
}
DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


def read(folder: Path, warn: Callable[[str], None]) -> Run:
    reader = _Reader(warn)
    paths = sorted(path for path in folder.iterdir() if path.suffix == ".jsonl" and path.is_file())
    if not paths:
        raise ValueError(f"{folder} has no .jsonl files; name the run's statistics_folder")
    for path in paths:
        reader.add_file(path)
    run = reader.finish()
    if not run.series and not run.non_finite:
        raise ValueError(f"{folder} holds no statistics; did the run reach a watched step?")
    return run


class _Layer:
    """A layer's records, in flat arrays: a million of them as objects would take gigabytes."""

    def __init__(self) -> None:
        self.recipe = ""
        self.lines, self.steps = array("q"), array("q")  # a line's number is among all files
        # By recipe, tensor and the statistics' names: the lines, and a row of values for each.
        self.tables: dict[tuple[str, str, tuple[str, ...]], tuple[array, array]]
        self.tables = defaultdict(lambda: (array("q"), array("d")))

    def add(self, line: int, record: dict[str, Any]) -> None:
        for tensor, statistics in record.items():
            if tensor in TENSORS:
                lines, values = self.tables[self.recipe, tensor, tuple(statistics)]
                values.fromlist([*statistics.values()])  # adds all of them, or none
                lines.append(line)
        self.steps.append(record["step"])
        self.lines.append(line)  # last, because only this makes the rows above count

    def series(self) -> Iterator[tuple[str, str, Series]]:
        # Backwards, so that the record found for a step is the later one.
        steps, found = np.unique(np.asarray(self.steps)[::-1], return_index=True)
        winners = np.asarray(self.lines)[::-1][found]
        parts = defaultdict(list)
        for (recipe, tensor, names), (lines, values) in self.tables.items():
            _, rows, places = np.intersect1d(lines, winners, True, return_indices=True)
            table = np.asarray(values).reshape(len(lines), len(names))[rows]
            is_current = np.full(len(rows), recipe == self.recipe)
            for name, column in zip(names, table.T, strict=True):
                part = Series(steps[places], column, is_current).where(np.isfinite(column))
                if len(part.steps):
                    parts[tensor, _plain(name, recipe)].append(part)
        for (tensor, name), some in parts.items():
            yield tensor, name, merged(some, np.minimum if name.endswith("min") else np.maximum)


class _Reader:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.layers: dict[str, _Layer] = {}
        self.non_finite: list[NonFinite] = []
        self.lines = 0
        self._earlier: dict[int, list[NonFinite]] = {}  # by step, from the files before this one

    def add_file(self, path: Path) -> None:
        decode, damaged = json.JSONDecoder(parse_constant=_refuse).decode, []
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if (recipes := _header(path, file.readline())) is None:
                self.warn(f"skipped {path.name}, which does not begin as a statistics log does")
                return
            for name, recipe in recipes.items():
                self.layers.setdefault(name, _Layer()).recipe = recipe
            for found in self.non_finite:
                self._earlier.setdefault(found.step, []).append(found)
            self.non_finite.clear()
            for number, line in enumerate(file, 2):
                try:
                    self._add(decode(line))
                except DAMAGE:
                    if line.strip():
                        damaged.append(number)
        if damaged:
            lines = "1 damaged line" if len(damaged) == 1 else f"{len(damaged)} damaged lines"
            self.warn(f"skipped {lines} of {path.name}, from line {damaged[0]}")

    def _add(self, record: dict[str, Any]) -> None:
        self.lines += 1
        if "first_non_finite" in record:
            fields = record | record["first_non_finite"]
            types = NonFinite.__annotations__.items()
            self.non_finite.append(NonFinite(*(kind(fields[name]) for name, kind in types)))
        else:
            self.layers[record["layer"]].add(self.lines, record)
            self._earlier.pop(record["step"], None)  # a later job has run this step again

    def finish(self) -> Run:
        recipes = {name: layer.recipe for name, layer in self.layers.items()}
        series = {
            (layer, tensor, statistic): history
            for layer in recipes
            for tensor, statistic, history in self.layers.pop(layer).series()
        }
        return Run(
            recipes, series, min(chain(self.non_finite, *self._earlier.values()), default=None)
        )


def _header(path: Path, line: str) -> dict[str, str] | None:
    try:
        header = json.loads(line)
        if header["format"] != FORMAT:
            return None
        if header["version"] <= VERSION:
            return {name: str(recipe) for name, recipe in header["layers"].items()}
    except DAMAGE:
        return None
    raise ValueError(
        f"{path} has format version {header['version']}, and this te-backend reads {VERSION}; "
        "upgrade te-backend"
    )


def _plain(statistic: str, recipe: str) -> str:
    """One name for all spellings, and for both layouts, of which the worse then counts."""
    statistic = statistic.removesuffix("_columnwise")
    for prefix, named in PREFIXES.items():
        if statistic.startswith(prefix):
            return ("" if named == recipe else f"{named}_") + statistic.removeprefix(prefix)
    return statistic.removeprefix("cur_")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a finite number")
