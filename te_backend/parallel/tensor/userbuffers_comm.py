"""The route through userbuffers, and its fall back to the plain one."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.ops.extension import is_capturing, kernels, why_no_extension, why_reference
from te_backend.ops.gemm import BoundGemm, Matrix, row_count
from te_backend.ops.operand import Request
from te_backend.parallel.collectives import Pending
from te_backend.parallel.tensor.bootstrap import bootstrap_for, missing_ranks
from te_backend.parallel.tensor.comm import PendingInput, TensorParallelComm, TensorParallelComms
from te_backend.parallel.tensor.overlap import Gather, product_and_sum
from te_backend.parallel.tensor.schedule import Schedule, Schedules
from te_backend.parallel.tensor.userbuffers import Userbuffers, unavailable


class UserbuffersKey(NamedTuple):
    """What an exchange is made from. Layers with equal links share one, and so its buffers."""

    group: dist.ProcessGroup
    bootstrap_backend: str = "nccl"
    timeout_seconds: float = 600


# These last as long as the process: only all ranks together could free them.
_exchanges: dict[tuple[UserbuffersKey, torch.device], Userbuffers | str] = {}
_reported: set[tuple[UserbuffersKey, str]] = set()


def exchange_for(link: UserbuffersKey, device: torch.device) -> Userbuffers:
    """The first call is a collective. It raises `unavailable()` on all ranks or on none."""
    if (link, device) not in _exchanges:
        if is_capturing(device):
            raise unavailable()("buffers cannot be registered while a CUDA graph is being captured")
        _exchanges[link, device] = _connect(link, device)
    found = _exchanges[link, device]
    if isinstance(found, str):
        raise unavailable()(found)
    return found


def _connect(link: UserbuffersKey, device: torch.device) -> Userbuffers | str:
    if missing := missing_ranks(link.group, link.timeout_seconds):
        raise (RuntimeError if why_no_extension() else kernels().userbuffers.PeerError)(
            f"rank {missing[0]} has exited or stalled, and rank {dist.get_rank()} has waited "
            f"{link.timeout_seconds:.0f} s for it to join their first exchange"
        )
    bootstrap = bootstrap_for(link.group, link.bootstrap_backend)
    obstacle = why_reference(device.index) if device.type == "cuda" else why_no_extension()
    obstacles = bootstrap.all_gather(obstacle)
    try:
        return next(filter(None, obstacles), None) or Userbuffers(
            bootstrap, device, link.timeout_seconds
        )
    except unavailable() as error:
        return str(error)


class UserbuffersComm(TensorParallelComm):
    def __init__(self, link: UserbuffersKey, schedule: Schedule) -> None:
        super().__init__(link.group, sequence_parallel=True)
        self._link, self.schedule = link, schedule

    def sum(self, a: Matrix, product: BoundGemm) -> Pending:
        try:
            if row_count(a):
                exchange = exchange_for(self._link, product.device)
                return product_and_sum(exchange, self.schedule, a, product)
        except unavailable() as error:
            self._report(error)
        return super().sum(a, product)

    def _gather(self, shard: Tensor, request: Request) -> PendingInput:
        try:
            if len(shard):
                return Gather(exchange_for(self._link, shard.device), self.schedule, shard, request)
        except unavailable() as error:
            self._report(error)
        return super()._gather(shard, request)

    def _report(self, error: Exception) -> None:
        """Groups may fare differently, so each one's first rank speaks, once."""
        if self.group.rank() == 0 and (self._link, str(error)) not in _reported:
            _reported.add((self._link, str(error)))
            ranks, backend = dist.get_process_group_ranks(self.group), dist.get_backend(self.group)
            print(
                f"te-backend: overlap fell back to {backend} on ranks {ranks}, because {error}",
                flush=True,
            )


def fallbacks(link: UserbuffersKey) -> list[str]:
    """Why routes over this link have fallen back, as far as the group's first rank has said."""
    return sorted(reason for used, reason in _reported if used == link)


def userbuffers_comms(link: UserbuffersKey, schedules: Schedules) -> TensorParallelComms:
    plain = TensorParallelComm(link.group, sequence_parallel=True)
    return TensorParallelComms(
        *(UserbuffersComm(link, each) if each else plain for each in schedules)
    )
