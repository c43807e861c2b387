"""Loads a gated layer's vector that was saved rank by rank, under another tensor-parallel size.

Each rank holds its part of the gate, and then its part of the up projection. Saved as one shard,
these lie in the checkpoint as `gate 0, up 0, gate 1, up 1`, so their order depends on the number
of ranks that saved them. The checkpoint's chunks show that number.
"""

import math
from dataclasses import replace
from typing import cast

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensorFactory
from megatron.core.dist_checkpointing.strategies.torch import _get_filesystem_reader
from torch.distributed.checkpoint import TensorStorageMetadata


class GatedShard(ShardedTensor):
    """The optimizer's shards are copies of the parameter's, and so have this class too."""


def fit(request: ShardedStateDict, folder: str) -> ShardedStateDict:
    if not any(isinstance(value, GatedShard) for value in nested_values(request)):
        return request
    stored = _get_filesystem_reader(folder).read_metadata().state_dict_metadata

    def fit_shard(value: object) -> object:
        if not isinstance(value, GatedShard):
            return value
        saved = stored.get(value.key)
        # Megatron itself reports a tensor that is missing or has another shape.
        if not isinstance(saved, TensorStorageMetadata) or tuple(saved.size) != tuple(
            value.global_shape
        ):
            return value
        return _in_pieces(value, saved_ranks=saved.size[-1] // saved.chunks[0].sizes[-1])

    return cast(ShardedStateDict, dict_list_map_outplace(fit_shard, request))


def _in_pieces(shard: GatedShard, saved_ranks: int) -> ShardedTensor | ShardedTensorFactory:
    length, own_length = shard.global_shape[-1], shard.local_shape[-1]
    saved_half, own_half = length // saved_ranks // 2, own_length // 2
    if saved_half == own_half:
        return shard
    size, first = math.gcd(saved_half, own_half), shard.global_offset[-1] // 2
    starts = [
        row // saved_half * 2 * saved_half + half * saved_half + row % saved_half
        for half in (0, 1)
        for row in range(first, first + own_half, size)
    ]
    assert shard.data is not None and shard.axis_fragmentations is not None
    fragmentations = (*shard.axis_fragmentations[:-1], length // size)

    def build(key: str, data: torch.Tensor, *_: object) -> list[ShardedTensor]:
        return [
            replace(
                shard,
                data=piece,
                local_shape=(size,),
                global_offset=(*shard.global_offset[:-1], start),
                axis_fragmentations=fragmentations,
            )
            for piece, start in zip(data.detach().split(size), starts, strict=True)
        ]

    # Megatron takes a list of pieces, as from its own factories, though it declares a dict.
    return ShardedTensorFactory(shard.key, shard.data, build, torch.cat, shard.replica_id)  # type: ignore[arg-type]
