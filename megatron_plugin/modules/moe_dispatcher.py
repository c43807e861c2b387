"""Takes tokens to their experts and back, in place of TE's permutation and router kernels."""

import inspect
from collections.abc import Sequence
from typing import NoReturn, cast

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import get_capacity
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules import experts as grouped_experts
from megatron_plugin.modules.fusion import (
    has_unknown_settings,
    is_patched,
    is_stock,
    is_unmodified,
    is_watched,
)
from te_backend.layers.moe.grouped_linear import groups_of
from te_backend.layers.moe.permutation import permute_tokens, row_weights, unpermute_rows
from te_backend.ops.extension import is_capturing
from te_backend.ops.groups import Groups
from te_backend.ops.moe.token_permutation import TokenPermutation

# Some releases run the overlapped shared experts' FC1 in the step that sorts the rows.
_SORT = inspect.unwrap(token_dispatcher.MoEAlltoAllTokenDispatcher.dispatch_postprocess)
_SORT_RUNS_SHARED_EXPERTS = "shared_experts" in _SORT.__code__.co_names


class LocalDispatcher(token_dispatcher.MoETokenDispatcher):
    """For a rank that holds all experts whole. It reads nothing back, so a graph can hold it: the
    buffer has a row for every choice, and those of dropped tokens stay spare."""

    def __init__(self, stock: token_dispatcher.MoETokenDispatcher) -> None:
        groups = ProcessGroupCollection(
            ep=stock.ep_group, expt_tp=stock.tp_group, tp_ep=stock.tp_ep_group
        )
        super().__init__(stock.config, groups)
        self.shared_experts, self.stock = stock.shared_experts, stock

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

    def compute(
        self, experts: TEGroupedMLP, tokens: Tensor, probs: Tensor, addends: Sequence[Tensor] = ()
    ) -> Tensor:
        """Any `addends` are added to the result in turn, which then has their shape. They are only
        for experts whose `block_can_permute`."""
        config, (_, count) = self.config, self.routing_map.shape
        rows = tokens.shape[0] * config.moe_router_topk
        factor = config.moe_expert_capacity_factor
        if config.moe_pad_expert_input_to_capacity and factor:  # Generation sets these as it runs.
            rows = count * get_capacity(rows, count, factor)
        elif factor and _are_watched(experts) and not is_capturing(tokens.device):
            rows = int(self.routing_map.sum())  # Nobody expects spare rows.
        permutation = TokenPermutation.of_choices(self.routing_map, rows)
        counts, weights = permutation.counts, row_weights(probs, permutation)
        if addends or block_can_permute(experts):
            groups, weights = Groups(counts, rows, tokens), weights.float()
            return grouped_experts.fused(experts, tokens, groups, weights, permutation, addends)
        output, _ = experts(permute_tokens(tokens, permutation), counts, weights)
        return unpermute_rows(output, permutation)

    def dispatch_postprocess(self, hidden_states: Tensor, probs: Tensor) -> NoReturn:
        raise RuntimeError("the local dispatcher permutes inside `routed_experts_compute`")

    def combine_preprocess(self, hidden_states: Tensor) -> NoReturn:
        raise RuntimeError("the local dispatcher unpermutes inside `routed_experts_compute`")

    def token_combine(self, output: Tensor) -> Tensor:
        return output

    def combine_postprocess(self, output: Tensor) -> Tensor:
        output = output.view(self.hidden_shape)
        return output if self.shared_experts is None else output + self.shared_experts.get_output()


def choose_dispatcher(layer: MoELayer) -> None:
    config, stock = layer.config, layer.token_dispatcher
    if (
        stock is not None
        and grouped_experts.are_ours(layer.experts)
        and not has_unknown_settings(config)
        and "dispatcher" not in EDITED
        and config.moe_token_dispatcher_type in ("alltoall", "allgather")
        and stock.ep_size == stock.tp_size == 1
        and not config.moe_pad_expert_input_to_capacity
        and not getattr(config, "moe_ep_invariant_combine", False)  # It fixes the sum's order.
    ):
        layer.token_dispatcher = vars(layer)["_local_dispatcher"] = LocalDispatcher(stock)


