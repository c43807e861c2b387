"""Times each site of a layer with and without overlap, and keeps the faster."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.fp8.delayed import update_histories
from te_backend.layers.core import LinearCall, LinearCore
from te_backend.layers.dense.linear import Linear
from te_backend.ops.cast import cast
from te_backend.ops.gemm import BoundGemm, Matrix, row_count
from te_backend.ops.operand import Request
from te_backend.parallel.collectives import Pending
from te_backend.parallel.tensor.comm import PendingInput, TensorParallelComm, TensorParallelComms
from te_backend.parallel.tensor.schedule import Schedules
from te_backend.parallel.tensor.timing import slowest_seconds
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersKey, userbuffers_comms


class Timing(NamedTuple):
    """Seconds for the whole pass, forward or backward, that has the site."""

    plain: float
    overlapped: float


def time_sites(
    layer: Linear, key: UserbuffersKey, schedules: Schedules, tokens: int
) -> dict[str, Timing]:
    """A collective. It runs a stand-in for `layer`, and touches neither its state nor any RNG."""
    weight, group = layer.weight.detach(), key.group
    core = LinearCore(layer.core.recipe, weight.device, amax_group=group)
    core.distribute(layer._split, group, sequence_parallel=True)
    generator = torch.Generator(weight.device).manual_seed(0)
    x, grad = (
        weight.new_empty(tokens // shards, features).normal_(generator=generator)
        for shards, features in zip(
            (core.gathered_shards, core.scattered_shards), weight.shape[::-1], strict=True
        )
    )

    def begin_step() -> LinearCall:
        core.begin_step(snapshot=None, microbatches=sys.maxsize)  # No timed pass is a step's last.
        update_histories(core.histories, asynchronous=False)
        with torch.enable_grad():
            return LinearCall(core, weight, None, training=True, learns=True)

    def forward() -> None:
        call.forward(cast(x, call.input_request()))

    def backward() -> None:
        call.backward(cast(grad, call.grad_request()), cast(x, call.rebuild_request()))

    for _ in range(2):  # delayed scaling has a history in the second step
        call = begin_step()
        forward()
        backward()
    plain, timings = core.comms, {}
    for site, comm in userbuffers_comms(key, schedules)._asdict().items():
        if getattr(schedules, site):
            seconds = []
            for core.comms in (plain, plain._replace(**{site: comm})):
                seconds.append(
                    slowest_seconds(
                        forward if site == "forward" else backward, group, weight.device
                    )
                )
            timings[site] = Timing(*seconds)
    return timings


class AutotuningComm(TensorParallelComm):
    """Stands in for a layer's `comms.forward` until the first tokens come, then sets all three."""

    _timings: dict[object, dict[str, Timing]] = {}  # noqa: RUF012  (layers of one kind share them)

    def __init__(
        self,
        layer: Linear,
        key: UserbuffersKey,
        schedules: Schedules,
        report: Callable[[dict[str, Timing]], None],
    ) -> None:
        super().__init__(key.group, sequence_parallel=True)
        self._layer, self._key, self._schedules, self._report = layer, key, schedules, report

    def all_gather(self, shard: Tensor, request: Request) -> PendingInput:
        return self._decide(len(shard) * self.group.size()).all_gather(shard, request)

    def matmul_reduce(self, a: Matrix, product: BoundGemm) -> Pending:
        return self._decide(row_count(a)).matmul_reduce(a, product)

    def _decide(self, tokens: int) -> TensorParallelComm:
        layer, weight, schedules = self._layer, self._layer.weight, self._schedules
        kind = (self._key, schedules, layer._split, layer.core.recipe, weight.shape, weight.dtype)
        if kind not in self._timings:
            self._timings[kind] = time_sites(layer, self._key, schedules, tokens)
            self._report(self._timings[kind])
        slower = [site for site, t in self._timings[kind].items() if t.overlapped > t.plain]
        comms: TensorParallelComms = userbuffers_comms(
            self._key, schedules._replace(**dict.fromkeys(slower))
        )
        layer.core.comms = comms
        return comms.forward
