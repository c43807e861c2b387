"""The grouped linear layers of Megatron's experts. The dispatcher does their communication."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.utils import divide, get_pg_rank, get_pg_size
from torch import Tensor

import te_backend
from megatron_plugin.checkpoints.saving import shard_histories
from megatron_plugin.modules import parameters
from megatron_plugin.modules.base import EmptyExtraState, linear_settings, returned_bias
from megatron_plugin.modules.config_recipe import configure_core
from megatron_plugin.patches.fp8_params import convert_to_fp8_parameters
from megatron_plugin.runtime.log import notice
from te_backend.fp8 import saved_state
from te_backend.ops.groups import Counts, Groups


class GroupedLinear(EmptyExtraState, te_backend.GroupedLinear):
    """`forward` returns the output, and the experts' biases if it was told to skip adding them."""

    is_expert = True

    def __init__(
        self,
        split: str,
        experts: int,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        pg_collection: Any,
    ) -> None:
        self.config, self._split, self._init_method = config, split, init_method
        self.skip_bias_add = skip_bias_add
        self.tp_group, self._ep_group = pg_collection.expt_tp, pg_collection.ep
        self._dp_group, shards = pg_collection.expt_dp, get_pg_size(self.tp_group)
        super().__init__(
            experts,
            divide(input_size, shards if split == "row" else 1),
            divide(output_size, shards if split == "column" else 1),
            bias,
            **linear_settings(config),
        )
        configure_core(self.core, config)
        for weight, own_bias in zip(
            self._weights(), self._biases() or [None] * experts, strict=True
        ):
            parameters.mark(self, weight, own_bias, split)
        convert_to_fp8_parameters(self, self._weight_names)

    def reset_parameters(self) -> None:
        for weight in self._weights():
            parameters.draw_weight(self, weight, self._split, self._init_method)
        for bias in self._biases():
            torch.nn.init.zeros_(bias)

    def forward(self, x: Tensor, counts: Counts | Groups) -> tuple[Tensor, list[Any] | None]:
        return super().forward(x, counts), self.skipped_biases()

    def skipped_biases(self) -> list[Any] | None:
        return [*map(returned_bias, self._biases())] or None if self.skip_bias_add else None

    def _added_biases(self) -> list[Any]:
        return [] if self.skip_bias_add else self._biases()

    def backward_dw(self) -> None:
        """Megatron's call for a delayed weight gradient. None is ever delayed."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        """As TE's: each expert is stored as a plain linear layer, along an axis of all experts."""
        state, count = self.state_dict(keep_vars=True), self.num_groups
        found: dict[str, Any] = {}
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
            for history in shard_histories(self, stored, offsets, metadata, True, local).values():
                found[history_prefix + saved_state.KEY] = history
        for shard in found.values():
            shard.replica_id = (*shard.replica_id[:2], get_pg_rank(self._dp_group))
        return found

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for local in range(1, self.num_groups):
            state_dict.pop(f"{prefix}_extra_state{local}", None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _saved_histories(self, state_dict: Any, prefix: str) -> Tensor | None:
        saved = super()._saved_histories(state_dict, prefix)
        if saved is None:
            notice("the checkpoint has no usable amax history for experts, so theirs start anew")
        return saved
