"""The grouped linear layers, under the names and constructors that Megatron has for TE's.

The token dispatcher does their communication.
"""

from collections.abc import Iterable
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import divide, get_pg_rank, get_pg_size
from torch import Tensor

import te_backend
from megatron_plugin.checkpoints.saving import shard_histories
from megatron_plugin.modules import parameters
from megatron_plugin.modules.config_recipe import configure_core
from megatron_plugin.modules.extra_state import EmptyExtraState
from megatron_plugin.modules.fp8_weights import convert_to_fp8_parameters
from megatron_plugin.modules.layer_kwargs import linear_kwargs
from megatron_plugin.modules.linear import InitMethod, Split
from megatron_plugin.modules.te_attributes import (
    LinearAttributes,
    fixed,
    refuse_keywords,
    returned_bias,
)
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.refusal import Refusal
from te_backend.fp8 import saved_state
from te_backend.ops.groups import Counts, Groups


class SkippedBiases(list[Any]):
    """The experts' biases, for the caller to add, and where their gradients may go."""

    def __init__(self, biases: Iterable[Tensor | None], accumulate_main_grad: bool = False) -> None:
        super().__init__(biases)
        self.accumulate_main_grad = accumulate_main_grad


class TEGroupedLinear(LinearAttributes, EmptyExtraState, te_backend.GroupedLinear):
    """`forward` returns the output, and the experts' biases if it was told to skip adding them."""

    is_expert = True
    num_gemms = fixed("num_gemms", lambda layer: layer.num_groups)
    use_bias = fixed("use_bias", lambda layer: bool(layer._bias_names))
    tp_size = fixed("tp_size", lambda layer: 1)
    single_grouped_weight = fixed("single_grouped_weight", lambda layer: False)
    single_grouped_bias = fixed("single_grouped_bias", lambda layer: False)
    sequence_parallel = False  # As in TE, a layer that does no communication pays it no heed.

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        num_virtual_experts: int = 0,
        parallel_mode: Split,
        config: TransformerConfig,
        init_method: InitMethod,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool = False,
        tp_comm_buffer_name: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        name: str | None = None,
    ) -> None:
        if parallel_mode not in ("column", "row", None):
            raise Refusal(f"parallel_mode is {parallel_mode!r}; choose 'column', 'row' or None")
        refuse_keywords(self, num_virtual_experts=num_virtual_experts)
        groups = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        self._tp_group, self._ep_group, self._dp_group = groups.expt_tp, groups.ep, groups.expt_dp
        shards = get_pg_size(self._tp_group)
        if shards > 1 and parallel_mode and not is_expert:
            raise Refusal("a grouped layer that is split over ranks needs is_expert=True")
        # Megatron's experts hand down the view that `config_without_te` made for them.
        self.config = config = getattr(config, "linear_config", config)
        self._split, self.init_method = parallel_mode, init_method
        self.skip_bias_add = skip_bias_add
        self.explicit_expert_comm = is_expert and max(shards, get_pg_size(groups.ep)) > 1
        self.parallel_mode = None if self.explicit_expert_comm else parallel_mode
        super().__init__(
            num_gemms,
            divide(input_size, shards if parallel_mode == "row" else 1),
            divide(output_size, shards if parallel_mode == "column" else 1),
            bias,
            **linear_kwargs(config),
        )
        configure_core(self.core, config)
        biases = self._biases() or [None] * num_gemms
        for weight, own_bias in zip(self._weights(), biases, strict=True):
            parameters.mark(self, weight, own_bias, parallel_mode)
        self._delay_grads_of(self._weights())
        convert_to_fp8_parameters(self, self._weight_names)

    def reset_parameters(self) -> None:
        for weight in self._weights():
            parameters.draw_weight(self, weight, self._split, self.init_method)
        for bias in self._biases():
            torch.nn.init.zeros_(bias)

    def forward(self, x: Tensor, m_splits: Counts | Groups) -> tuple[Tensor, SkippedBiases | None]:
        if x.dim() > 2:
            rows = super().forward(x.flatten(0, -2), m_splits)
            return rows.unflatten(0, x.shape[:-1]), self.skipped_biases()
        return super().forward(x, m_splits), self.skipped_biases()

    def skipped_biases(self) -> SkippedBiases | None:
        if not self.te_return_bias:
            return None
        return SkippedBiases(map(returned_bias, self._biases()), self.core.accumulate_main_grad)

    def _added_biases(self) -> list[Tensor]:
        return [] if self.skip_bias_add else self._biases()

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: parameters.Offsets = (),
        metadata: dict[str, object] | None = None,
    ) -> ShardedStateDict:
        return self._sharded_state_dict_grouped(None, prefix, sharded_offsets, metadata)

    def _sharded_state_dict_grouped(
        self,
        tp_axis_map: object,
        prefix: str = "",
        sharded_offsets: parameters.Offsets = (),
        metadata: dict[str, object] | None = None,
    ) -> ShardedStateDict:
        """As TE's: each expert is stored as a plain linear layer, along an axis of all experts.

        Frameworks call this by Megatron's name. The layer knows its own axes, so it needs no map.
        """
        state, count = self.state_dict(keep_vars=True), self.num_groups
        found: ShardedStateDict = {}
        for local, history_prefix in enumerate(self._history_prefixes(prefix)):
            number = get_pg_rank(self._ep_group) * count + local
            stored, offsets = f"{number}.{prefix}", sharded_offsets
            if not (metadata or {}).get("singleton_local_shards"):
                axis = (len(offsets), number, get_pg_size(self._ep_group) * count)
                stored, offsets = prefix, (*offsets, axis)
            names = {kind: f"{kind}{local}" for kind in ("weight", "bias") if f"{kind}0" in state}
            own = {kind: state[name] for kind, name in names.items()}
            own["_extra_state"] = self.get_extra_state()
            names["_extra_state"] = f"_extra_state{local or ''}"
            shards = parameters.shard(self, own, self._split, stored, offsets, metadata)
            found |= {prefix + name: shards[stored + kind] for kind, name in names.items()}
            histories = shard_histories(self, stored, offsets, metadata, is_expert=True, slot=local)
            for history in histories.values():
                found[history_prefix + saved_state.KEY] = history
        for shard in found.values():
            shard.replica_id = (*shard.replica_id[:2], get_pg_rank(self._dp_group))
        return found

    def _load_from_state_dict(
        self, state_dict: dict[str, object], prefix: str, *args: object
    ) -> None:
        for local in range(1, self.num_groups):
            state_dict.pop(f"{prefix}_extra_state{local}", None)
        for kind, names in (("weight", self._weight_names), ("bias", self._bias_names)):
            if names and prefix + kind in state_dict and prefix + names[0] not in state_dict:
                parts = self._unstacked(state_dict.pop(prefix + kind), prefix + kind)
                state_dict.update(zip((prefix + name for name in names), parts, strict=True))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _unstacked(self, stacked: Any, key: str) -> tuple[Tensor, ...]:
        """With `moe_single_grouped_weight` or its twin for biases, TE saves one for all experts."""
        count = self.num_groups
        if not stacked.dim() or len(stacked) % count:
            raise Refusal(f"{key} is {list(stacked.shape)}, which is no stack of {count} experts")
        return stacked.unbind() if len(stacked) == count else stacked.chunk(count)

    def _saved_histories(self, state_dict: dict[str, object], prefix: str) -> Tensor | None:
        saved = super()._saved_histories(state_dict, prefix)
        if saved is None:
            notice("the checkpoint has no usable amax history for experts, so theirs start anew")
        return saved


class TEColumnParallelGroupedLinear(TEGroupedLinear):
    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        num_virtual_experts: int = 0,
        config: TransformerConfig,
        init_method: InitMethod,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool,
        tp_comm_buffer_name: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            num_gemms,
            input_size,
            output_size,
            parallel_mode="column",
            num_virtual_experts=num_virtual_experts,
            config=config,
            init_method=init_method,
            bias=bias,
            skip_bias_add=skip_bias_add,
            is_expert=is_expert,
            pg_collection=pg_collection,
        )


class TERowParallelGroupedLinear(TEGroupedLinear):
    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        num_virtual_experts: int = 0,
        config: TransformerConfig,
        init_method: InitMethod,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool,
        tp_comm_buffer_name: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            num_gemms,
            input_size,
            output_size,
            parallel_mode="row",
            num_virtual_experts=num_virtual_experts,
            config=config,
            init_method=init_method,
            bias=bias,
            skip_bias_add=skip_bias_add,
            is_expert=is_expert,
            pg_collection=pg_collection,
        )
