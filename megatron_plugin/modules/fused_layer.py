"""Megatron's transformer layer, with a short path through the fused blocks."""

from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import attention as megatron_attention
from megatron.core.transformer import transformer_layer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from megatron_plugin.modules.base import is_patched, is_stock, is_unmodified
from megatron_plugin.modules.fused_mlp import MLP, can_fuse_now
from megatron_plugin.modules.linear import NormLinear
from megatron_plugin.modules.norm import LayerNorm, RMSNorm
from megatron_plugin.modules.rope import layer_rotation
from megatron_plugin.runtime import compat
from te_backend.layers.dense import fused_blocks

SHORT_PATH_ARGUMENTS = ("attention_mask", "rotary_pos_emb", "padding_mask", "packed_seq_params")
PASSING_CHILDREN = ("input_layernorm", "pre_cross_attn_layernorm", "cross_attention")


class TransformerLayer(transformer_layer.TransformerLayer):
    """Anything out of the ordinary goes Megatron's own way, through the same layers and to the
    same bits."""

    def forward(self, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        heads = None if args or not self._can_fuse_attention(kwargs) else self._ordinary_heads()
        if heads is None:
            return super().forward(hidden_states, *args, **kwargs)
        config, attention = self.config, self.self_attention

        angles, packed = kwargs.get("rotary_pos_emb"), kwargs.get("packed_seq_params")
        if config.no_rope_freq and config.no_rope_freq[self.layer_number - 1]:
            angles = None
        rotation = (
            None if angles is None else layer_rotation(attention, hidden_states, angles, packed)
        )
        qk_norms = _qk_norms(attention)
        compat.wait_for_parameters(attention.linear_qkv, *qk_norms)
        *qkv, residual = fused_blocks.project_qkv(
            attention.linear_qkv, hidden_states, heads, rotation, qk_norms
        )
        context = attention.core_attention(
            *qkv,
            kwargs.get("attention_mask"),
            attn_mask_type=attention.attn_mask_type,
            packed_seq_params=packed,
        )
        branch, bias = attention.linear_proj(context)

        if bias is None and self._can_fuse_mlp():
            return self.mlp.fused(residual, branch), None
        add = self.self_attn_bda(self.training, config.bias_dropout_fusion)
        hidden_states = add((branch, bias), residual, self.hidden_dropout)
        padding = kwargs.get("padding_mask")
        return self._forward_mlp(
            hidden_states, padding_mask=padding, packed_seq_params=packed
        ), None

    def _ordinary_heads(self) -> fused_blocks.Heads | None:
        """The shape of plain self-attention, or None if the config asks for more than that."""
        config, attention = self.config, self.self_attention
        if (
            attention.checkpoint_core_attention
            or config.num_query_groups < attention.world_size
            or config.attention_output_gate
            or config.mrope_section is not None
            or config.test_mode
            or config.wide_residual is not None
            or self.self_attn_bda is not get_bias_dropout_add
        ):
            return None
        groups = attention.num_query_groups_per_partition
        queries = attention.num_attention_heads_per_partition // groups
        return fused_blocks.Heads(groups, queries, attention.hidden_size_per_attention_head)

    def _can_fuse_attention(self, kwargs: dict[str, Any]) -> bool:
        angles, children = kwargs.get("rotary_pos_emb"), self._modules
        return (
            can_fuse_now(self.config)
            and all(value is None or key in SHORT_PATH_ARGUMENTS for key, value in kwargs.items())
            and (angles is None or (self.config.apply_rope_fusion and isinstance(angles, Tensor)))
            and not is_patched(self)
            and is_stock(megatron_attention, "apply_rotary_pos_emb")
            and all(is_unmodified(children.get(name), IdentityOp) for name in PASSING_CHILDREN)
            and is_unmodified(self.self_attention, SelfAttention)
            and is_unmodified(self.self_attention.linear_qkv, NormLinear)
            and all(map(_can_skip_norm, _qk_norms(self.self_attention)))
        )

    def _can_fuse_mlp(self) -> bool:
        """Whether both residual adds can join the MLP's block."""
        return (
            not (self.training and self.hidden_dropout)
            and not self.recompute_mlp
            and self.config.mlp_chunks_for_training == 1
            and self.mlp_bda is get_bias_dropout_add
            and is_unmodified(self.pre_mlp_layernorm, IdentityOp)
            and is_unmodified(self.mlp, MLP)
            and self.mlp.can_fuse()
            and (self.mlp.linear_fc2.bias is None or not self.mlp.linear_fc2.skip_bias_add)
        )


def _qk_norms(attention: Any) -> tuple[Any, ...]:
    norms = attention.q_layernorm, attention.k_layernorm
    return () if norms == (None, None) else norms


def _can_skip_norm(norm: Any) -> bool:
    return is_unmodified(norm, RMSNorm) or is_unmodified(norm, LayerNorm)
