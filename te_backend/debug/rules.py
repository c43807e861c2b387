"""What to measure and where to intervene, as data."""

import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

from te_backend.debug.names import Statistic

OPERANDS = {
    "fprop": ("activation", "weight"),
    "dgrad": ("gradient", "weight"),
    "wgrad": ("gradient", "activation"),
}
READERS = {  # the GEMMs that read a tensor as it lies, and transposed
    "activation": ("fprop", "wgrad"),
    "weight": ("fprop", "dgrad"),
    "gradient": ("dgrad", "wgrad"),
}
RESULTS = {"fprop": "output", "dgrad": "dgrad"}  # a weight gradient is summed as it is made


class Pattern(NamedTuple):
    written: str
    expression: str

    def matches(self, name: str) -> bool:
        return re.search(self.expression, name, re.IGNORECASE) is not None


class Layers(NamedTuple):
    """Those whose names match a pattern of every condition. `where` is the setting's place."""

    where: str
    conditions: tuple[tuple[Pattern, ...], ...] = ()

    def include(self, name: str) -> bool:
        return all(any(one.matches(name) for one in patterns) for patterns in self.conditions)

    def check(self, names: Collection[str]) -> None:
        if not names:
            raise ValueError(f"{self.where}: the model has none of te-backend's linear layers")
        known = {*names, *(part for name in names for part in name.split("."))}
        for pattern in (one for patterns in self.conditions for one in patterns):
            if not any(map(pattern.matches, names)):
                [nearest] = difflib.get_close_matches(pattern.written, known, n=1, cutoff=0)
                raise ValueError(
                    f"{self.where}: no layer matches {pattern.written!r}; "
                    f"did you mean {nearest!r}? Names are like {next(iter(names))!r}"
                )
        if not any(map(self.include, names)):
            raise ValueError(f"{self.where}: no layer meets all of these conditions at once")


class Steps(NamedTuple):
    """Multiples of `every` within any of the inclusive ranges. The first step is number 1, and
    this rule calls it `first`."""

    every: int = 1
    ranges: tuple[tuple[int, int | None], ...] = ((0, None),)
    first: int = 1

    def include(self, step: int) -> bool:
        step += self.first - 1
        return step % self.every == 0 and any(
            start <= step and (end is None or step <= end) for start, end in self.ranges
        )

    def include_any(self) -> bool:
        runs = ((max(start, self.first), end) for start, end in self.ranges)
        return any(end is None or start + -start % self.every <= end for start, end in runs)


class Watch(NamedTuple):
    layers: Layers
    tensors: tuple[str, ...]
    steps: Steps
    statistics: tuple[Statistic, ...] = ()
    dumps: bool = False


class Intervention(NamedTuple):
    """`treatment` is a recipe's name, "off", or the FP8 format to fake."""

    layers: Layers
    treatment: str
    targets: tuple[tuple[str, str], ...]  # pairs of a GEMM and one of its tensors
