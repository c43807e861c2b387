"""The short path through Megatron's `alltoall` dispatcher, for routing that drops no token.

Megatron sums the counts in five ways on the device, and copies four tensors back on another
stream. Here one table is copied, and the host sums it.

The collectives are Megatron's, with the same contents and in the same order. So a rank that takes
this path can work beside one that does not.
"""

from collections.abc import Sequence
from typing import cast

from megatron.core.tensor_parallel import mappings
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules import experts, moe_dispatcher
from megatron_plugin.modules.fusion import StockFunctions, is_stock
from te_backend.layers.moe.exchange import TokenExchange
from te_backend.layers.moe.grouped_linear import groups_of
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
        and "all-to-all" not in EDITED
        and _CALLED.are_in_place()
        and is_stock(mappings._AllToAll, "forward")
        and is_stock(mappings._AllToAll, "backward")
    )


def compute(
    layer: MoELayer, x: Tensor, probs: Tensor, routing_map: Tensor, addends: Sequence[Tensor]
) -> Tensor:
    """The routed experts' output. Any `addends` are added in turn, and give it their shape."""
    dispatcher = cast(token_dispatcher.MoEAlltoAllTokenDispatcher, layer.token_dispatcher)
    mlp, tokens = cast(TEGroupedMLP, layer.experts), x.view(-1, x.shape[-1])
    exchange = TokenExchange(
        TokenPermutation.of_choices(routing_map, len(tokens) * layer.config.moe_router_topk),
        group=dispatcher.ep_group,
        counts_group=dispatcher.tp_ep_group,
        chunk_order=dispatcher.sort_input_by_local_experts,
    )
    rows, weights = exchange.dispatch(tokens, probs)
    if len(rows):
        groups = groups_of(rows, exchange.per_expert)
        rows = experts.fused(mlp, rows, groups, weights.float(), exchange.by_expert)
    else:
        rows, _ = mlp(rows, exchange.per_expert, weights)
    return exchange.combine(rows, addends)
