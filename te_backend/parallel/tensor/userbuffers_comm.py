"""Tensor-parallel communication through userbuffers, and its fallback to plain collectives."""

import logging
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
from te_backend.parallel.tensor.overlap import OverlappedAllGather, gemm_reduce_scatter
from te_backend.parallel.tensor.schedule import Schedule, Schedules
from te_backend.parallel.tensor.userbuffers import Userbuffers, unavailable

logger = logging.getLogger("te_backend")


class UserbuffersKey(NamedTuple):
    """What a group's `Userbuffers` are made from. Layers with equal keys share them."""

    group: dist.ProcessGroup
    bootstrap_backend: str = "nccl"
    timeout_seconds: float = 600


# These last as long as the process: only all ranks together could free them.
_userbuffers: dict[tuple[UserbuffersKey, torch.device], Userbuffers | str] = {}
_reported: set[tuple[UserbuffersKey, str]] = set()


def userbuffers_for(key: UserbuffersKey, device: torch.device) -> Userbuffers:
    """The first call is a collective. It raises `unavailable()` on all ranks or on none."""
    if (key, device) not in _userbuffers:
        if is_capturing(device):
            raise unavailable()("buffers cannot be registered while a CUDA graph is being captured")
        _userbuffers[key, device] = _connect(key, device)
    found = _userbuffers[key, device]
    if isinstance(found, str):
        raise unavailable()(found)
    return found


def _connect(key: UserbuffersKey, device: torch.device) -> Userbuffers | str:
    if missing := missing_ranks(key.group, key.timeout_seconds):
        raise (RuntimeError if why_no_extension() else kernels().userbuffers.PeerError)(
            f"rank {missing[0]} has exited or stalled, and rank {dist.get_rank()} has waited "
            f"{key.timeout_seconds:.0f} s for it to join their first exchange"
        )
    bootstrap = bootstrap_for(key.group, key.bootstrap_backend)
    obstacle = why_reference(device.index) if device.type == "cuda" else why_no_extension()
    obstacles = bootstrap.all_gather(obstacle)
    try:
        return next(filter(None, obstacles), None) or Userbuffers(
            bootstrap, device, key.timeout_seconds
        )
    except unavailable() as error:
        return str(error)


class UserbuffersComm(TensorParallelComm):
    def __init__(self, key: UserbuffersKey, schedule: Schedule) -> None:
        super().__init__(key.group, sequence_parallel=True)
        self._key, self.schedule = key, schedule

    def matmul_reduce(self, a: Matrix, product: BoundGemm) -> Pending:
        try:
            if row_count(a):
                userbuffers = userbuffers_for(self._key, product.device)
                return gemm_reduce_scatter(userbuffers, self.schedule, a, product)
        except unavailable() as error:
            self._report(error)
        return super().matmul_reduce(a, product)

    def _all_gather(self, shard: Tensor, request: Request) -> PendingInput:
        try:
            if len(shard):
                return OverlappedAllGather(
                    userbuffers_for(self._key, shard.device), self.schedule, shard, request
                )
        except unavailable() as error:
            self._report(error)
        return super()._all_gather(shard, request)

    def _report(self, error: Exception) -> None:
        """Groups may fare differently, so each one's first rank speaks, once."""
        if self.group.rank() == 0 and (self._key, str(error)) not in _reported:
            _reported.add((self._key, str(error)))
            ranks, backend = dist.get_process_group_ranks(self.group), dist.get_backend(self.group)
            logger.warning("overlap fell back to %s on ranks %s, because %s", backend, ranks, error)


def fallbacks(key: UserbuffersKey) -> list[str]:
    """Why layers with this key have fallen back, as far as the group's first rank has said."""
    return sorted(reason for used, reason in _reported if used == key)


def userbuffers_comms(key: UserbuffersKey, schedules: Schedules) -> TensorParallelComms:
    plain = TensorParallelComm(key.group, sequence_parallel=True)
    return TensorParallelComms._make(
        UserbuffersComm(key, schedule) if schedule else plain for schedule in schedules
    )
