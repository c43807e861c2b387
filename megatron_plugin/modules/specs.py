"""Tells Megatron's spec builders which modules to use."""

from typing import Any

from megatron.core.models.backends import BackendSpecProvider
from megatron.core.models.gpt import gpt_layer_specs

from megatron_plugin.config.validation import check_config
from megatron_plugin.modules import linear
from megatron_plugin.modules.attention import CoreAttention
from megatron_plugin.modules.experts import GroupedExperts
from megatron_plugin.modules.fused_mlp import MLP
from megatron_plugin.modules.norm import build_norm
from megatron_plugin.modules.sequential_experts import sequential_experts
from megatron_plugin.runtime import compat
from te_backend.layers.dense.loss import cross_entropy


def block_spec(config: Any, vp_stage: int | None) -> Any:
    check_config(config)
    return gpt_layer_specs.get_gpt_decoder_block_spec(
        config, use_transformer_engine=True, qk_l2_norm=config.qk_l2_norm, vp_stage=vp_stage
    )


class SpecProvider(BackendSpecProvider):
    """Stands where Megatron expects TE's provider. The blocks fuse without being asked to."""

    REQUIRES = None

    def __init__(
        self,
        use_te_op_fuser: bool = False,
        cross_entropy_loss_fusion: bool = False,
        cross_entropy_fusion_impl: str = "native",
        cuda_graph_impl: str | None = None,
    ) -> None:
        self._loss_settings = (cross_entropy_loss_fusion, cross_entropy_fusion_impl)

    def linear(self) -> type:
        return linear.Linear

    def column_parallel_linear(self) -> type:
        return linear.ColumnParallelLinear

    def row_parallel_linear(self) -> type:
        return linear.RowParallelLinear

    def fuse_layernorm_and_linear(self) -> bool:
        return True

    def column_parallel_layer_norm_linear(self) -> type:
        return linear.NormLinear

    def layer_norm(
        self, rms_norm: bool = False, for_qk: bool = False, has_residual: bool = False
    ) -> Any:
        return build_norm

    def core_attention(self) -> type:
        return CoreAttention

    def mlp_module(self, grouped: bool = False) -> type:
        return MLP

    def activation_func(self) -> None:
        return None

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Any:
        return GroupedExperts if moe_use_grouped_gemm else sequential_experts

    def moe_router(self) -> None:
        return None

    def vocab_parallel_cross_entropy(self) -> Any:
        if self._loss_settings == (True, "te"):
            return cross_entropy
        return compat.stock_cross_entropy(*self._loss_settings)
