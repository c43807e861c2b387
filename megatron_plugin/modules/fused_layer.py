"""The short path through Megatron's `TransformerLayer`, where that is built from our layers.

Anything out of the ordinary goes Megatron's own way, through the same layers and to the same bits.
"""

from typing import Any, cast

from megatron.core.fusions import fused_bias_dropout
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import attention as megatron_attention
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules import fused_mla, fused_mlp, fused_moe
from megatron_plugin.modules.attention import TEDotProductAttention
from megatron_plugin.modules.fused_lora import base_of, can_join_block, lora_of, wait_for_layer
from megatron_plugin.modules.fusion import (
    can_fuse_now,
    is_patched,
    is_stock,
    is_unmodified,
    is_watched,
    wait_for_parameters,
)
from megatron_plugin.modules.linear import TELayerNormColumnParallelLinear, TERowParallelLinear
from megatron_plugin.modules.norm import LayerNorm, RMSNorm
from megatron_plugin.modules.rope import has_kernel, layer_rotation
from megatron_plugin.runtime import compat
from te_backend.layers.dense import fused_blocks
from te_backend.layers.dense.dropout import linear_dropout_add

KNOWN_KEYWORDS = {"attention_mask", "rotary_pos_emb", "padding_mask", "packed_seq_params"}
_MLP_KEYWORDS = [
    name
    for name in ("padding_mask", "packed_seq_params")
    if compat.accepts(TransformerLayer._forward_mlp, name)
]


