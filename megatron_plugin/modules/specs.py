"""The specs that users name. They are Megatron's own TE specs, which hold our classes."""

import importlib

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_plugin.config.validation import check_config
from megatron_plugin.runtime import compat

# Before there was a `HybridModel`, `MambaModel` did its job.
HAS_HYBRID_MODEL = compat.has_module("core.models.hybrid.hybrid_model")
_VARIANT_SPEC = (
    "core.models.gpt.experimental_attention_variant_module_specs:"
    "get_transformer_block_with_experimental_attention_variant_spec"
)


def gpt_block_spec(config: TransformerConfig, vp_stage: int | None) -> TransformerBlockSubmodules:
    check_config(config)
    if config.experimental_attention_variant is not None:
        build = compat.find(_VARIANT_SPEC)
        return build(config, vp_stage=vp_stage)
    return gpt_layer_specs.get_gpt_decoder_block_spec(
        config, use_transformer_engine=True, qk_l2_norm=config.qk_l2_norm, vp_stage=vp_stage
    )


def hybrid_stack_spec() -> ModuleSpec:
    kind = "hybrid" if HAS_HYBRID_MODEL else "mamba"
    specs = importlib.import_module(f"megatron.core.models.{kind}.{kind}_layer_specs")
    return getattr(specs, f"{kind}_stack_spec")
