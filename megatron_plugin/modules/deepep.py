"""The experts behind Megatron's flex dispatcher, where DeepEP has brought their tokens.

DeepEP gives each token once, with its choices among this rank's experts, and -1 for its other
choices. It counts the rows of each expert on the host. HybridEP gives rows that are already sorted
by expert, and so needs nothing from this module.
"""

from typing import cast

import torch
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules import experts as grouped_experts
from megatron_plugin.modules.fusion import is_patched, is_stock
from megatron_plugin.modules.moe_dispatcher import block_can_read_arrivals
from megatron_plugin.runtime import compat
from te_backend.layers.moe.permutation import row_weights
from te_backend.ops.groups import Groups
from te_backend.ops.moe.token_permutation import TokenPermutation

_MANAGERS = [
    manager
    for name in ("_DeepepManager", "_DeepepV2Manager")
    if (manager := compat.find(f"core.transformer.moe.token_dispatcher:{name}"))
]


def multihot(indices: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """[tokens, top k] choices and weights, as a [tokens, experts] routing map and weights."""
    columns = indices.long() % (experts + 1)  # A spare last column takes those that are -1.
    shape = len(indices), experts + 1
    chosen = columns.new_zeros(shape, dtype=torch.bool).scatter_(1, columns, value=True)
    weights = probs.new_zeros(shape).scatter(1, columns, probs)
    return chosen[:, :experts].contiguous(), weights[:, :experts].contiguous()


def can_fold_permutation(layer: MoELayer) -> bool:
    dispatcher = layer.token_dispatcher
    return (
        type(dispatcher) is token_dispatcher.MoEFlexTokenDispatcher
        and type(dispatcher._comm_manager) in _MANAGERS
        and not ("DeepEP dispatcher" in EDITED or is_patched(dispatcher._comm_manager))
        and is_stock(token_dispatcher, "permute")
        and is_stock(token_dispatcher, "unpermute")
        and block_can_read_arrivals(layer)
    )


def compute(layer: MoELayer, tokens: Tensor) -> Tensor:
    """For each token that has arrived, the weighted sum over its experts on this rank."""
    dispatcher = cast(token_dispatcher.MoEFlexTokenDispatcher, layer.token_dispatcher)
    manager = cast("token_dispatcher._DeepepManager", dispatcher._comm_manager)
    chosen, probs = multihot(
        manager.dispatched_indices, manager.dispatched_probs, manager.num_local_experts
    )
    counts = manager.tokens_per_expert
    if layer.config.moe_router_padding_for_quantization:
        chosen, counts = manager._pad_routing_map(chosen, counts)
    rows = int(counts.sum())
    by_expert = TokenPermutation.of_choices(chosen, rows)
    groups, weights = Groups(counts, rows, tokens), row_weights(probs, by_expert)
    experts = cast(TEGroupedMLP, layer.experts)
    return grouped_experts.fused(experts, tokens, groups, weights, by_expert)
