"""Loads the `fsdp_dtensor` format, which Megatron reads with torch's own planner."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata

from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Original
from te_backend.fp8 import saved_state


class LoadPlanner(DefaultLoadPlanner):
    """Asks only for the amax histories that fit."""

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        _drop_misfits(state_dict, metadata.state_dict_metadata if metadata else {})
        super().set_up_planner(state_dict, metadata, is_coordinator)


def validate_model_load(
    original: Original,
    state_dict_metadata: Mapping[str, Any],
    load_state_dict: dict[str, Any],
    *args: object,
    **kwargs: object,
) -> object:
    """Before a partial load, Megatron would take an absent history for an absent weight."""
    _drop_misfits(load_state_dict, state_dict_metadata)
    return original(state_dict_metadata, load_state_dict, *args, **kwargs)


def _drop_misfits(state_dict: dict[str, Any], metadata: Mapping[str, Any]) -> None:
    """This format stores amax histories by a rank's own experts, and loads them in place, so
    neither their number nor their length can change."""
    model = state_dict.get("model", {})
    asked = _shapes_by_layer({f"model.{key}": value for key, value in model.items()})
    stored = _shapes_by_layer(metadata)
    for layer, shapes in asked.items():
        for key in stored[layer]:
            saved_state.check_version(key)
        if shapes != stored[layer]:
            notice("the checkpoint has no amax history that fits, so a new one starts")
            for key in shapes:
                del model[key.removeprefix("model.")]


def _shapes_by_layer(values: Mapping[str, Any]) -> defaultdict[str, dict[str, object]]:
    """Of tensors or of their metadata. A layer of grouped experts has a key for each."""
    found = defaultdict[str, dict[str, object]](dict)
    for key in filter(saved_state.version_of, values):
        layer, value = re.sub(r"(\.group\d+)?\.[^.]+$", "", key), values[key]
        found[layer][key] = value.shape if isinstance(value, Tensor) else value.size
    return found
