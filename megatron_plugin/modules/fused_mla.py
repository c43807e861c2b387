"""The short path to multi-latent attention's queries, keys and values.

Each up-projection is one autograd node with its RoPE. Anything out of the ordinary goes Megatron's
own way, through the same kernels and to the same bits.
"""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import multi_latent_attention as megatron_mla
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules import latent_rope
from megatron_plugin.modules.fusion import (
    can_fuse_now,
    is_patched,
    is_unmodified,
    wait_for_parameters,
)
from megatron_plugin.modules.linear import (
    TEColumnParallelLinear,
    TELayerNormColumnParallelLinear,
    TELinear,
)
from te_backend.layers.dense.latent_heads import project_keys, project_queries
from te_backend.ops.latent_rope import LatentRotation

# `mla_down_proj_fusion` builds this subclass, with the input's norm in its one down-projection.
ONE_DOWN_PROJECTION = getattr(megatron_mla, "FusedMLASelfAttention", None)
KINDS = tuple(filter(None, (MLASelfAttention, ONE_DOWN_PROJECTION)))


def can_fuse(attention: MLASelfAttention, x: Tensor, packed: PackedSeqParams | None) -> bool:
    config = attention.config
    return (
        can_fuse_now(config)
        and "latent attention" not in EDITED
        and type(attention) in KINDS
        and not is_patched(attention)
        and config.apply_rope_fusion
        and config.rope_type == "yarn"
        and megatron_mla.fused_apply_mla_rope_for_q is latent_rope.rotate_queries
        and megatron_mla.fused_apply_mla_rope_for_kv is latent_rope.split_keys
        and x.dim() == 3
        and (packed is None or _is_plainly_packed(packed, x))
        and _has_whole_latents(attention)
        and all(_can_fuse_projection(layer, x) for layer in _up_projections(attention))
    )


def project(
    attention: MLASelfAttention, x: Tensor, packed: PackedSeqParams | None
) -> tuple[Tensor, ...]:
    """What `get_query_key_value_tensors` returns: query, key, value, and the two latents."""
    config, embedding = attention.config, attention.rotary_pos_emb
    # The ignored errors here and below are in Megatron's annotations; it makes the same calls.
    positions = embedding.get_rotary_seq_len(None, None, x, config, packed)  # type: ignore[arg-type]
    tables = embedding.get_cached_cos_sin(positions, dtype=x.dtype, packed_seq=packed is not None)
    q_latent, kv_latent, shared = _latents(attention, x, is_packed=packed is not None)

    def up(q_latent: Tensor, kv_latent: Tensor, shared: Tensor) -> tuple[Tensor, ...]:
        if packed is None:
            return _heads(attention, LatentRotation(*tables), None, q_latent, kv_latent, shared)
        slots = packed.cu_seqlens_q_padded
        slots = packed.cu_seqlens_q if slots is None else slots
        inputs = (latent.unsqueeze(1) for latent in (q_latent, kv_latent, shared))
        heads = _heads(attention, LatentRotation(*tables), slots, *inputs)
        return tuple(part.squeeze(1) for part in heads)

    if not attention.recompute_up_proj:
        return *up(q_latent, kv_latent, shared), q_latent, kv_latent
    checkpoint = tensor_parallel.CheckpointWithoutOutput()
    attention.qkv_up_checkpoint = checkpoint  # type: ignore[assignment]
    return *checkpoint.checkpoint(up, q_latent, kv_latent, shared), q_latent, kv_latent


def _latents(attention: MLASelfAttention, x: Tensor, is_packed: bool) -> tuple[Tensor, ...]:
    """Of the queries, and of the keys and values; then the rotary features that the keys share."""
    config, group = attention.config, attention.tp_group
    has_q_latent = config.q_lora_rank is not None
    if type(attention) is ONE_DOWN_PROJECTION:
        q_latent, both = attention._qkv_down_projection(x)
    else:
        q_latent = attention.linear_q_down_proj(x)[0] if has_q_latent else x
        both, _ = attention.linear_kv_down_proj(x)
    kv_latent, shared = both.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], -1)
    if config.sequence_parallel and group.size() > 1:
        shared = megatron_mla.gather_from_sequence_parallel_region(shared, group=group)
    if is_packed:
        q_latent, kv_latent, shared = (part.squeeze(1) for part in (q_latent, kv_latent, shared))
    if has_q_latent:
        q_latent = attention.q_layernorm(q_latent)  # type: ignore[operator]
    return q_latent, attention.kv_layernorm(kv_latent), shared  # type: ignore[operator]


def _heads(
    attention: MLASelfAttention,
    tables: LatentRotation,
    slots: Tensor | None,
    q_latent: Tensor,
    kv_latent: Tensor,
    shared: Tensor,
) -> tuple[Tensor, ...]:
    group, heads = attention.pg_collection.cp, attention.num_attention_heads_per_partition
    q_layer, kv_layer = _up_projections(attention)
    shared = shared.to(kv_layer.weight.dtype).unsqueeze(2)
    rotation = latent_rope.rotation_of(tables, shared, slots, group.rank(), group.size())
    wait_for_parameters(q_layer)
    queries = project_queries(q_layer, q_latent, heads, rotation)
    wait_for_parameters(kv_layer)
    value_dim = attention.config.v_head_dim
    return queries, *project_keys(kv_layer, kv_latent, shared, heads, value_dim, rotation)


def _up_projections(attention: MLASelfAttention) -> tuple[Any, Any]:
    has_q_latent = attention.config.q_lora_rank is not None
    of_queries = attention.linear_q_up_proj if has_q_latent else attention.linear_q_proj  # type: ignore[has-type]
    return of_queries, attention.linear_kv_up_proj


def _can_fuse_projection(layer: nn.Module, x: Tensor) -> bool:
    is_ours = is_unmodified(layer, TEColumnParallelLinear) or (
        is_unmodified(layer, TELayerNormColumnParallelLinear) and not layer.return_layernorm_output
    )
    return is_ours and layer.bias is None and layer.weight.dtype == x.dtype


def _has_whole_latents(attention: MLASelfAttention) -> bool:
    """Megatron gathers those of down-projections that are split over ranks."""
    layers = (attention._modules.get(f"linear_{name}_down_proj") for name in ("q", "kv"))
    return attention.tp_group.size() == 1 or all(
        layer is None or (type(layer) is TELinear and layer._split is None) for layer in layers
    )


def _is_plainly_packed(packed: PackedSeqParams, x: Tensor) -> bool:
    """Releases differ in what they make of a microbatch's own context-parallel group."""
    has_own_group = packed.local_cp_size is not None or packed.cp_group is not None
    return packed.qkv_format == "thd" and x.shape[1] == 1 and not has_own_group
