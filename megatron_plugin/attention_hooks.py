"""The rows of the hook table that attention needs: RoPE, packed sequences and MLA."""

from types import SimpleNamespace
from typing import Any

from megatron_plugin import packed
from megatron_plugin.modules import linear, rope
from megatron_plugin.modules.attention import CoreAttention
from megatron_plugin.modules.norm import build_norm
from megatron_plugin.patching import BLOCKS, Hook, Original, around, by


def _keep_value_width(original: Original, layer: Any, query: Any, value: Any, packed: Any) -> Any:
    return original(
        layer, query, value, None if type(layer.core_attention) is CoreAttention else packed
    )


def _read_lengths_anew(original: Original, block: Any, *args: Any, **kwargs: Any) -> Any:
    if (params := kwargs.get("packed_seq_params")) is not None:
        packed.forget(params)
    return original(block, *args, **kwargs)


def _keep_input(layer: Any) -> None:
    layer.save_original_input = True


_ROPE = "core.models.common.embeddings.rope_utils"
_MLA = "core.transformer.multi_latent_attention"
_FUSION = "`apply_rope_fusion` is on by default, and wants TE's kernel"
_BY_NAME = "MLA knows its layers by the names of TE's classes"

HOOKS = (
    Hook(f"{_ROPE}:fused_apply_rotary_pos_emb", by(rope.rotate), _FUSION),
    Hook(f"{_ROPE}:apply_rotary_pos_emb", rope.with_our_kernel, _FUSION, everywhere=True),
    Hook(
        "core.transformer.attention:TENorm",
        by(build_norm),
        "it is the QK norm of a spec that names none",
    ),
    Hook(
        "core.utils:tex",
        by(SimpleNamespace(thd_get_partitioned_indices=packed.partitioned_indices)),
        "TE's extension divides packed sequences among context-parallel ranks",
    ),
    *(
        Hook(f"{block}.forward", around(_read_lengths_anew), "its layers share a batch's lengths")
        for block in BLOCKS
    ),
    Hook(f"{_MLA}:TELinear", by(linear.Linear), _BY_NAME),
    Hook(f"{_MLA}:TEColumnParallelLinear", by(linear.ColumnParallelLinear), _BY_NAME),
    Hook(f"{_MLA}:TELayerNormColumnParallelLinear", by(linear.NormLinear), _BY_NAME),
    Hook(f"{_MLA}:QuantizedTensor", lambda kind: kind or (), "without TE, `isinstance` gets None"),
    Hook(f"{_MLA}:set_save_original_input", by(_keep_input), "a recomputed norm calls it"),
    Hook(
        f"{_MLA}:_prepare_mla_core_attention_value",
        around(_keep_value_width),
        "for packed sequences it would pad the values, which our kernels take as they are",
    ),
)
