"""Runs the probes step by step, and joins their totals over all ranks.

Every rank has a row of totals for every observed tensor of the whole model. So one sum and one
maximum serve every kind of parallelism, whichever layers a rank holds or skips.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from te_backend.debug.dumps import Dumps
from te_backend.debug.interventions import InterventionCall, InterventionGroupedCall
from te_backend.debug.names import CAST_TENSORS, Blocks, Statistic, View
from te_backend.debug.observed_call import ObservedCall, ObservedGroupedCall
from te_backend.debug.probe import Probe, RequestedStats, rank_and_count
from te_backend.debug.rules import READERS, Watch
from te_backend.debug.treatments import Treatments
from te_backend.layers.moe.grouped_call import GroupedCall
from te_backend.ops.accumulate_stats import StatField, empty_totals
from te_backend.ops.extension import is_capturing

FORWARD, BACKWARD = ("weight", "activation", "output"), ("gradient", "dgrad", "wgrad")

Slot = tuple[str, str, View | Blocks]  # a layer, a tensor, and how it is looked at
Values = dict[str, dict[str, dict[str, float]]]  # by layer, tensor and statistic


class NonFinite(NamedTuple):
    order: int  # within the step
    layer: str
    tensor: str
    microbatch: int
    rank: int


def connect(probe: Probe) -> None:
    """Gives the layer the kind of call that it now needs. An unobserved one has its own again."""
    core = probe.core
    grouped = core.call_kind is GroupedCall
    if probe.has_interventions:
        core.make_call = partial(InterventionGroupedCall if grouped else InterventionCall, probe)
    elif probe.requested:
        core.make_call = partial(ObservedGroupedCall if grouped else ObservedCall, probe)
    else:
        core.make_call = core.call_kind


class StatsCollector:
    """`layers` are those of all ranks, in the order in which they run."""

    def __init__(
        self,
        probes: Sequence[Probe],
        layers: Mapping[str, Treatments],
        rules: Sequence[Watch],
        dumps: Dumps,
        device: torch.device,
    ) -> None:
        self._probes, self._layers, self._dumps = probes, layers, dumps
        self._asked = {rule: list(self._slots_of(rule)) for rule in rules}
        slots = dict.fromkeys(slot for asked in self._asked.values() for slot, _ in asked)
        self._rows = {slot: row for row, slot in enumerate(slots)}
        self._empty = empty_totals(len(slots), device)
        self._totals = self._empty.clone()
        self._views = self._totals.unbind()
        self._active: list[Watch] = []

    @property
    def is_watching(self) -> bool:
        return bool(self._active)

    def begin_step(self, step: int) -> None:
        self._active = [rule for rule in self._asked if rule.steps.include(step)]
        if not self._active:
            return
        if is_capturing(self._totals.device):
            raise RuntimeError("a CUDA graph cannot hold a step that has statistics or dumps")
        self._totals.copy_(self._empty)
        self._dumps.begin_step(step)
        requested: dict[str, dict[str, RequestedStats]] = defaultdict(
            lambda: defaultdict(RequestedStats)
        )
        for rule in self._active:
            for slot, statistic in self._asked[rule]:
                layer, tensor, view = slot
                what = requested[layer][tensor]
                what.totals[view] = self._views[self._rows[slot]]
                if statistic and statistic.is_quantized and isinstance(view, View):
                    what.compared.add(view)
                if rule.dumps:
                    what.dump = partial(self._dumps.write, f"{layer}.{tensor}")
        for probe in self._probes:
            probe.begin_step(requested[probe.name])
            connect(probe)

    def stop(self) -> None:
        self._active = []
        for probe in self._probes:
            probe.begin_step({})
            connect(probe)

    def reduce(self) -> None:
        """A collective of all ranks."""
        if rank_and_count()[1] > 1:
            parts = self._totals.tensor_split([StatField.MAX], dim=1)
            for part, way in zip(parts, (dist.ReduceOp.SUM, dist.ReduceOp.MAX), strict=True):
                dist.all_reduce(joined := part.contiguous(), way)
                part.copy_(joined)

    def values(self) -> Values:
        """This waits for the device."""
        totals = self._totals.tolist()
        found: Values = {layer: {} for layer in self._layers}
        for slot, statistic in (pair for rule in self._active for pair in self._asked[rule]):
            if statistic and (value := statistic.value(totals[self._rows[slot]])) is not None:
                found[slot[0]].setdefault(slot[1], {})[statistic.label(slot[1])] = value
        return {layer: tensors for layer, tensors in found.items() if tensors}

    def first_non_finite(self) -> NonFinite | None:
        """Of this rank, or after `reduce` of all. This waits for the device."""
        moments = self._totals[:, StatField.FIRST_NON_FINITE].tolist()
        if max(moments, default=-torch.inf) == -torch.inf:
            return None
        sequence = [(layer, tensor) for layer in self._layers for tensor in FORWARD]
        sequence += [(layer, tensor) for layer in reversed([*self._layers]) for tensor in BACKWARD]
        places, found = {pair: place for place, pair in enumerate(sequence)}, []
        for (layer, tensor, _), moment in zip(self._rows, moments, strict=True):
            if moment > -torch.inf:
                microbatch, rank = divmod(int(-moment), rank_and_count()[1])
                order = microbatch * len(places) + places[layer, tensor]
                found.append(NonFinite(order, layer, tensor, microbatch, rank))
        return min(found)

    def _slots_of(self, rule: Watch) -> Iterator[tuple[Slot, Statistic | None]]:
        for layer in filter(rule.layers.include, self._layers):
            for tensor in rule.tensors:
                yield (layer, tensor, View()), None  # finds non-finite values, whatever is asked
                for statistic in rule.statistics:
                    if (view := self._view_of(statistic, layer, tensor)) is not None:
                        yield (layer, tensor, view), statistic

    def _view_of(self, statistic: Statistic, layer: str, tensor: str) -> View | Blocks | None:
        view = statistic.view
        if isinstance(view, Blocks) or not statistic.is_quantized:
            return view
        if tensor not in CAST_TENSORS:
            return None
        if view.recipe == self._layers[layer][READERS[tensor][view.columnwise], tensor]:
            return view._replace(recipe="")
        return None if view.recipe == "delayed" else view  # only a history could tell
