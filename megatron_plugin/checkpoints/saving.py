"""Where a layer's amax histories go in a checkpoint, and what must be done before a save."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, TypeGuard, cast

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group
from megatron.core.utils import get_pg_rank, get_pg_size
from torch.distributed import ProcessGroup
from torch.utils.weak import WeakIdKeyDictionary

from megatron_plugin.config.recipe import recipe_of
from megatron_plugin.runtime import patching
from megatron_plugin.runtime.patching import Original
from te_backend import DelayedScaling
from te_backend.fp8 import saved_state
from te_backend.fp8.delayed import AmaxHistory, share_recorded
from te_backend.layers.core import LinearCore
from te_backend.layers.owner import CoreOwner
from te_backend.optimizer import FusedAdam

# The live histories behind each shard's data. Megatron copies and pickles the shards themselves.
_sources = WeakIdKeyDictionary()
_STARTS_AT_ZERO = (FusedAdam, torch.optim.SGD)


class Layer(Protocol):
    config: TransformerConfig
    core: LinearCore
    tp_group: ProcessGroup | None


def shard_histories(
    layer: Layer,
    prefix: str,
    offsets: Sequence[tuple[int, int, int]],
    metadata: dict[str, object] | None,
    is_expert: bool = False,
    slot: int | None = None,
) -> ShardedStateDict:
    """The layer's part of a sharded state dict. After Megatron's axes for layers and experts comes
    one for copies: a single one, unless the ranks that hold the layer keep different histories.
    `slot` picks an expert of a grouped layer."""
    patching.require("checkpoints")
    histories, config = layer.core.histories, layer.config
    if histories:
        data = saved_state.pack(histories, slot or 0)
    elif (
        offsets and config.first_last_layers_bf16 and isinstance(recipe_of(config), DelayedScaling)
    ):
        # A BF16 layer shares its key with FP8 layers, and Megatron allows no hole in a tensor.
        data = torch.zeros(2, 1 + config.fp8_amax_history_len, dtype=torch.float32)
    else:
        return {}
    tp_group, dp_group = layer.tp_group, ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"]
    tp_rank, dp_rank = get_pg_rank(tp_group), get_pg_rank(dp_group)
    if parallel_state.model_parallel_is_initialized() and not config.tp_only_amax_red:
        copy, copies, replica = 0, 1, (0, tp_rank, dp_rank)
    elif is_expert:  # its shards may lie in different amax groups too
        dp_group, shards = parallel_state.get_expert_data_parallel_group(), get_pg_size(tp_group)
        copy, copies = get_pg_rank(dp_group) * shards + tp_rank, get_pg_size(dp_group) * shards
        replica = (0, 0, 0)
    else:
        copy, copies, replica = dp_rank, get_pg_size(dp_group), (0, tp_rank, 0)
    key, axis = prefix + saved_state.KEY, len(offsets)
    _sources[data] = (histories, slot)
    shard = ShardedTensor.from_rank_offsets(
        key, data, *offsets, (axis, copy, copies), replica_id=replica, prepend_axis_num=axis + 1
    )
    return {key: shard}


def save_preprocess(
    original: Original, sharded_state_dict: ShardedStateDict, *args: object, **kwargs: object
) -> object:
    """Every rank comes here in a save, whereas one rank alone may ask for a state dict."""
    values = nested_values(sharded_state_dict)
    share_recorded(dict.fromkeys(h for value in values for h in source_of(value)[0]))
    return original(dict_list_map_outplace(_refresh, sharded_state_dict), *args, **kwargs)


def save_checkpoint(
    original: Original,
    iteration: int,
    model: Sequence[MegatronModule],
    *args: object,
    **kwargs: object,
) -> object:
    layers = (m for chunk in model for m in chunk.modules() if isinstance(m, CoreOwner))
    share_recorded(history for layer in layers for history in layer.core.histories)
    return original(iteration, model, *args, **kwargs)


def shard_optimizer(
    original: Original, wrapper: MegatronOptimizer, *args: object, **kwargs: object
) -> ShardedStateDict:
    """Makes the zeros that the first step would start from."""
    if isinstance(wrapper.optimizer, torch.optim.SGD) and wrapper.init_state_fn is None:
        wrapper.init_state_fn = _make_momenta  # Megatron has none for SGD, yet a load calls it.
    if isinstance(wrapper.optimizer, _STARTS_AT_ZERO) and wrapper.init_state_fn is not None:
        wrapper.init_state_fn(wrapper.optimizer, wrapper.config)
    return original(wrapper, *args, **kwargs)


def _make_momenta(sgd: torch.optim.SGD, config: object) -> None:
    for weight in (x for group in sgd.param_groups if group["momentum"] for x in group["params"]):
        if sgd.state[weight].get("momentum_buffer") is None:
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def source_of(value: object) -> tuple[Sequence[AmaxHistory], int | None]:
    """The histories and the slot that `shard_histories` made this value of, if it did."""
    return _sources[value.data] if _holds_histories(value) else ((), None)


def _holds_histories(value: object) -> TypeGuard[ShardedTensor]:
    return isinstance(value, ShardedTensor) and value.data is not None and value.data in _sources


def _refresh(value: object) -> object:
    if not _holds_histories(value):
        return value
    histories, slot = source_of(value)
    replica = cast(tuple[int, ...], value.replica_id)
    if value.global_shape[-3] > 1:  # Megatron's experts mark all but one rank's as replicas
        replica = (*replica[:2], 0)
    data = saved_state.pack(histories, slot or 0) if histories else value.data
    return replace(value, data=data, replica_id=replica)
