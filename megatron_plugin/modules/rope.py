"""Rotary embeddings under `apply_rope_fusion`."""

from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import (
    _yarn_get_concentration_factor_from_config as yarn_factor_of,
)
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_plugin.modules.packed_sequences import cp_group_of, packing
from te_backend.attention.snapshots import require
from te_backend.layers.dense.functions import RopeFunction
from te_backend.ops.rope import Rotation
from te_backend.parallel.collectives import group_size
from te_backend.parallel.context.zigzag import Zigzag


def rotate(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False, interleaved: bool = False
) -> Tensor:
    """As Megatron's wrapper of TE's kernel, which ignores `transpose_output_memory` too."""
    return RopeFunction.apply(Rotation(freqs.float().contiguous(), interleaved), t)


def has_kernel(angles: object) -> bool:
    """The kernel takes one table for the whole batch, and gives it no gradient."""
    return isinstance(angles, Tensor) and angles.shape[1] == 1 and not angles.requires_grad


def layer_rotation(
    attention: SelfAttention, tokens: int, angles: Tensor, packed: PackedSeqParams | None
) -> Rotation:
    """What Megatron's attention would apply, for a fused block that has so many positions."""
    config = attention.config
    if packed is not None and packed.qkv_format == "thd":
        slots = (
            packed.cu_seqlens_q
            if packed.cu_seqlens_q_padded is None
            else packed.cu_seqlens_q_padded
        )
        group = cp_group_of(packed, attention.pg_collection.cp)
        angles = packed_angles(angles, tokens, slots, packed.max_seqlen_q, group)
    factor = vars(attention).get("_yarn_concentration_factor") or yarn_factor_of(config)
    return Rotation(angles, config.rotary_interleaved, factor)


def packed_angles(
    table: Tensor, tokens: int, slots: Tensor, longest: int | None, group: ProcessGroup | None
) -> Tensor:
    """As in Megatron, a table longer than any sequence has a row for each packed token."""
    ranks, sequences = group_size(group), packing(slots)
    runs_on = len(table) == tokens * ranks if longest is None else len(table) > longest
    runs_on &= len(table) >= tokens * ranks
    rank = 0 if group is None else group.rank()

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
