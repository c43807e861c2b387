"""Checkpoints under torch's FSDP2, where Megatron loads tensors in place and nothing else."""

import inspect
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.utils import unwrap_model
from torch import nn
from torch.distributed.tensor import DTensor

from megatron_plugin.runtime.patching import Original
from te_backend.fp8 import saved_state

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

_loaded: ContextVar[dict[str, Any] | None] = ContextVar("loaded_checkpoint", default=None)


def load_checkpoint(
    original: Original,
    ddp_model: list[nn.Module],
    optimizer: "MegatronOptimizer | None",
    *args: object,
    **kwargs: object,
) -> object:
    """Also restores the amax histories, and Adam's step count along with its moments."""
    if not kwargs.get("skip_load_to_model_and_opt"):
        return original(ddp_model, optimizer, *args, **kwargs)
    state: dict[str, Any] = {}
    token = _loaded.set(state)
    try:
        result = original(ddp_model, optimizer, *args, **kwargs)
    finally:
        _loaded.reset(token)
    weights = state.get("model", {})
    if histories := {key: x for key, x in weights.items() if saved_state.version_of(key)}:
        unwrap_model(ddp_model[0]).load_state_dict(histories, strict=False)
    if optimizer is not None and state.get("optimizer"):
        parts = getattr(optimizer, "chained_optimizers", [optimizer])
        for number, part in enumerate(parts):
            saved = state["optimizer"][number] if len(parts) > 1 else state["optimizer"]
            groups = saved.get("optimizer", saved)["param_groups"]
            for own, group in zip(part.param_groups, groups, strict=True):
                own.update({"step": group["step"]} if "step" in group else {})
    return result


def load_base(original: Original, *args: object, **kwargs: Any) -> object:
    """The result holds all that is not a tensor, so the step count even under `--finetune`."""
    asked_for = [*(kwargs.get("sharded_state_dict") or ())]
    result = original(*args, **kwargs)
    if (state := _loaded.get()) is not None:
        state.clear()  # An earlier call only looks at what the checkpoint holds.
        state.update({key: x for key, x in (result[0] or {}).items() if key in asked_for})
    return result


def shard_experts(
    original: Original, experts: nn.Module, *args: object, **kwargs: object
) -> ShardedStateDict:
    shards = original(experts, *args, **kwargs)
    given = inspect.signature(original).bind(experts, *args, **kwargs).arguments
    for name, weight in experts.named_parameters():
        shard = shards.get(given.get("prefix", "") + name)  # An adapter renames what it wraps.
        if shard and isinstance(weight, DTensor) and hasattr(weight, "is_torch_fsdp2_param"):
            shard.replica_id = (*shard.replica_id[:2], 0)
    return shards
