"""Makes a job of one process the first rank of an expert-parallel group.

Each peer is taken to route its tokens as this rank does, with the experts' numbers rotated: what
it sends here is what this rank sends there. An all-to-all is then a local copy, and the rank gets
as many rows as it has routed. Only the group is replaced, so Megatron's dispatcher is untouched.
"""

import functools
import inspect

import torch.distributed as dist
from torch import Tensor


class Done(dist.Work):
    """The copy is on the caller's own stream."""

    def wait(self, *_: object) -> bool:
        return True


class MirroredGroup(dist.ProcessGroup):
    """It has the two collectives that Megatron's all-to-all dispatcher calls."""

    def __init__(self, ranks: int) -> None:
        super().__init__(0, ranks)

    def _allgather_base(self, gathered: Tensor, counts: Tensor, *_: object) -> Done:
        """Every rank's tokens for each expert: windows on this rank's counts, said twice over."""
        experts = len(counts)
        windows = counts.repeat(2).unfold(0, experts, experts // self.size())
        gathered.view(self.size(), experts).copy_(windows[: self.size()])
        return Done()

    def alltoall_base(self, received: Tensor, sent: Tensor, *_: object) -> Done:
        received.copy_(sent)
        return Done()

    # Newer releases of torch call them by these names.
    all_gather_single, all_to_all_single = _allgather_base, alltoall_base


def mirror_expert_ranks() -> None:
    """From now on Megatron starts as one rank, and its expert-parallel peers are mirrors."""
    from megatron.core import parallel_state
    from megatron.training import training

    initialize = parallel_state.initialize_model_parallel

    @functools.wraps(initialize)
    def initialize_alone(*args: object, **kwargs: object) -> object:
        call = inspect.signature(initialize).bind(*args, **kwargs)
        group = MirroredGroup(call.arguments.pop("expert_model_parallel_size"))
        groups = initialize(*call.args, **call.kwargs)
        groups.ep = parallel_state._EXPERT_MODEL_PARALLEL_GROUP = group
        groups.tp_ep = parallel_state._EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP = group
        return groups

    parallel_state.initialize_model_parallel = initialize_alone
    # This estimate for the log divides by the experts' replicas, of which it would count none.
    training.report_theoretical_memory = lambda *_, **__: None
