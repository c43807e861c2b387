"""Tells the layers their recipe, and where a step begins and ends. There is no global FP8 state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_plugin.config import options, recipe
from megatron_plugin.modules import config_recipe
from megatron_plugin.patches.targets import BLOCKS, SCHEDULES
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, replace_with, wrap
from te_backend.layers.owner import announce_step, end_step

_step = SimpleNamespace(microbatches=None, is_finalizing=False, was_finalized=False)


def _set_is_first_microbatch(original: Original, model: MegatronModule) -> None:
    original(model)
    announce_step(model, options.selected().async_amax_reduction, _step.microbatches)


def _finalize_model_grads(
    original: Original, model: list[MegatronModule], *args: object, **kwargs: object
) -> None:
    end_step(model)
    _step.is_finalizing = _step.was_finalized = True
    try:
        original(model, *args, **kwargs)
    finally:
        _step.is_finalizing = False


def _finish_grad_sync(
    original: Original, ddp: DistributedDataParallel, *args: object, **kwargs: object
) -> object:
    if not _step.is_finalizing:
        end_step([ddp])
    return original(ddp, *args, **kwargs)


def _schedule(original: Original, *args: object, **kwargs: Any) -> object:
    if kwargs.get("forward_only"):
        return original(*args, **kwargs)
    model = kwargs["model"]
    with scheduled_step(model if isinstance(model, list) else [model], kwargs["num_microbatches"]):
        return original(*args, **kwargs)


@contextmanager
def scheduled_step(models: list[MegatronModule], microbatches: int) -> Iterator[None]:
    """Surrounds all the passes of one training step."""
    _step.microbatches, _step.was_finalized = microbatches, False
    try:
        yield
    finally:
        _step.microbatches = None
    if not _step.was_finalized:
        end_step(models)


def _block_init(
    original: Original, block: TransformerBlock, *args: object, **kwargs: object
) -> None:
    original(block, *args, **kwargs)
    for layer in block.layers:
        number = getattr(layer, "layer_number", None)
        config_recipe.follow(layer, block.config, None if number is None else number - 1)


def _without_fp8(config: TransformerConfig, is_init: bool = False) -> AbstractContextManager[None]:
    return recipe.building_bf16_layers() if is_init else recipe.without_fp8_passes()


_DATA_PARALLEL = (
    "core.distributed.distributed_data_parallel:DistributedDataParallel",
    "core.distributed.torch_fully_sharded_data_parallel:TorchFullyShardedDataParallel",
    "core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp:MegatronFSDP",
)

FEATURE = Feature(
    "FP8",
    [
        Patch(
            "core.fp8_utils:get_fp8_context",
            replace_with(recipe.fp8_context),
            "it carries `first_last_layers_bf16` to the layers",
            everywhere=True,
        ),
        Patch(
            "core.fp8_utils:get_fp8_disabled_context",
            replace_with(_without_fp8),
            "layers that a model keeps out of FP8 would compute in it",
            everywhere=True,
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            "core.transformer.module:MegatronModule.set_is_first_microbatch",
            wrap(_set_is_first_microbatch),
            "it is the one point in a step that every rank passes",
        ),
        Patch(
            "core.distributed.finalize_model_grads:finalize_model_grads",
            wrap(_finalize_model_grads),
            "a rank that scores between two steps needs the next scales, without a collective",
            everywhere=True,
        ),
        *(
            Patch(
                f"{ddp}.finish_grad_sync",
                wrap(_finish_grad_sync),
                "a loop may call it in place of `finalize_model_grads`",
                if_missing=IfMissing.SKIP,
            )
            for ddp in _DATA_PARALLEL
        ),
        *(
            Patch(
                schedule,
                wrap(_schedule, reads=["model", "num_microbatches", "forward_only"]),
                "it ends a step, even if it is given no `finalize_model_grads`",
                everywhere=True,
            )
            for schedule in SCHEDULES
        ),
        *(
            Patch(
                f"{block}.__init__",
                wrap(_block_init),
                "its config decides the recipe of all its layers, on every pass",
            )
            for block in BLOCKS
        ),
    ],
    is_configured=lambda config: config.fp8,
)
