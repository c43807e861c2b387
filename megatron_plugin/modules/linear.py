"""The dense linear layers, under the names and constructors that Megatron has for TE's."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_pg_rank, get_pg_size, get_tensor_model_parallel_group_if_none
from torch import Tensor
from torch.distributed import ProcessGroup

import te_backend
from megatron_plugin.checkpoints import te_extra_state
from megatron_plugin.checkpoints.saving import shard_histories
from megatron_plugin.modules import parameters
from megatron_plugin.modules.config_recipe import configure_core
from megatron_plugin.modules.extra_state import EmptyExtraState
from megatron_plugin.modules.fp8_weights import convert_to_fp8_parameters
from megatron_plugin.modules.layer_kwargs import linear_kwargs
from megatron_plugin.modules.norm import mark_norm
from megatron_plugin.modules.overlap import overlap_communication
from megatron_plugin.modules.te_attributes import (
    LinearAttributes,
    alias,
    cannot_set,
    fixed,
    refuse_keywords,
    returned_bias,
)
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.refusal import Refusal
from te_backend.fp8 import saved_state
from te_backend.layers.dense.linear import ParallelLinear

InitMethod = Callable[[Tensor], object]
Split = Literal["column", "row"] | None


class MegatronLinear(LinearAttributes, EmptyExtraState, ParallelLinear):
    """`forward` returns the output, and the bias if the layer was told to skip adding it."""

    use_bias = fixed("use_bias", lambda layer: layer.bias is not None)
    tp_size = fixed("tp_size", lambda layer: 1 if layer.is_expert else layer._shards)
    tp_rank = fixed("tp_rank", lambda layer: get_pg_rank(layer.tp_group))
    ub_name = fixed("ub_name", lambda layer: layer._buffer_name)
    gemm_bias_unfused_add = fixed(
        "gemm_bias_unfused_add", lambda layer: layer.parallel_mode == "row" and layer.apply_bias
    )

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        split: Split,
        config: TransformerConfig,
        init_method: InitMethod,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool,
        tp_comm_buffer_name: str | None,
        tp_group: ProcessGroup | None,
        stride: int = 1,
        **norm_kwargs: Any,
    ) -> None:
        self.config, self.skip_bias_add, self.is_expert = config, skip_bias_add, is_expert
        self._tp_group = get_tensor_model_parallel_group_if_none(tp_group, is_expert=is_expert)
        self._split, self.init_method, self.stride = split, init_method, stride
        self._buffer_name, self._sequence_parallel = tp_comm_buffer_name, config.sequence_parallel
        self._caller_communicates = is_expert
        group = self._tp_group if split else None
        super().__init__(
            input_size, output_size, bias, group=group, **linear_kwargs(config), **norm_kwargs
        )
        self.out_features, self.in_features = self.weight.shape  # TE counts those of one shard.
        self._distribute()
        configure_core(self.core, config)
        # Nothing sums a duplicated layer's gradients, so its ranks must round alike.
        self.core.deterministic |= split is None and get_pg_size(self._tp_group) > 1
        # Attention keeps its own output for backward, unless it is recomputed.
        recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
        self._keeps_input = tp_comm_buffer_name == "proj" and "core_attn" not in (recomputed or ())
        parameters.mark(self, self.weight, self.bias, split, stride)
        self._delay_grads_of([self.weight])
        convert_to_fp8_parameters(self, ["weight"])

    @property
    def parallel_mode(self) -> Split:
        """None where the layer does no communication. Megatron sets that on shared experts."""
        is_alone = self.is_expert and self._shards == self.config.expert_model_parallel_size == 1
        return None if self._caller_communicates and not is_alone else self._split

    @parallel_mode.setter
    def parallel_mode(self, value: Split) -> None:
        # On a layer that is not split, and has no peers, every mode computes the same.
        if value not in (None, self._split) and get_pg_size(self._tp_group) > 1:
            raise cannot_set(self, "parallel_mode", value)
        if value != self.parallel_mode:
            self.explicit_expert_comm = value is None

    @property
    def explicit_expert_comm(self) -> bool:
        """The name that Megatron's own layers have for a `parallel_mode` of None."""
        return self._caller_communicates

    @explicit_expert_comm.setter
    def explicit_expert_comm(self, value: bool) -> None:
        self._caller_communicates = value
        self._distribute()

    @property
    def sequence_parallel(self) -> bool:
        return self._sequence_parallel and self.tp_size > 1

    @sequence_parallel.setter
    def sequence_parallel(self, value: bool) -> None:
        if self.tp_size > 1 and value != self._sequence_parallel:
            self._sequence_parallel = value
            self._distribute()
            # A rank that sees only its own tokens has only its part of these gradients.
            for parameter in self.parameters(recurse=False):
                if not getattr(parameter, "tensor_model_parallel", False):
                    vars(parameter)["sequence_parallel"] = value

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        if self.skip_bias_add:
            return self._compute(x, None), returned_bias(self.bias)
        return self._compute(x, self.bias), None

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: parameters.Offsets = (),
        metadata: dict[str, object] | None = None,
    ) -> ShardedStateDict:
        state = self.state_dict(prefix="", keep_vars=True)
        state.pop(saved_state.KEY, None)
        shards = parameters.shard(self, state, self._split, prefix, sharded_offsets, metadata)
        return shards | shard_histories(self, prefix, sharded_offsets, metadata, self.is_expert)

    def _distribute(self) -> None:
        split = None if self._caller_communicates else self._split
        self.core.distribute(split, self._tp_group, self._sequence_parallel)
        if split and (self._sequence_parallel or self._shards == 1):
            overlap_communication(self, self.config, self._tp_group, self._buffer_name)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        for history in self.core.histories:
            history.is_reduced = True  # Megatron's ranks reduce their amax before they save.

    def _saved_histories(self, state_dict: dict[str, object], prefix: str) -> Tensor | None:
        saved, key = super()._saved_histories(state_dict, prefix), f"{prefix}_extra_state"
        if saved is None:
            saved = te_extra_state.histories(key, state_dict.get(key))
        if saved is None:
            notice("the checkpoint has no amax history, so delayed scaling starts a new one")
        return saved

    def _reset_linear(self) -> None:
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)
        parameters.draw_weight(self, self.weight, self._split, self.init_method, self.stride)


