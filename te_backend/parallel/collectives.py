"""The collectives of tensor and sequence parallelism, on [tokens, features] matrices."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor


class Pending(NamedTuple):
    """A result that may still be on its way."""

    tensor: Tensor
    work: dist.Work | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


def group_size(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def gather_rows(shard: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = shard.new_empty(shard.shape[0] * group.size(), *shard.shape[1:])
    dist.all_gather_into_tensor(whole, shard, group)
    return whole


def sum_partial(partial: Tensor, group: dist.ProcessGroup, scatter: bool) -> Pending:
    """Starts to add up every rank's matrix. With `scatter`, each rank gets its own rows."""
    if not scatter:
        return Pending(partial, dist.all_reduce(partial, group=group, async_op=True))
    shard = partial.new_empty(partial.shape[0] // group.size(), partial.shape[1])
    return Pending(shard, dist.reduce_scatter_tensor(shard, partial, group=group, async_op=True))
