"""The audio encoders that Megatron has taken over from NeMo."""

from typing import TYPE_CHECKING

from torch import nn

from megatron_plugin.modules.audio_attention import AudioAttention
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Feature, Patch, replace_with, when_used

if TYPE_CHECKING:
    from megatron.core.models.audio.nemo_rope_transformer_encoder import MultiHeadAttention


def _resolve_attn_impl(impl: str) -> str:
    return "te" if impl == "auto" else impl


def _packed_attention(layer: "MultiHeadAttention") -> nn.Module:
    return AudioAttention(layer.n_heads, layer.head_dim).train(layer.training)


_ENCODER = "core.models.audio.nemo_transformer_encoder"
_ROPE_ENCODER = "core.models.audio.nemo_rope_transformer_encoder"
_IMPORTS_TE = "it imports TE's own attention"

FEATURE = Feature(
    "audio encoders",
    [
        Patch(
            f"{_ENCODER}:_resolve_attn_impl",
            replace_with(_resolve_attn_impl),
            "without TE it picks an attention that cannot pack sequences",
            when=compat.has_module(_ENCODER),
        ),
        Patch(
            f"{_ENCODER}:_get_te_dot_product_attention",
            replace_with(lambda: AudioAttention),
            _IMPORTS_TE,
            when=compat.has_module(_ENCODER),
        ),
        Patch(
            f"{_ROPE_ENCODER}:MultiHeadAttention._packed_te_attention",
            replace_with(_packed_attention),
            _IMPORTS_TE,
            when=compat.has_module(_ROPE_ENCODER),
        ),
    ],
    is_configured=when_used,
    owned_modules=("core.models.audio.",),
)
