"""The short path through Megatron's `alltoall` dispatcher, for routing that drops no token.

The host must wait for the counts in every layer, so it cannot run ahead, and each of its steps may
leave the GPU idle. Megatron sums the counts in five ways on the device, and copies four tensors
back on another stream. Here one table is copied, and the host sums it.

The collectives are Megatron's, with the same contents and in the same order. So a rank that takes
this path can work beside one that does not.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from megatron_plugin.modules import moe_dispatcher
from megatron_plugin.modules.fusion import StockFunctions
from te_backend.layers.moe.permutation import permute_tokens, row_weights, unpermute_rows
from te_backend.ops.moe.token_permutation import TokenPermutation

_CALLED = StockFunctions(
    token_dispatcher, ("permute", "unpermute", "all_to_all", "gather_from_sequence_parallel_region")
)
# Under any of these, the dispatcher counts or sums in another way. Not all releases have all.
_OTHER_WAYS = (
    "batch_invariant_mode",
    "moe_ep_invariant_combine",
    "moe_router_padding_for_quantization",
)


def can_stand_in(layer: MoELayer) -> bool:
    config = layer.config
    return (
        moe_dispatcher.can_fold_second_permutation(layer)
        and config.moe_expert_capacity_factor is None
        and config.cuda_graph_impl == "none"
        and not any(map(vars(config).get, _OTHER_WAYS))
        and _CALLED.are_in_place()
    )


def compute(
    layer: MoELayer, x: Tensor, probs: Tensor, routing_map: Tensor, addends: Sequence[Tensor]
) -> Tensor:
    """The routed experts' output. Any `addends` are added in turn, and give it their shape."""
    dispatcher = cast(token_dispatcher.MoEAlltoAllTokenDispatcher, layer.token_dispatcher)
    group, ranks = dispatcher.ep_group, dispatcher.ep_size
    rank = dispatcher.local_expert_indices[0] // dispatcher.num_local_experts
    tokens = x.view(-1, x.shape[-1])
    by_rank = TokenPermutation.of_choices(routing_map, len(tokens) * layer.config.moe_router_topk)
    counts = token_dispatcher.gather_from_sequence_parallel_region(
        by_rank.counts, group=dispatcher.tp_ep_group
    ).view(ranks, ranks, -1)  # [sender, receiver, the receiver's expert]
    wait_for_counts = _start_reading(counts)

    # The GPU permutes while the host waits, and then while it launches the exchange.
    weights, rows = row_weights(probs, by_rank), permute_tokens(tokens, by_rank)
    chunk_sizes = counts[:, rank].ravel()
    on_host = wait_for_counts().numpy()
    sent, received = on_host[rank].sum(1).tolist(), on_host[:, rank].sum(1).tolist()
    rows = token_dispatcher.all_to_all(group, rows, received, sent)
    weights = token_dispatcher.all_to_all(group, weights, received, sent)

    per_expert = torch.from_numpy(on_host[:, rank].sum(0))
    if len(rows):
        rows = moe_dispatcher.compute_on_arrivals(layer, rows, weights, chunk_sizes, per_expert)
    else:
        rows, _ = cast(TEGroupedMLP, layer.experts)(rows, per_expert, weights)
    rows = token_dispatcher.all_to_all(group, rows, sent, received)
    return unpermute_rows(rows, by_rank, addends=addends)


def _start_reading(values: Tensor) -> Callable[[], Tensor]:
    """The returned function waits for the copy to the host, but for nothing launched after it."""
    if not values.is_cuda:
        return lambda: values
    copy, arrived = values.to("cpu", non_blocking=True), torch.Event(values.device)
    arrived.record()

    def wait() -> Tensor:
        arrived.synchronize()
        return copy

    return wait
