"""`delay_wgrad_compute`, under the schedule that overlaps the experts' all-to-all."""

from collections.abc import Callable
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.module import MegatronModule

from megatron_plugin.runtime.patching import Feature, Original, Patch, wrap
from te_backend.layers.owner import CoreOwner


def _make_ddp_hook(
    original: Original, ddp: DistributedDataParallel, param: Any
) -> Callable[..., None]:
    hook, delayed = original(ddp, param), getattr(param, "delayed_grads", None)
    if delayed is None or not ddp.ddp_config.overlap_grad_reduce:
        return hook
    buckets = ddp.param_to_bucket_group[param]
    return lambda *_: delayed.then(hook) if buckets.is_last_microbatch else hook()


def _finalize_model_grads(
    original: Original, model: list[MegatronModule], *args: object, **kwargs: object
) -> None:
    for chunk in model:
        if getattr(getattr(chunk, "config", None), "delay_wgrad_compute", False):
            for layer in chunk.modules():
                if isinstance(layer, CoreOwner):
                    layer.core.delayed_grads.compute()
    original(model, *args, **kwargs)


FEATURE = Feature(
    "delay_wgrad_compute",
    [
        Patch(
            "core.distributed.distributed_data_parallel:"
            "DistributedDataParallel._make_backward_post_hook",
            wrap(_make_ddp_hook),
            "it would reduce a gradient that has not been computed",
        ),
        Patch(
            "core.distributed.finalize_model_grads:finalize_model_grads",
            wrap(_finalize_model_grads),
            "a layer for which the schedule calls no `backward_dw` would lose its gradient",
            everywhere=True,
        ),
    ],
    is_configured=lambda config: getattr(config, "delay_wgrad_compute", False),
)