def can_fuse(layer: TransformerLayer, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
    """`kwargs` are the other arguments of its `forward`."""
    config, children = layer.config, layer._modules
    is_latent = type(children.get("self_attention")) in fused_mla.KINDS
    return (
        can_fuse_now(config)
        and "layer" not in EDITED
        and type(layer) is TransformerLayer
        and (_can_call_latent if is_latent else _can_join_attention)(layer, hidden_states, kwargs)
        and {key for key, value in kwargs.items() if value is not None} <= KNOWN_KEYWORDS
        and not is_patched(layer)
        and is_unmodified(children.get("pre_cross_attn_layernorm"), IdentityOp)
        and is_unmodified(children.get("cross_attention"), IdentityOp)
        and type(children.get("cross_attn_bda")) is IdentityFuncOp
        and layer.self_attn_bda is get_bias_dropout_add
        and getattr(config, "wide_residual", None) is None
    )


def forward(layer: TransformerLayer, x: Tensor, kwargs: dict[str, Any]) -> tuple[object, None]:
    attention: Any = layer.self_attention
    dropout = _fused_dropout(layer)
    if type(attention) in fused_mla.KINDS:
        norm, residual = cast(RMSNorm, layer.input_layernorm), x
        if type(norm) is not IdentityOp:
            wait_for_parameters(norm)
            x, residual = fused_blocks.residual_norm(norm, x)
        mask, packed = kwargs.get("attention_mask"), kwargs.get("packed_seq_params")
        branch, bias = attention(x, attention_mask=mask, packed_seq_params=packed)
    else:
        x, residual = _attend(layer, attention, x, kwargs)
        last = attention.linear_proj
        if dropout and is_unmodified(last, TERowParallelLinear) and x.dtype == last.weight.dtype:
            wait_for_parameters(last)
            x = linear_dropout_add(last, x, residual, dropout, last.skip_bias_add)
            return _second_half(layer, x, dropout, kwargs), None
        branch, bias = last(x)
    if _is_plain_sum(layer, residual, branch, bias):
        if bias is None and _can_join_dense_mlp(layer, mlp := cast(MLP, layer.mlp)):
            return fused_mlp.fused(mlp, residual, branch), None
        if fused_moe.can_fuse(layer, kwargs) and _calls_mlp_plainly(layer):
            branch = branch if bias is None else branch + bias
            return fused_moe.forward(layer, residual, branch, kwargs), None
    add = layer.self_attn_bda(layer.training, layer.config.bias_dropout_fusion)
    x = add((branch, bias), residual, layer.hidden_dropout)
    return _second_half(layer, x, dropout, kwargs), None


def _attend(
    layer: TransformerLayer, attention: Any, x: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The input of attention's last projection, and the residual."""
    config, projection = layer.config, attention.linear_qkv
    qkv_layer: TELayerNormColumnParallelLinear = base_of(projection)
    angles, packed = kwargs.get("rotary_pos_emb"), kwargs.get("packed_seq_params")
    if (
        isinstance(config.no_rope_freq, list | tuple)
        and config.no_rope_freq[layer.layer_number - 1]
    ):
        angles = None
    tokens = x.shape[0] * qkv_layer.core.gathered_shards
    rotation = None if angles is None else layer_rotation(attention, tokens, angles, packed)
    groups = attention.num_query_groups_per_partition
    queries = attention.num_attention_heads_per_partition // groups
    heads = fused_blocks.Heads(groups, queries, attention.hidden_size_per_attention_head)
    qk_norms = _qk_norms(attention)

    wait_for_layer(projection, *qk_norms)
    lora = lora_of(projection)
    *qkv, residual = fused_blocks.project_qkv(qkv_layer, x, heads, rotation, qk_norms, lora)
    context = attention.core_attention(
        *qkv,
        kwargs.get("attention_mask"),
        attn_mask_type=attention.attn_mask_type,
        packed_seq_params=packed,
    )
    return context, residual


def _second_half(
    layer: TransformerLayer, x: Tensor, dropout: float, kwargs: dict[str, Any]
) -> object:
    if dropout and _can_fuse_mlp(layer, mlp := cast(MLP, layer.mlp)):
        return fused_mlp.fused(mlp, x, dropout=dropout)
    return layer._forward_mlp(x, **{name: kwargs.get(name) for name in _MLP_KEYWORDS})


def _can_call_latent(layer: TransformerLayer, x: Tensor, kwargs: dict[str, Any]) -> bool:
    """Latent attention is called as a module, so only the residual adds around it are fused."""
    norm: Any = layer.input_layernorm
    is_ours = is_unmodified(norm, RMSNorm) or is_unmodified(norm, LayerNorm)
    return (
        is_unmodified(layer.self_attention, type(layer.self_attention))
        and (x.dtype == norm.weight.dtype if is_ours else is_unmodified(norm, IdentityOp))
        and not layer.recompute_input_layernorm
        and kwargs.get("rotary_pos_emb") is None
    )


def _can_join_attention(layer: TransformerLayer, x: Tensor, kwargs: dict[str, Any]) -> bool:
    children, angles = layer._modules, kwargs.get("rotary_pos_emb")
    attention: Any = children.get("self_attention")
    is_packed = kwargs.get("packed_seq_params") is not None
    return (
        is_unmodified(attention, SelfAttention)
        and _can_fuse_attention(attention, x)
        and is_unmodified(children.get("input_layernorm"), IdentityOp)
        and (angles is None or (layer.config.apply_rope_fusion and has_kernel(angles)))
        # Hooks expect packed sequences without a batch axis, which the block keeps.
        and not (is_packed and is_watched(attention.core_attention))
    )


def _can_fuse_attention(attention: SelfAttention, x: Tensor) -> bool:
    """Whether it is plain self-attention on our layers."""
    projection: Any = attention.linear_qkv
    if not can_join_block(projection, TELayerNormColumnParallelLinear):
        return False
    config, qkv = attention.config, base_of(projection)
    return (
        type(attention.core_attention) is TEDotProductAttention
        and all(
            is_unmodified(norm, RMSNorm) or is_unmodified(norm, LayerNorm)
            for norm in _qk_norms(attention)
        )
        and is_stock(megatron_attention, "apply_rotary_pos_emb")
        and x.dtype == qkv.weight.dtype
        and config.num_query_groups >= attention.world_size
        and not (
            qkv.skip_bias_add
            or attention.checkpoint_core_attention
            or config.attention_output_gate
            or config.mrope_section is not None
            or config.test_mode
        )
    )


def _fused_dropout(layer: TransformerLayer) -> float:
    """The probability, if bias-dropout-add would come to our kernel, and otherwise zero."""
    is_ours = (
        layer.training
        and layer.config.bias_dropout_fusion
        and 0 < layer.hidden_dropout <= 1
        and has_stock_residual_add()
        and is_stock(fused_bias_dropout, "bias_dropout_add_fused_train")
    )
    return layer.hidden_dropout if is_ours else 0.0


def _can_join_dense_mlp(layer: TransformerLayer, mlp: MLP) -> bool:
    """Whether both residual adds can join the MLP's block."""
    return (
        not layer.is_moe_layer
        and _can_fuse_mlp(layer, mlp)
        and not fused_mlp.layers_of(mlp)[1].te_return_bias
    )


def _is_plain_sum(
    layer: TransformerLayer, residual: Tensor, branch: Tensor, bias: Tensor | None
) -> bool:
    """Whether Megatron would just add them in turn. Its compiled function rounds only once."""
    is_compiled = layer.config.bias_dropout_fusion
    fused = "bias_dropout_add_fused_train" if layer.training else "bias_dropout_add_fused_inference"
    return (
        not (layer.training and layer.hidden_dropout)
        and (branch.shape, branch.dtype) == (residual.shape, residual.dtype)
        and (bias is None or (bias.dtype == branch.dtype and not is_compiled))
        and is_stock(fused_bias_dropout, fused if is_compiled else "bias_dropout_add_unfused")
    )


def _can_fuse_mlp(layer: TransformerLayer, mlp: MLP) -> bool:
    """Whether the MLP's block can stand for all that follows attention's residual add."""
    return (
        _calls_mlp_plainly(layer)
        and is_unmodified(layer.pre_mlp_layernorm, IdentityOp)
        and is_unmodified(mlp, MLP)
        and fused_mlp.can_fuse(mlp)
    )


def _calls_mlp_plainly(layer: TransformerLayer) -> bool:
    return (
        not layer.recompute_mlp
        and getattr(layer.config, "mlp_chunks_for_training", 1) == 1
        and layer.mlp_bda is get_bias_dropout_add
        and has_stock_residual_add()
    )


def has_stock_residual_add() -> bool:
    return is_stock(fused_bias_dropout, "_bias_dropout_add_func")


def _qk_norms(attention: SelfAttention) -> tuple[Any, ...]:
    norms = attention.q_layernorm, attention.k_layernorm
    return () if all(map(_is_absent, norms)) else norms


def _is_absent(norm: object) -> bool:
    return norm is None or is_unmodified(norm, IdentityOp)
