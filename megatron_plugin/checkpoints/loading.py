"""Fits a load to the checkpoint at hand, and refuses a bad one before any weight is changed."""

import copy
import inspect
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard, cast

from megatron.core.dist_checkpointing import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    serialization,
)
from megatron.core.dist_checkpointing.dict_utils import (
    dict_list_map_outplace,
    extract_matching_values,
    nested_values,
)
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from megatron_plugin.checkpoints import damage, gated_shards, local_spec
from megatron_plugin.checkpoints.history_reader import read_histories
from megatron_plugin.runtime.patching import Original
from te_backend.fp8 import saved_state
from te_backend.layers.owner import CoreOwner

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

_ABSENT = object()


def load(original: Original, *args: object, **kwargs: object) -> object:
    """Megatron's load writes into the live parameters, so files and histories are checked first."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    folder = str(given["checkpoint_dir"])
    fit = partial(_fit, given["sharded_state_dict"], folder, given["sharded_strategy"])
    # A rank sees only its own layers. Without this flag, the caller may be loading on its own.
    if given["validate_access_integrity"]:
        group = given.get("process_group")
        share = damage.own_share(group)
        damage.on_all_ranks(lambda: damage.check_distributed(Path(folder), share), group)
        given["sharded_state_dict"] = damage.on_all_ranks(fit, group)
    else:
        damage.check_distributed(Path(folder))
        given["sharded_state_dict"] = fit()
    return original(*call.args, **call.kwargs)


def load_part(
    original: Original, checkpoint_dir: str | Path, *args: object, **kwargs: object
) -> object:
    """These reads change nothing and need few of the files, so only a failure is looked into."""
    try:
        return original(checkpoint_dir, *args, **kwargs)
    except (Exception, CheckpointException):
        damage.check_distributed(Path(checkpoint_dir))
        raise


def _fit(
    request: ShardedStateDict, folder: str, strategy: "TorchDistLoadShardedStrategy"
) -> ShardedStateDict:
    request = gated_shards.fit(request, folder)
    shards = list(filter(_is_history, nested_values(request)))
    has_our_layers = bool(shards) or any(map(_is_empty_extra_state, nested_values(request)))
    local_spec.check_optimizer(request, folder, has_our_layers)
    if not has_our_layers:
        return request
    stored = serialization.load_sharded_metadata(folder, strategy)
    states = dict(zip(map(id, shards), read_histories(shards, stored, folder), strict=True))

    def fit(value: object) -> object:
        if id(value) in states:
            state = states[id(value)]
            return _ABSENT if state is None else LocalNonpersistentObject(state)
        if _is_empty_extra_state(value) and value.unique_key not in stored:
            return LocalNonpersistentObject(value.data)  # the local spec's norms have none
        if isinstance(value, ShardedTensor) and value.key not in stored:
            alias = local_spec.key_of(value.key)
            return replace(value, key=alias) if alias in stored else value
        return value

    fitted = dict_list_map_outplace(fit, request)
    present, _ = extract_matching_values(fitted, lambda value: value is not _ABSENT)
    return cast(ShardedStateDict, present)


def _is_history(value: object) -> bool:
    """`load_plain_tensors` asks for whole tensors, which have no axes prepended."""
    if not isinstance(value, ShardedTensor):
        return False
    return value.prepend_axis_num > 0 and saved_state.version_of(value.key) == saved_state.VERSION


def _is_empty_extra_state(value: object) -> TypeGuard[ShardedObject]:
    if not (isinstance(value, ShardedObject) and value.key.endswith("_extra_state")):
        return False
    return isinstance(value.data, Tensor) and value.data.numel() == 0


def mismatched_keys(
    original: Original, *args: object, **kwargs: object
) -> tuple[set[str], set[str]]:
    unread, lacking = original(*args, **kwargs)
    return {key for key in unread if saved_state.version_of(key) is None}, lacking


def load_state_dict(
    original: Original,
    model: MegatronModule,
    state_dict: dict[str, object],
    *args: object,
    **kwargs: object,
) -> object:
    """torch loads layer by layer, so all of them are checked first."""
    layers = {
        place: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, CoreOwner)
        for saved in (name, name.removesuffix(".to_wrap"))  # as Megatron-Bridge's adapters save it
        for place in module._history_prefixes(f"{saved}." if saved else "")
    }
    state_dict = copy.copy(state_dict)
    parts: dict[str, dict[str, object]] = defaultdict(dict)
    for key, value in list(state_dict.items()):
        prefix = key[: key.rfind(".") + 1]
        if prefix in layers:
            parts[prefix][key] = value
        elif saved_state.version_of(key) is not None:  # of an FP8 head that this model lacks
            del state_dict[key]
    for prefix, part in parts.items():
        if layers[prefix].core.histories:
            layers[prefix]._saved_histories(part, prefix)
    return original(model, state_dict, *args, **kwargs)
