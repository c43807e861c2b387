"""Settings that only choose one of TE's fusions. The model and its checkpoints are the same
without them, and our own blocks fuse that work unasked."""

import torch
from megatron.core.transformer import TransformerConfig

from megatron_plugin.config.validation import uses_backend
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Feature, Original, Patch, wrap

FIELDS = (
    "fused_single_qkv_rope",
    "use_grouped_gemm_for_dense_mlp",
    "use_grouped_gemm_for_shared_expert",
)
_SAVES_FUSED_MLA = (
    "core.transformer.multi_latent_attention:FusedMLASelfAttention.sharded_state_dict"
)


def _config_post_init(original: Original, config: TransformerConfig) -> None:
    original(config)
    if not uses_backend(config):
        return
    fuses_mla = vars(config).get("mla_down_proj_fusion")
    if fuses_mla and not compat.source_has(_SAVES_FUSED_MLA, "layer_norm_"):
        vars(config)["mla_down_proj_fusion"] = False
        notice("mla_down_proj_fusion is turned off: this Megatron would not save the fused norm")
    for name in FIELDS:
        if vars(config).get(name):
            setattr(config, name, False)
            notice(f"{name} is turned off: it only chooses one of TE's fusions")


def _off_under_the_backend(default: bool) -> property:
    @torch.compiler.disable  # Dynamo takes `vars(config)[name]` for the property, and recurses.
    def given(config: TransformerConfig) -> bool:
        return vars(config).get(FIELDS[0], default)

    def get(config: TransformerConfig) -> bool:
        return not uses_backend(config) and given(config)

    return property(get, lambda config, value: vars(config).update({FIELDS[0]: value}))


FEATURE = Feature(
    "TE's fusions",
    [
        Patch(
            "core.transformer.transformer_config:TransformerConfig.__post_init__",
            wrap(_config_post_init),
            "Megatron would build other modules, which call TE's kernels",
        ),
        Patch(
            f"core.transformer.transformer_config:TransformerConfig.{FIELDS[0]}",
            _off_under_the_backend,
            "attention reads it in each pass, so it may be set after the build",
        ),
    ],
    is_configured=lambda config: any(getattr(config, name, False) for name in FIELDS),
)
