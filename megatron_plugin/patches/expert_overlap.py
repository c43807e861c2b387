"""The schedule that overlaps the experts' all-to-all, and `delay_wgrad_compute` under it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from megatron_plugin.modules.experts import keeps_only_fp8
from megatron_plugin.patches.targets import LAYER_PLAN
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Feature, Original, Patch, wrap
from te_backend.layers.owner import CoreOwner

if TYPE_CHECKING:
    from megatron.core.models.common.model_chunk_schedule_plan import TransformerLayerSchedulePlan
    from megatron.core.pipeline_parallel.utils import ScheduleNode


def _layer_plan_init(
    original: Original,
    plan: "TransformerLayerSchedulePlan",
    layer: MegatronModule,
    *args: object,
    **kwargs: object,
) -> None:
    original(plan, layer, *args, **kwargs)
    inner = getattr(layer, "mtp_model_layer", None) or getattr(layer, "transformer_layer", layer)
    moe = getattr(inner, "mlp", None)
    if isinstance(moe, MoELayer) and _gets_rows_uncopied(moe) and not keeps_only_fp8(moe.experts):
        cast("ScheduleNode", plan.mlp).free_input = False


def _gets_rows_uncopied(moe: MoELayer) -> bool:
    if moe.config.moe_token_dispatcher_type == "flex":
        return not moe.config.moe_flex_dispatcher_backend.startswith("deepep")
    return moe.num_local_experts == 1


def _make_ddp_hook(
    original: Original, ddp: DistributedDataParallel, param: nn.Parameter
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


OVERLAP_FEATURE = Feature(
    "overlap_moe_expert_parallel_comm",
    [
        Patch(
            f"{LAYER_PLAN}.__init__",
            wrap(_layer_plan_init),
            "it empties the experts' input, which backward reads unless it has an FP8 copy",
            when=compat.schedule_empties_inputs(),
        )
    ],
    is_configured=lambda config: config.overlap_moe_expert_parallel_comm,
)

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
