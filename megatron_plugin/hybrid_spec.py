"""The spec of a `HybridModel`: attention, MLA, MLP and MoE layers, and multi-token prediction."""

import dataclasses
import functools
from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.hybrid import hybrid_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlockSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from megatron_plugin.modules.fused_layer import TransformerLayer
from megatron_plugin.modules.linear import ColumnParallelLinear
from megatron_plugin.modules.norm import build_norm

ATTENTION_HALF = ("input_layernorm", "self_attention", "self_attn_bda")
MLP_HALF = ("pre_mlp_layernorm", "mlp", "mlp_bda")
SYMBOLS = "*+-E|/"


class _Norm:
    """The stack builds a class, but would take a function as it is."""

    def __new__(cls, **settings: Any) -> Any:
        return build_norm(**settings)


@functools.cache
def stack_spec() -> ModuleSpec:
    """Each layer is one half of a GPT layer. Names and classes are those of Megatron's own spec."""
    stock = hybrid_layer_specs.hybrid_stack_spec
    layers = HybridStackSubmodules(
        attention_layer=_half(TransformerLayer, ATTENTION_HALF),
        mla_layer=_half(TransformerLayer, ATTENTION_HALF, multi_latent_attention=True),
        mlp_layer=_half(stock.submodules.mlp_layer.module, MLP_HALF),
        moe_layer=_half(stock.submodules.moe_layer.module, MLP_HALF, num_experts=1),
        mtp_block_spec=_prediction_block(stock.submodules.mtp_block_spec),
        final_norm=_Norm,
    )
    attention = layers.attention_layer.submodules.self_attention.submodules
    attention.q_layernorm = attention.k_layernorm = None  # left to `qk_layernorm`
    return ModuleSpec(stock.module, submodules=layers)


def check_pattern(pattern: str | None) -> None:
    if others := sorted({*(pattern or "")} - {*SYMBOLS}):
        raise ValueError(
            f"te-backend has no hybrid layer for {', '.join(others)} in the pattern {pattern!r}; "
            "use * for attention, + for MLA, - for an MLP and E for experts"
        )


def _half(module: type, parts: tuple[str, ...], **kind: Any) -> ModuleSpec:
    whole = gpt_layer_specs.get_gpt_layer_with_transformer_engine_submodules(**kind)
    kept = TransformerLayerSubmodules(**{part: getattr(whole, part) for part in parts})
    return ModuleSpec(module, submodules=kept)


def _prediction_block(stock: ModuleSpec) -> ModuleSpec:
    (layer,) = stock.submodules.layer_specs
    parts = dataclasses.replace(
        layer.submodules,
        **dict.fromkeys(("enorm", "hnorm", "layer_norm"), build_norm),
        **dict.fromkeys(("eh_proj", "e_proj", "h_proj"), ColumnParallelLinear),
    )
    layers = MultiTokenPredictionBlockSubmodules([ModuleSpec(layer.module, submodules=parts)])
    return ModuleSpec(stock.module, submodules=layers)
