"""Lets the weights in DDP's buffers be cast once a step, by saying when the model's passes run."""

import weakref
from functools import partial
from typing import TYPE_CHECKING

import torch
from megatron.core.distributed import DistributedDataParallel

from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, wrap
from te_backend.fp8 import buffer_guard
from te_backend.layers.backward_hooks import AtEnd, around_backward

if TYPE_CHECKING:
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup

_DDP = "core.distributed.distributed_data_parallel:DistributedDataParallel"


def _ddp_init(
    original: Original, ddp: DistributedDataParallel, *args: object, **kwargs: object
) -> None:
    original(ddp, *args, **kwargs)
    for buffer in (*vars(ddp)["buffers"], *ddp.expert_parallel_buffers):
        if buffer.param_data is not None:
            buffer_guard.guard(buffer.param_data, partial(_is_gathering, weakref.ref(ddp)))


def groups_being_gathered(ddp: DistributedDataParallel) -> list["_ParamAndGradBucketGroup"]:
    groups = (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)
    return [group for group in groups if group.param_gather_handle is not None]


def _is_gathering(reference: "weakref.ref[DistributedDataParallel]") -> bool:
    return (ddp := reference()) is not None and bool(groups_being_gathered(ddp))


def _forward(original: Original, *args: object, **kwargs: object) -> object:
    if not torch.is_grad_enabled():
        return original(*args, **kwargs)
    outputs = _guarded(original, *args, **kwargs)
    around_backward(outputs, _begin_backward)
    return outputs


def _begin_backward() -> AtEnd:
    buffer_guard.begin_pass()
    return buffer_guard.end_pass


def _guarded(original: Original, *args: object, **kwargs: object) -> object:
    with buffer_guard.guarded_pass():
        return original(*args, **kwargs)


FEATURE = Feature(
    "casting weights once a step under the distributed optimizer",
    [
        Patch(
            f"{_DDP}.__init__",
            wrap(_ddp_init),
            "a collective writes its buffers without raising a version counter",
        ),
        Patch(
            f"{_DDP}.forward",
            wrap(_forward),
            "what touches the buffers between passes has probably written them",
        ),
        Patch(
            "core.models.common.model_chunk_schedule_plan:TransformerModelChunkSchedulePlan.run",
            wrap(_guarded),
            "the combined 1F1B schedule runs its passes without DDP's `forward`",
            if_missing=IfMissing.SKIP,
        ),
    ],
    only_adds_speed=True,
)