class TELinear(MegatronLinear):
    """`parallel_mode` is "column", "row", or else "duplicated" or None for a whole weight."""

    stride = 1

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: Split | Literal["duplicated"],
        config: TransformerConfig,
        init_method: InitMethod,
        bias: bool,
        skip_bias_add: bool,
        skip_weight_param_allocation: bool,
        tp_comm_buffer_name: str | None = None,
        is_expert: bool = False,
        symmetric_ar_type: str | None = None,
        tp_group: ProcessGroup | None = None,
        name: str | None = None,
        gtp_remat_group: ProcessGroup | None = None,
        gtp_replica_group: ProcessGroup | None = None,
    ) -> None:
        if parallel_mode not in ("column", "row", "duplicated", None):
            raise Refusal(
                f"parallel_mode is {parallel_mode!r}; choose 'column', 'row', 'duplicated' or None"
            )
        refuse_keywords(
            self,
            skip_weight_param_allocation=skip_weight_param_allocation,
            symmetric_ar_type=symmetric_ar_type,
            gtp_remat_group=gtp_remat_group is not None and gtp_remat_group.size() > 1,
        )
        super().__init__(
            input_size,
            output_size,
            split=None if parallel_mode == "duplicated" else parallel_mode,
            config=config,
            init_method=init_method,
            bias=bias,
            skip_bias_add=skip_bias_add,
            is_expert=is_expert,
            tp_comm_buffer_name=tp_comm_buffer_name,
            tp_group=tp_group,
            stride=self.stride,
        )


