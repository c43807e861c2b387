"""The experts of an MoE layer under `moe_grouped_gemm`."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from megatron_plugin.modules.base import is_stock, is_unmodified
from megatron_plugin.modules.fused_mlp import KernelActivation
from megatron_plugin.modules.grouped_linear import GroupedLinear
from megatron_plugin.runtime import compat
from te_backend.layers.moe import grouped_functions, grouped_linear
from te_backend.ops.groups import Counts, Groups
from te_backend.ops.moe.token_permutation import TokenPermutation


class GroupedExperts(TEGroupedMLP):
    """Megatron's class gives the checkpoint keys, and the activations that no kernel has."""

    def __init__(
        self, count: int, config: Any, pg_collection: Any, name: str | None = None
    ) -> None:
        def builder(split: str) -> Any:
            def build(*sizes: int, **given: Any) -> GroupedLinear:
                own = {name: given[name] for name in ("init_method", "bias", "skip_bias_add")}
                return GroupedLinear(
                    split, *sizes, config=config, pg_collection=pg_collection, **own
                )

            return build

        rest = compat.expert_arguments(builder("column"), builder("row"), pg_collection, name)
        super().__init__(count, _without_te(config), *rest)
        self._kernel = KernelActivation(self)
        self.weighs_input = config.moe_apply_probs_on_input
        if self.weighs_input and config.moe_router_topk != 1:
            raise ValueError("moe_apply_probs_on_input needs moe_router_topk=1")
        self.linear_fc2._keeps_input = self.activation_recompute

    def forward(self, rows: Tensor, counts: Counts | Groups, probs: Tensor) -> tuple[Tensor, None]:
        groups, weights = (
            grouped_linear.groups_of(rows, counts),
            grouped_linear.checked_weights(probs, rows),
        )
        assert weights is not None
        if self.weighs_input:
            rows, probs = grouped_linear.weigh(rows, groups, weights), torch.ones_like(probs)
            weights = torch.ones_like(weights)
        if not is_stock(TEGroupedMLP, "forward"):
            return super().forward(rows, torch.as_tensor(groups.counts), probs)
        activation = self._kernel.of(self)
        if activation is None or not is_stock(self, "_unfused_forward"):
            return self._unfused_forward(rows, groups, probs[:, None]), None
        if self.can_fuse():
            return self.fused(rows, groups, weights), None
        hidden, _ = self.linear_fc1(rows, groups)
        activated = grouped_functions.activate(hidden, activation, weights, groups)
        return self._apply_bias(*self.linear_fc2(activated, groups), groups, weights), None

    def can_fuse(self) -> bool:
        return (
            self._kernel.of(self) is not None
            and is_unmodified(self.linear_fc1, GroupedLinear)
            and is_unmodified(self.linear_fc2, GroupedLinear)
        )

    @torch.compiler.disable
    def fused(
        self, x: Tensor, groups: Groups, weights: Tensor, routing: TokenPermutation | None = None
    ) -> Tensor:
        """With a `routing`, `x` and the result are tokens."""
        activation, first, second = self._kernel.of(self), self.linear_fc1, self.linear_fc2
        assert activation is not None
        compat.wait_for_parameters(first, second)
        biases = second.skipped_biases()
        if biases is None:
            return grouped_linear.fused_mlp(first, activation, second, x, groups, weights, routing)
        rows = x if routing is None else grouped_functions.permute_tokens(x, routing)
        rows = grouped_linear.fused_mlp(first, activation, second, rows, groups, weights)
        rows = self._apply_bias(rows, biases, groups, weights)
        return rows if routing is None else grouped_functions.unpermute_rows(rows, routing)

    @torch.compiler.disable
    def _apply_bias(self, rows: Tensor, biases: Any, counts: Any, probs: Tensor) -> Tensor:
        """Megatron's would read the counts back, and loop over the experts."""
        groups = grouped_linear.groups_of(rows, counts)
        if not is_stock(TEGroupedMLP, "_apply_bias"):
            listed = torch.as_tensor(groups.counts).tolist()
            return super()._apply_bias(rows, biases, listed, probs.view(-1, 1))
        if biases is None:
            return rows
        accumulate = self.config.gradient_accumulation_fusion
        return grouped_functions.add_weighted_biases(
            rows, biases, probs.flatten().float(), groups, accumulate
        )


def _without_te(config: Any) -> Any:
    """For Megatron's class, which would reach for TE, or refuse what our layers do."""
    config = copy.copy(config)
    config.fp8 = None
    config.use_transformer_engine_op_fuser = config.moe_use_grouped_tensor = False
    config.fine_grained_activation_offloading = config.bias_dropout_fusion = False
    config.moe_apply_probs_on_input = False
    config.bias_activation_fusion &= config.activation_func is not F.gelu  # experts' GELU is exact
    return config
