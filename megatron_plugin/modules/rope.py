"""Rotary embeddings under `apply_rope_fusion`."""

import copy
import inspect
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from megatron_plugin.modules.packed_sequences import packing
from megatron_plugin.runtime.patching import Original
from te_backend.attention.snapshots import require
from te_backend.layers.dense.functions import RopeFunction
from te_backend.ops.rope import Rotation
from te_backend.parallel.collectives import group_size
from te_backend.parallel.context.zigzag import Zigzag

NO_KERNEL = ("mla_rotary_interleaved", "inverse")


def rotate(t: Tensor, freqs: Tensor, interleaved: bool = False, **_: Any) -> Tensor:
    return RopeFunction.apply(Rotation(freqs.float().contiguous(), interleaved), t)


def has_kernel(angles: object) -> bool:
    """The kernel takes one table for the whole batch, and gives it no gradient."""
    return isinstance(angles, Tensor) and angles.shape[1] == 1 and not angles.requires_grad


def with_our_kernel(original: Original) -> Original:
    """Megatron's `apply_rotary_pos_emb`, with YaRN and packed sequences fused too."""
    signature = inspect.signature(original)

    def apply(t: Tensor, freqs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = signature.bind(t, freqs, *args, **kwargs).arguments
        config, slots = given["config"], given.get("cu_seqlens")
        is_mla = (
            given.get("mla_rotary_interleaved", False) is None and config.multi_latent_attention
        )
        if not config.apply_rope_fusion or is_mla or any(map(given.get, NO_KERNEL)):
            return original(t, freqs, *args, **kwargs)
        if not has_kernel(freqs):
            given["config"] = copy.copy(config)
            given["config"].apply_rope_fusion = False
            return original(**given)
        if slots is not None:
            group = given.get("cp_group") or parallel_state.get_context_parallel_group()
            freqs = _packed_angles(freqs, len(t), slots, given.get("max_seqlen"), group)
        angles = freqs.float().contiguous()
        rotation = Rotation(angles, config.rotary_interleaved, given.get("mscale", 1.0))
        return RopeFunction.apply(rotation, t if t.dim() == 4 else t[:, None]).view(t.shape)

    return apply


def layer_rotation(attention: Any, x: Tensor, angles: Tensor, packed: Any) -> Rotation:
    """What Megatron's attention would apply, for the fused block whose input is `x`."""
    config = attention.config
    if packed is not None and packed.qkv_format == "thd":
        slots = (
            packed.cu_seqlens_q
            if packed.cu_seqlens_q_padded is None
            else packed.cu_seqlens_q_padded
        )
        tokens = len(x) * (attention.world_size if config.sequence_parallel else 1)
        angles = _packed_angles(
            angles, tokens, slots, packed.max_seqlen_q, attention.pg_collection.cp
        )
    return Rotation(angles, config.rotary_interleaved, attention._yarn_concentration_factor)


def _packed_angles(
    table: Tensor, tokens: int, slots: Tensor, longest: int | None, group: Any
) -> Tensor:
    """As in Megatron, a table longer than any sequence has a row for each packed token."""
    ranks, sequences = group_size(group), packing(slots)
    runs_on = len(table) == tokens * ranks if longest is None else len(table) > longest
    runs_on &= len(table) >= tokens * ranks
    rank = group.rank() if ranks > 1 else 0

    def rows() -> Tensor:
        layout = Zigzag.of(slots.new_empty(tokens, 0), ranks, sequences)
        if not runs_on and (longest is None or len(table) < longest):
            require(
                (slots.diff() <= len(table)).all(),
                f"a packed sequence is longer than the table of {len(table)} rotary angles",
            )
        # Only tokens that follow the last slot can lie beyond the table.
        return layout.positions(rank)[0 if runs_on else 1].clamp(max=len(table) - 1)

    key = ("angles", tokens, ranks, rank, runs_on, len(table))
    return table[sequences.memoize(key, rows)]
