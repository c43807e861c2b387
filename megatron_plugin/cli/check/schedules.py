"""Each schedule against plain collectives, through the layers that use it."""

import copy
import time
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_plugin.cli.check.kernels import RECIPES
from megatron_plugin.cli.check.outcome import Outcome, within
from te_backend import ColumnParallelLinear, Linear, RowParallelLinear, begin_step
from te_backend.parallel.tensor.schedule import Schedule, Schedules
from te_backend.parallel.tensor.userbuffers import unavailable
from te_backend.parallel.tensor.userbuffers_comm import (
    UserbuffersKey,
    fallbacks,
    userbuffers_comms,
    userbuffers_for,
)

RING, PAIRS, PIPELINE = Schedule(aggregate=False), Schedule(aggregate=True), Schedule("pipeline")
BULK = Schedule("bulk")
# The sites at which a column layer, and then a row layer, can use each schedule.
CASES = {
    "ring gather": (Schedules(RING), Schedules(backward_gather=RING)),
    "ring gather aggregated": (Schedules(PAIRS), Schedules(backward_gather=PAIRS)),
    "bulk gather": (Schedules(backward_gather=BULK), None),
    "ring sum": (Schedules(backward_sum=RING), Schedules(RING)),
    "ring sum aggregated": (Schedules(backward_sum=PAIRS), Schedules(PAIRS)),
    "pipelined sum": (Schedules(backward_sum=PIPELINE), Schedules(PIPELINE)),
    "bulk sum": (Schedules(backward_sum=BULK), None),
}
# NCCL rounds to BF16 at every hop, and a GEMM in pieces may sum in another order. A row that did
# not arrive is off by about 1.
BOUND = 2e-2
DELAY = 0.005  # seconds by which one rank is late, so that a wait that does not hold would show
LEAST_FEATURES = 256  # or the pipeline would have a single split


def check_transport(link: UserbuffersKey, device: torch.device) -> Outcome:
    try:
        userbuffers_for(link, device)
    except unavailable() as error:
        backend = dist.get_backend(link.group)
        return Outcome("fallback", f"{backend}, because {error}", {"transport": str(backend)})
    transport = "peer-mapped GPU memory" if device.type == "cuda" else "shared host memory"
    return Outcome("passed", transport, {"transport": transport})


def unless_fallen_back(outcome: Outcome, link: UserbuffersKey) -> Outcome:
    """What ran on plain collectives says nothing of overlap. A group's first rank knows."""
    reasons = fallbacks(link)
    shared = [reasons[0] if reasons else None]
    dist.broadcast_object_list(shared, group=link.group, group_src=0)
    if shared[0] is None or outcome.status == "failed":
        return outcome
    return Outcome("fallback", f"ran on {dist.get_backend(link.group)}, because {shared[0]}")


def check_schedule(
    name: str,
    recipe: str,
    link: UserbuffersKey,
    device: torch.device,
    tokens: int,
    hidden_size: int,
) -> Outcome:
    # All data are new, so that what an earlier exchange left in a buffer cannot pass.
    torch.manual_seed(zlib.crc32(f"{name} {recipe} {dist.get_rank()}".encode()))
    group = link.group
    errors: list[float] = []
    features = -(-max(hidden_size, LEAST_FEATURES) // group.size()) * group.size()

    def build(kind: Callable[..., Linear]) -> Linear:
        return kind(
            features,
            features,
            bias=False,
            group=group,
            sequence_parallel=True,
            recipe=RECIPES[recipe],
            amax_group=group,
            device=device,
            dtype=torch.bfloat16,
        )

    for kind, schedules in zip((ColumnParallelLinear, RowParallelLinear), CASES[name], strict=True):
        if schedules is None:
            continue
        plain, overlapped = build(kind), build(kind)
        overlapped.weight = copy.deepcopy(plain.weight)
        overlapped.core.comms = userbuffers_comms(link, schedules)
        core, weight = plain.core, plain.weight
        # Delayed scaling has a history from the second step. The third is of an odd length.
        for late, count in enumerate((tokens, tokens, tokens - group.size() or tokens)):
            x = weight.new_empty(count // core.gathered_shards, weight.shape[1]).normal_()
            grad = weight.new_empty(count // core.scattered_shards, weight.shape[0]).normal_()
            delay = DELAY if group.rank() == late % group.size() else 0
            errors += map(_worst_row, _step(overlapped, x, grad, delay), _step(plain, x, grad, 0))
    return unless_fallen_back(within(errors, BOUND), link)


def _step(layer: Linear, x: Tensor, grad: Tensor, delay: float) -> tuple[Tensor, ...]:
    begin_step(layer)
    time.sleep(delay)
    output = layer(x := x.detach().requires_grad_())
    time.sleep(delay)
    return output.detach(), *torch.autograd.grad(output, [x, layer.weight], grad)


def _worst_row(found: Tensor, wanted: Tensor) -> float:
    """In the whole matrix's norm, one wrong row among thousands would pass for rounding."""
    typical = wanted.float().norm() / len(wanted) ** 0.5
    return ((found.float() - wanted).norm(dim=1).max() / typical).item()
