"""The linear layers of a Megatron spec."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.utils import get_pg_size, get_tensor_model_parallel_group_if_none
from torch import Tensor

import te_backend
from megatron_plugin.checkpoints import te_extra_state
from megatron_plugin.checkpoints.saving import shard_histories
from megatron_plugin.modules import parameters
from megatron_plugin.modules.base import EmptyExtraState, linear_settings, returned_bias
from megatron_plugin.modules.config_recipe import configure_core
from megatron_plugin.modules.norm import mark_norm
from megatron_plugin.modules.overlap import overlap_communication
from megatron_plugin.patches.fp8_params import convert_to_fp8_parameters
from megatron_plugin.runtime.log import notice
from te_backend.fp8 import saved_state


class _MegatronLinear(EmptyExtraState, te_backend.Linear):
    """Megatron's side of a linear layer. `forward` returns the output, and the bias if it was told
    to skip adding it."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool = False,
        gather_output: bool = False,
        input_is_parallel: bool = True,
        skip_weight_param_allocation: bool = False,
        parallel_mode: str = "duplicated",
        tp_comm_buffer_name: str | None = None,
        tp_group: Any = None,
        stride: int = 1,
        name: str | None = None,
        pg_collection: Any = None,
    ) -> None:
        for keyword, refused in (
            ("gather_output=True", gather_output),
            ("input_is_parallel=False", not input_is_parallel),
            ("skip_weight_param_allocation=True", skip_weight_param_allocation),
            (f"parallel_mode={parallel_mode!r}", parallel_mode != "duplicated"),
        ):
            if refused:
                raise ValueError(
                    f"te-backend's {type(self).__name__} does not support {keyword}; "
                    "use a layer from megatron.core.tensor_parallel there"
                )
        self.config, self.skip_bias_add, self.is_expert = config, skip_bias_add, is_expert
        self.tp_group = get_tensor_model_parallel_group_if_none(tp_group, is_expert=is_expert)
        self._init_method, self._stride = init_method, stride
        super().__init__(
            input_size, output_size, bias, **linear_settings(config), **self._layer_settings()
        )
        self._buffer_name = tp_comm_buffer_name
        self.explicit_expert_comm = is_expert
        configure_core(self.core, config)
        # Nothing sums a duplicated layer's gradients, so its ranks must round alike.
        self.core.deterministic |= self._split is None and get_pg_size(self.tp_group) > 1
        # Attention keeps its own output for backward, unless it is recomputed.
        recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
        self._keeps_input = tp_comm_buffer_name == "proj" and "core_attn" not in recomputed
        self._mark_parameters()
        convert_to_fp8_parameters(self, ["weight"])

    @property
    def explicit_expert_comm(self) -> bool:
        """Whether the caller does the communication. Megatron also sets this on shared experts."""
        return self._caller_communicates

    @explicit_expert_comm.setter
    def explicit_expert_comm(self, value: bool) -> None:
        self._caller_communicates = value
        split = None if value else self._split
        self.core.distribute(split, self.tp_group, self.config.sequence_parallel)
        overlap_communication(self, self._buffer_name)

    @property
    def save_original_input(self) -> bool:
        """Megatron sets this where it recomputes the input, so that no FP8 copy is kept."""
        return self._keeps_input

    @save_original_input.setter
    def save_original_input(self, value: bool) -> None:
        self._keeps_input = value

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        if self.skip_bias_add:
            return self._compute(x, None), returned_bias(self.bias)
        return self._compute(x, self.bias), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        state = self.state_dict(prefix="", keep_vars=True)
        state.pop(saved_state.KEY, None)
        shards = parameters.shard(self, state, self._split, prefix, sharded_offsets, metadata)
        return shards | shard_histories(self, prefix, sharded_offsets, metadata, self.is_expert)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        for history in self.core.histories:
            history.is_reduced = True  # Megatron's ranks reduce their amax before they save

    def _saved_histories(self, state_dict: Any, prefix: str) -> Tensor | None:
        saved, key = super()._saved_histories(state_dict, prefix), f"{prefix}_extra_state"
        if saved is None:
            saved = te_extra_state.histories(key, state_dict.get(key))
        if saved is None:
            notice("the checkpoint has no amax history, so delayed scaling starts a new one")
        return saved

    def backward_dw(self) -> None:
        """Megatron's call for a delayed weight gradient. None is ever delayed."""

    def _layer_settings(self) -> dict[str, Any]:
        if self._split is None:
            return {}
        return {"group": self.tp_group, "sequence_parallel": self.config.sequence_parallel}

    def _reset_linear(self) -> None:
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        parameters.draw_weight(self, self.weight, self._split, self._init_method, self._stride)

    def _mark_parameters(self) -> None:
        parameters.mark(self, self.weight, self.bias, self._split, self._stride)


class Linear(_MegatronLinear):
    """Every rank holds the whole weight."""


class ColumnParallelLinear(_MegatronLinear, te_backend.ColumnParallelLinear):
    pass


class RowParallelLinear(_MegatronLinear, te_backend.RowParallelLinear):
    pass


class NormLinear(_MegatronLinear, te_backend.NormLinear):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        return super().forward(
            x.to(self.weight.dtype) if self.config.fp32_residual_connection else x
        )

    def _layer_settings(self) -> dict[str, Any]:
        return {
            **super()._layer_settings(),
            "normalization": self.config.normalization,
            "eps": self.config.layernorm_epsilon,
            "zero_centered": self.config.layernorm_zero_centered_gamma,
        }

    def _mark_parameters(self) -> None:
        super()._mark_parameters()
        mark_norm(self.config, self.layer_norm_weight, self.layer_norm_bias)
