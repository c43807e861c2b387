"""torch.distributed's collectives on [tokens, features] matrices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.distributed_c10d import _coalescing_manager

from te_backend.ops import batch_invariance


class Pending(NamedTuple):
    """A result that may still be on its way."""

    tensor: Tensor
    finish: Callable[[], object] | None = None

    def wait(self) -> Tensor:
        if self.finish is not None:
            self.finish()
        return self.tensor


def group_size(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def includes(outer: dist.ProcessGroup | None, inner: dist.ProcessGroup) -> bool:
    ranks = dist.get_process_group_ranks
    return outer is not None and set(ranks(outer)) >= set(ranks(inner))


def gather_rows(shard: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = shard.new_empty(shard.shape[0] * group.size(), *shard.shape[1:])
    dist.all_gather_into_tensor(whole, shard, group)
    return whole


def gather_together(
    wholes: Sequence[Tensor], shards: Sequence[Tensor], group: dist.ProcessGroup
) -> Callable[[], object]:
    """Starts several all-gathers as one collective, and returns the wait for it. On one hardware
    queue, a second collective would hold up the GEMM that is to hide the first."""
    pairs = list(zip(wholes, shards, strict=True))
    # At that level of debugging, torch wraps each group in one that cannot coalesce.
    if len(pairs) == 1 or dist.get_debug_level() == dist.DebugLevel.DETAIL:
        started = [dist.all_gather_into_tensor(*pair, group, async_op=True) for pair in pairs]
        return lambda: [one.wait() for one in started]
    with _coalescing_manager(group, async_ops=True) as together:
        for whole, shard in pairs:
            dist.all_gather_into_tensor(whole, shard, group)
    return together.wait


def sum_partial(partial: Tensor, group: dist.ProcessGroup, scatter: bool) -> Pending:
    """Starts to add up every rank's matrix. With `scatter`, each rank gets its own rows."""
    if batch_invariance.enabled and group.size() > 2:
        return Pending(_sum_in_rank_order(partial, group, scatter))
    if not scatter:
        return Pending(partial, dist.all_reduce(partial, group=group, async_op=True).wait)
    shard = partial.new_empty(partial.shape[0] // group.size(), partial.shape[1])
    return Pending(
        shard, dist.reduce_scatter_tensor(shard, partial, group=group, async_op=True).wait
    )


def _sum_in_rank_order(partial: Tensor, group: dist.ProcessGroup, scatter: bool) -> Tensor:
    """In FP32. NCCL's order depends on where a row lies in the message."""
    rows, ranks = len(partial), group.size()
    sent = F.pad(partial, (0, 0, 0, -rows % ranks)) if rows % ranks else partial
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    first, *others = received.tensor_split(ranks)
    total = first.float()
    for part in others:
        total += part
    shard = total.to(partial.dtype)
    return shard if scatter else gather_rows(shard, group)[:rows]


def largest_amax(amax: Tensor, group: dist.ProcessGroup) -> Pending:
    """Starts to raise `amax`, in place, to its maximum over the group."""
    # As integers, magnitudes keep their order and NaN wins on every backend.
    bits = amax.abs_().view(torch.int32)
    return Pending(amax, dist.all_reduce(bits, dist.ReduceOp.MAX, group, async_op=True).wait)
