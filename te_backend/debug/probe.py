"""Measures the tensors of one layer, on this rank."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.debug.block_range import widest_range
from te_backend.debug.names import Blocks, View, both_orientations
from te_backend.debug.rules import Intervention
from te_backend.debug.treatments import scaling_for, treatments_of
from te_backend.layers.core import LinearCore
from te_backend.ops.accumulate_stats import StatField, accumulate_stats
from te_backend.ops.cast import cast
from te_backend.ops.groups import Groups
from te_backend.ops.operand import Operand, Request, Scaling
from te_backend.ops.quantized import Fp8Matrix
from te_backend.parallel.collectives import largest_amax, sum_partial
from te_backend.parallel.tensor.shards import cast_shard

Dump = Callable[[Tensor, Fp8Matrix | None, Groups | None], None]
Scalings = tuple[Scaling | None, Scaling | None]  # of a tensor as it lies, and transposed

NOT_CAST = (None, None)


@dataclasses.dataclass
class RequestedStats:
    """What a step asks of one tensor. `View()` is always among the `totals`."""

    totals: dict[View | Blocks, Tensor] = dataclasses.field(default_factory=dict)
    compared: set[View] = dataclasses.field(default_factory=set)
    dump: Dump | None = None
    has_errors: bool = True  # a weight that is stored in FP8 has no exact values


class ShardingRole(NamedTuple):
    """How a layer's tensors on this rank stand to those on others."""

    copies: Collection[str]  # another rank has the same, and answers for them
    terms: Mapping[str, dist.ProcessGroup]  # of a sum over that group, which comes after the layer


class Probe:
    def __init__(
        self,
        name: str,
        core: LinearCore,
        share: ShardingRole,
        interventions: Iterable[Intervention],
    ) -> None:
        self.name, self.core, self._share = name, core, share
        self.treatments = treatments_of(name, core.recipe, interventions)
        self.has_interventions = self.treatments != treatments_of(name, core.recipe, ())
        self.begin_step({})

    def begin_step(self, requested: dict[str, RequestedStats]) -> None:
        self.requested = {
            tensor: what for tensor, what in requested.items() if tensor not in self._share.copies
        }
        self.passes = [0, 0]  # forward, and backward

    def observe(
        self,
        tensor: str,
        requested: RequestedStats,
        operand: Operand,
        microbatch: int,
        scalings: Scalings = NOT_CAST,
        groups: Groups | None = None,
        sharers: dist.ProcessGroup | None = None,
    ) -> None:
        """`scalings` are what training casts it with. `sharers` hold the rest of its rows."""
        x = operand.values.detach()
        rank, ranks = rank_and_count()
        if group := self._share.terms.get(tensor):
            x = sum_partial(x.clone(), group, scatter=False).wait()
            if group.rank():
                return

        def form(view: View) -> Fp8Matrix | None:
            ready = operand.transposed if view.columnwise else operand.rowwise
            if ready is not None and not view.recipe:
                return ready
            used = scalings[view.columnwise]
            if view.recipe:
                used = scaling_for(view.recipe, tensor, self.core.recipe)
            request = Request.one_layout(used, view.columnwise, groups)
            made = _cast(x, request, sharers) if used else operand
            return made.transposed if view.columnwise else made.rowwise

        for view, totals in requested.totals.items():
            if isinstance(view, View):
                fp8 = form(view) if view in requested.compared else None
                accumulate_stats(x, totals, microbatch * ranks + rank, fp8, view.columnwise, groups)
                if not requested.has_errors:
                    totals[StatField.UNDERFLOWS : StatField.MAX] = torch.nan
            elif x.numel():
                used = x if groups is None else x.where(groups.is_used()[:, None], 0)
                totals[StatField.MAX].clamp_(
                    min=widest_range(used, view, both_orientations(tensor))
                )
        if requested.dump:
            requested.dump(x, form(View()) if groups is None else None, groups)


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _cast(x: Tensor, request: Request, sharers: dist.ProcessGroup | None) -> Operand:
    if sharers is None:
        return cast(x, request)
    return cast_shard(x, request, lambda amax: largest_amax(amax, sharers).wait())