class TEColumnParallelLinear(TELinear):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod,
        gather_output: bool,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool,
        skip_weight_param_allocation: bool = False,
        tp_comm_buffer_name: str | None = None,
        tp_group: ProcessGroup | None = None,
        stride: int = 1,
        name: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        refuse_keywords(self, gather_output=gather_output)
        self.stride = stride
        super().__init__(
            input_size,
            output_size,
            parallel_mode="column",
            config=config,
            init_method=init_method,
            bias=bias,
            skip_bias_add=skip_bias_add,
            skip_weight_param_allocation=skip_weight_param_allocation,
            tp_comm_buffer_name=tp_comm_buffer_name,
            is_expert=is_expert,
            tp_group=tp_group,
        )


class TERowParallelLinear(TELinear):
    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod,
        bias: bool,
        input_is_parallel: bool,
        skip_bias_add: bool,
        is_expert: bool,
        tp_comm_buffer_name: str | None = None,
        tp_group: ProcessGroup | None = None,
        name: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        if not input_is_parallel:
            raise Refusal("a TERowParallelLinear needs input_is_parallel=True")
        super().__init__(
            input_size,
            output_size,
            parallel_mode="row",
            config=config,
            init_method=init_method,
            bias=bias,
            skip_bias_add=skip_bias_add,
            skip_weight_param_allocation=False,
            tp_comm_buffer_name=tp_comm_buffer_name,
            is_expert=is_expert,
            tp_group=tp_group,
        )


class TELayerNormColumnParallelLinear(MegatronLinear, te_backend.NormLinear):
    """With `return_layernorm_output`, as LoRA sets it, `forward` returns the norm's output too:
    `(output, bias, normalized)` if it returns a bias, or else `((output, normalized), None)`."""

    return_layernorm_output = False
    return_layernorm_output_gathered = False  # Whether that output has every rank's tokens.
    zero_centered_gamma = alias("zero_centered")
    normalization = fixed(
        "normalization", lambda layer: "RMSNorm" if layer.layer_norm_bias is None else "LayerNorm"
    )

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: TransformerConfig,
        init_method: InitMethod,
        gather_output: bool,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool,
        skip_weight_param_allocation: bool = False,
        tp_comm_buffer_name: str | None = None,
        tp_group: ProcessGroup | None = None,
        stride: int = 1,
        name: str | None = None,
        pg_collection: ProcessGroupCollection | None = None,
    ) -> None:
        refuse_keywords(
            self,
            gather_output=gather_output,
            is_expert=is_expert,
            skip_weight_param_allocation=skip_weight_param_allocation,
        )
        super().__init__(
            input_size,
            output_size,
            split="column",
            config=config,
            init_method=init_method,
            bias=bias,
            skip_bias_add=skip_bias_add,
            is_expert=is_expert,
            tp_comm_buffer_name=tp_comm_buffer_name,
            tp_group=tp_group,
            stride=stride,
            normalization=config.normalization,
            eps=config.layernorm_epsilon,
            zero_centered=config.layernorm_zero_centered_gamma,
        )
        mark_norm(self.layer_norm_weight, self.layer_norm_bias, config.sequence_parallel)

    def forward(self, x: Tensor) -> tuple[object, ...]:  # type: ignore[override]
        if x.dtype != self.weight.dtype and x.is_floating_point():  # An FP32 residual, say.
            x = x.to(self.weight.dtype)
        if not self.return_layernorm_output:
            return super().forward(x)
        output, normalized = self._compute_unfused(x, None if self.skip_bias_add else self.bias)
        if self.return_layernorm_output_gathered and self.core.gathered_shards > 1:
            normalized = tensor_parallel.gather_from_sequence_parallel_region(
                normalized, group=self.tp_group
            )
        if self.te_return_bias:
            return output, returned_bias(self.bias), normalized
        return (output, normalized), None
