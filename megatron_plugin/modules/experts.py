"""The experts of an MoE layer under `moe_grouped_gemm`."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from megatron_plugin import releases
from megatron_plugin.modules.base import can_skip
from megatron_plugin.modules.grouped_linear import GroupedLinear
from megatron_plugin.modules.mlp import activation_of
from te_backend.layers import grouped
from te_backend.ops.groups import Counts, Groups
from te_backend.ops.routing import Routing


class GroupedExperts(TEGroupedMLP):
    """Megatron's class gives the checkpoint keys, and the activations that no kernel has."""

    def __init__(
        self, count: int, config: Any, pg_collection: Any, name: str | None = None
    ) -> None:
        def builder(split: str) -> Any:
            def build(*sizes: int, init_method: Any, bias: bool, **_: Any) -> GroupedLinear:
                settings = dict(config=config, init_method=init_method, pg_collection=pg_collection)
                return GroupedLinear(split, *sizes, bias=bias, **settings)

            return build

        rest = releases.expert_arguments(builder("column"), builder("row"), pg_collection, name)
        super().__init__(count, _without_te(config), *rest)
        self.activation = activation_of(self.config)
        self.weighs_input = config.moe_apply_probs_on_input
        if self.weighs_input and config.moe_router_topk != 1:
            raise ValueError("moe_apply_probs_on_input needs moe_router_topk=1")
        self.linear_fc2._keeps_input = self.activation_recompute

    def forward(self, rows: Tensor, counts: Counts | Groups, probs: Tensor) -> tuple[Tensor, None]:
        groups, weights = grouped.groups_of(rows, counts), grouped.checked_weights(probs, rows)
        assert weights is not None
        if self.weighs_input:
            rows, weights = grouped.weigh(rows, groups, weights), None
        if self.can_fuse():
            return self.fused(rows, groups, weights), None
        has_bias = self.config.add_bias_linear
        if self.activation is None:
            early = torch.ones_like(probs) if has_bias or weights is None else probs
            output = self._unfused_forward(rows, groups, early[:, None])
            late = has_bias and weights is not None
            return grouped.weigh(output, groups, probs) if late else output, None
        return grouped.stepwise_mlp(
            lambda *args: self.linear_fc1(*args)[0],
            self.activation,
            lambda *args: self.linear_fc2(*args)[0],
            *(rows, groups, weights, has_bias),
        ), None

    def can_fuse(self) -> bool:
        return (
            self.activation is not None
            and can_skip(self.linear_fc1, GroupedLinear)
            and can_skip(self.linear_fc2, GroupedLinear)
        )

    @torch.compiler.disable
    def fused(
        self, x: Tensor, groups: Groups, weights: Tensor | None, routing: Routing | None = None
    ) -> Tensor:
        assert self.activation is not None
        first, second = self.linear_fc1, self.linear_fc2
        releases.wait_for_parameters(first, second)
        return grouped.fused_mlp(first, self.activation, second, x, groups, weights, routing)


def _without_te(config: Any) -> Any:
    """For Megatron's class, which would reach for TE, or refuse what our layers do."""
    config = copy.copy(config)
    config.fp8 = None
    config.use_transformer_engine_op_fuser = config.moe_use_grouped_tensor = False
    config.fine_grained_activation_offloading = config.bias_dropout_fusion = False
    config.moe_apply_probs_on_input = False
    config.bias_activation_fusion &= config.activation_func is not F.gelu  # experts' GELU is exact
    return config
