"""The one down-projection of `mla_down_proj_fusion`, stored as the two that it replaces."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedTensor
from megatron.core.dist_checkpointing.mapping import (
    ReplicaId,
    ShardedStateDict,
    ShardedTensorFactory,
)
from torch import Tensor

from megatron_plugin.checkpoints.saving import Layer, shard_histories
from megatron_plugin.runtime.patching import Original
from te_backend.fp8 import saved_state
from te_backend.layers.owner import CoreOwner

if TYPE_CHECKING:
    from megatron.core.transformer.multi_latent_attention import FusedMLASelfAttention

_WHOLE, _HALVES = "linear_qkv_down_proj.", ("linear_q_down_proj.", "linear_kv_down_proj.")


def shard(
    original: Original,
    attention: "FusedMLASelfAttention",
    prefix: str = "",
    sharded_offsets: tuple[tuple[int, int, int], ...] = (),
    metadata: dict[str, object] | None = None,
) -> ShardedStateDict:
    shards = original(attention, prefix, sharded_offsets, metadata)
    layer = attention.linear_qkv_down_proj
    if not isinstance(layer, CoreOwner):
        return shards
    # Megatron joins what these two keys load. The first loads it all.
    first, second = (f"{prefix}{half}weight" for half in _HALVES)
    weight = cast(Tensor, layer.weight)
    shards[first] = _in_halves(weight, shards[first], shards[second])
    nothing = torch.empty(0, weight.shape[1], dtype=weight.dtype, device=weight.device)
    shards[second] = LocalNonpersistentObject(nothing)
    # TE's histories are stored under the queries' half too.
    stored = shard_histories(cast(Layer, layer), prefix + _HALVES[0], sharded_offsets, metadata)
    if stored:
        (shards[prefix + _WHOLE + saved_state.KEY],) = stored.values()
    return shards


def _in_halves(weight: Tensor, *halves: ShardedTensor) -> ShardedTensorFactory:
    """Optimizers store their state through it as well."""

    def build(key: str, data: Tensor, replica_id: ReplicaId, *_: object) -> list[ShardedTensor]:
        start = key.removesuffix(f"{_HALVES[0]}weight")
        pieces = data.detach().split([half.local_shape[0] for half in halves])
        return [
            replace(half, key=f"{start}{name}weight", data=x, dtype=x.dtype, replica_id=replica_id)
            for half, name, x in zip(halves, _HALVES, pieces, strict=True)
        ]

    # Megatron takes a list of pieces, as from its own factories, though it declares a dict.
    return ShardedTensorFactory(halves[0].key, weight, build, torch.cat, halves[0].replica_id)  # type: ignore[arg-type]


def load(
    original: Original,
    attention: "FusedMLASelfAttention",
    state_dict: dict[str, object],
    prefix: str,
    *args: object,
    **kwargs: object,
) -> None:
    for half in _HALVES:
        if (key := f"{prefix}{half}_extra_state") in state_dict:
            state_dict.setdefault(f"{prefix}{_WHOLE}_extra_state", state_dict.pop(key))
    original(attention, state_dict, prefix, *args, **kwargs)
