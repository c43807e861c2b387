"""Takes tokens to their experts and back, in place of TE's permutation and router kernels."""

from types import SimpleNamespace
from typing import Any

from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.moe_utils import get_capacity
from torch import Tensor

from megatron_plugin.modules.base import is_unmodified
from megatron_plugin.modules.experts import GroupedExperts
from te_backend.layers.moe.grouped_functions import permute_tokens, row_weights, unpermute_rows
from te_backend.ops.groups import Groups
from te_backend.ops.moe.token_permutation import TokenPermutation


class LocalDispatcher(token_dispatcher.MoETokenDispatcher):
    """For a rank that holds all experts whole. It reads nothing back, so a graph can hold it: the
    buffer has a row for every choice, and those of dropped tokens stay spare."""

    def __init__(self, stock: Any) -> None:
        groups = SimpleNamespace(ep=stock.ep_group, expt_tp=stock.tp_group, tp_ep=stock.tp_ep_group)
        super().__init__(stock.config, groups)
        self.shared_experts = stock.shared_experts

    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        self.hidden_shape, self.routing_map = tokens.shape, routing_map
        if (shared := self.shared_experts) is not None:  # all of this is on their own stream
            shared.pre_forward_comm(tokens)
            shared.linear_fc1_forward_and_act()
            shared.linear_fc2_forward()
            shared.post_forward_comm()
        return tokens.reshape(-1, tokens.shape[-1]), probs

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, probs

    def compute(self, experts: Any, tokens: Tensor, probs: Tensor) -> Tensor:
        config, (_, count) = self.config, self.routing_map.shape
        rows = len(tokens) * config.moe_router_topk
        if config.moe_pad_expert_input_to_capacity:  # generation turns this on as it runs
            rows = count * get_capacity(rows, count, config.moe_expert_capacity_factor)
        routing = TokenPermutation.of_choices(self.routing_map, rows)
        counts, weights = routing.counts, row_weights(probs, routing)
        if (
            config.moe_permute_fusion
            and is_unmodified(experts, GroupedExperts)
            and experts.can_fuse()
            and not experts.weighs_input
        ):
            return experts.fused(tokens, Groups(counts, rows, tokens), weights.float(), routing)
        output, _ = experts(permute_tokens(tokens, routing), counts, weights)
        return unpermute_rows(output, routing)

    def token_combine(self, output: Tensor) -> Tensor:
        return output

    def combine_postprocess(self, output: Tensor) -> Tensor:
        output = output.view(self.hidden_shape)
        return output if self.shared_experts is None else output + self.shared_experts.get_output()


def choose_dispatcher(layer: Any) -> None:
    config, stock = layer.config, layer.token_dispatcher
    if (
        isinstance(layer.experts, GroupedExperts)
        and config.moe_token_dispatcher_type in ("alltoall", "allgather")
        and stock.ep_size == stock.tp_size == 1
        and not config.moe_pad_expert_input_to_capacity
    ):
        layer.token_dispatcher = LocalDispatcher(stock)


def permute(
    tokens: Tensor, routing_map: Tensor, probs: Tensor | None, rows: Any
) -> tuple[Tensor, Tensor | None, TokenPermutation, None, None]:
    routing = TokenPermutation.of_choices(routing_map, int(rows))
    weights = None if probs is None else row_weights(probs, routing)
    return permute_tokens(tokens, routing), weights, routing, None, None


def unpermute(rows: Tensor, routing: TokenPermutation, probs: Tensor | None) -> Tensor:
    weights = None if probs is None else row_weights(probs, routing).float()
    return unpermute_rows(rows, routing, weights)


def sort_chunks(
    rows: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    routing = TokenPermutation.of_chunks(sizes.to(rows.device), order.to(rows.device), len(rows))
    weights = None if probs is None else row_weights(probs[:, None], routing)
    return permute_tokens(rows, routing), weights