def choose_for_pass(layer: MoELayer) -> None:
    """Megatron's own dispatcher runs for as long as somebody has patched it."""
    local = vars(layer).get("_local_dispatcher")
    if local is not None and layer.token_dispatcher in (local, local.stock):
        chosen = local.stock if is_patched(local.stock) else local
        vars(layer)["token_dispatcher"] = chosen


def block_can_permute(experts: TEGroupedMLP) -> bool:
    return (
        is_unmodified(experts, TEGroupedMLP)
        and experts.config.moe_permute_fusion
        and grouped_experts.can_fuse(experts)
        and not experts.config.moe_apply_probs_on_input
    )


def block_can_read_arrivals(layer: MoELayer) -> bool:
    """Whether the experts' block may read what other ranks have sent where it has arrived."""
    config = layer.config
    return (
        grouped_experts.are_ours(layer.experts)
        and block_can_permute(cast(TEGroupedMLP, layer.experts))
        and "dispatcher" not in EDITED
        and not (is_patched(layer.token_dispatcher) or has_unknown_settings(config))
        and not config.overlap_moe_expert_parallel_comm  # Its schedule frees those rows.
        and not getattr(config, "overlap_dispatch_backward_with_experts_wgrad", False)
    )


def can_fold_second_permutation(layer: MoELayer) -> bool:
    dispatcher = layer.token_dispatcher
    return (
        type(dispatcher) is token_dispatcher.MoEAlltoAllTokenDispatcher
        and dispatcher.ep_size > 1 == dispatcher.tp_size
        and dispatcher.num_local_experts > 1
        and not dispatcher.drop_and_pad
        and not (_SORT_RUNS_SHARED_EXPERTS and dispatcher.shared_experts is not None)
        and is_stock(token_dispatcher, "sort_chunks_by_idxs")
        and block_can_read_arrivals(layer)
    )


def compute_after_all_to_all(layer: MoELayer, rows: Tensor, probs: Tensor) -> Tensor:
    """The rows come and go rank by rank. Megatron has read the counts back before it sent them."""
    dispatcher = cast(token_dispatcher.MoEAlltoAllTokenDispatcher, layer.token_dispatcher)
    sizes = dispatcher.num_global_tokens_per_local_expert.ravel()
    counts = dispatcher.tokens_per_expert
    dispatcher.tokens_per_expert = None  # type: ignore[assignment]
    by_expert = TokenPermutation.of_chunks(sizes, dispatcher.sort_input_by_local_experts, len(rows))
    groups = groups_of(rows, counts)
    weights = row_weights(probs[:, None], by_expert).float()
    experts = cast(TEGroupedMLP, layer.experts)
    return grouped_experts.fused(experts, rows, groups, weights, by_expert)


def _are_watched(experts: TEGroupedMLP) -> bool:
    return any(map(is_watched, experts.modules()))


def permute(
    tokens: Tensor, routing_map: Tensor, probs: Tensor | None, rows: int | Tensor
) -> tuple[Tensor, Tensor | None, TokenPermutation]:
    permutation = TokenPermutation.of_choices(routing_map, int(rows))
    weights = None if probs is None else row_weights(probs, permutation)
    return permute_tokens(tokens, permutation), weights, permutation


def unpermute(rows: Tensor, permutation: TokenPermutation, probs: Tensor | None) -> Tensor:
    weights = None if probs is None else row_weights(probs, permutation).float()
    return unpermute_rows(rows, permutation, weights)


def sort_chunks(
    rows: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    permutation = TokenPermutation.of_chunks(
        sizes.to(rows.device), order.to(rows.device), len(rows)
    )
    weights = None if probs is None else row_weights(probs[:, None], permutation)
    return permute_tokens(rows, permutation), weights
