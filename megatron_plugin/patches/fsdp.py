"""Megatron's FSDP, and its wrapper for torch's FSDP2."""

import copy
import inspect
import os
from argparse import Namespace
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.tensor import DTensor

from megatron_plugin.checkpoints import fsdp2
from megatron_plugin.checkpoints.dtensor_planner import LoadPlanner, validate_model_load
from megatron_plugin.config import fsdp_validation
from megatron_plugin.patches.fp8_params import is_float8tensor
from megatron_plugin.patches.targets import BERT, GPT, HYBRID, T5
from megatron_plugin.patches.te_names import any_version
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Original,
    Patch,
    do_nothing,
    replace_with,
    wrap,
)
from megatron_plugin.runtime.refusal import Refusal, refuse, unsupported
from te_backend.fp8 import saved_state
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_store import Shard, write_shards
from te_backend.layers.owner import CoreOwner

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig


def _init(
    original: Original,
    wrapper: nn.Module,
    config: "TransformerConfig",
    ddp_config: "DistributedDataParallelConfig",
    module: nn.Module,
    *args: object,
    **kwargs: object,
) -> None:
    is_torchs = "Torch" in type(wrapper).__name__
    if is_torchs and any(map(is_float8tensor, module.parameters())):
        raise Refusal(unsupported("fp8_param under torch's FSDP2; turn one off"))
    refuse(fsdp_validation.model_problems(config, is_torchs))
    for layer in module.modules():
        if isinstance(layer, CoreOwner):
            layer.core.caches_weight, layer.core.is_fully_sharded = False, True
    original(wrapper, config, ddp_config, module, *args, **kwargs)
    if is_torchs and (compat.trainer_flag("save") or compat.trainer_flag("load")):
        refuse(fsdp_validation.shard_problems(config, module))


def _defer_only_our_layers(
    original: Original, model: nn.Module, *args: object, **kwargs: object
) -> None:
    """Ours go to the meta device by the config, and keep their `init_method`. Others are small."""
    config = inspect.signature(original).bind(model, *args, **kwargs).arguments["config"]
    if not (config.init_model_with_meta_device and torch.get_default_device().type == "meta"):
        return original(model, *args, **kwargs)
    with torch.device("cpu"):
        original(model, *args, **kwargs)
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.cuda())
    return None


def fp8_get_raw_data(tensor: Fp8Parameter, get_transpose: bool = False) -> Tensor:
    return tensor.store.bytes


def fp8_set_raw_data(tensor: Fp8Parameter, data: Tensor, set_transpose: bool = False) -> None:
    tensor.store.adopt(data)


def fp8_quantize(
    model_params: Sequence[Fp8Parameter],
    main_params: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    data_parallel_group: ProcessGroup,
    fsdp_shard_model_params: Sequence[Sequence[Tensor | None]],
) -> None:
    parts = zip(model_params, main_params, start_offsets, fsdp_shard_model_params, strict=True)
    shards = [
        Shard(weight.store, torch.empty(0) if master is None else master.view(-1), start or 0, into)
        for weight, master, start, (into, _) in parts
    ]
    write_shards(shards, data_parallel_group)


def _scale_first(
    original: Original,
    grad_data: Tensor,
    scaling_factor: float | None,
    ddp_config: "DistributedDataParallelConfig",
    *args: object,
    **kwargs: object,
) -> object:
    ddp_config = copy.copy(ddp_config)
    ddp_config.gradient_reduce_div_fusion = False
    return original(grad_data, scaling_factor, ddp_config, *args, **kwargs)


def _with_many_queues(
    original: Original, args: Namespace, *others: object, **kwargs: object
) -> Namespace:
    if args.use_megatron_fsdp or args.use_torch_fsdp2:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"
    return original(args, *others, **kwargs)


class _MeshOnCpu(DeviceMesh):
    @staticmethod
    def from_group(
        group: ProcessGroup | list[ProcessGroup], device_type: str, *args: Any, **kwargs: Any
    ) -> DeviceMesh:
        return DeviceMesh.from_group(group, "cpu", *args, **kwargs)


def _scale_gradients(original: Original, wrapper: nn.Module, scaling_factor: Tensor) -> None:
    """The factor is for the sum of the ranks' gradients, and FSDP2 has taken their mean."""
    for grad in (weight.grad for weight in wrapper.parameters()):
        if isinstance(grad, DTensor):
            shard = _local_shard(grad)
            shard.copy_(shard.float() * (scaling_factor * grad.device_mesh.size()))


def _reload_masters(original: Original, optimizer: Any, *args: object, **kwargs: object) -> None:
    """The model shows its masters as its parameters, so a load has written those already."""
    if optimizer.ddp_config.use_megatron_fsdp:
        optimizer._copy_main_params_to_model_params()
    else:
        original(optimizer, *args, **kwargs)


def _refresh_cache(original: Original, mixer: nn.Module) -> None:
    """The cache stays stale, so a pass that needs it fills it from the gathered parameters."""
    if not any(isinstance(weight, DTensor) for weight in mixer.parameters(recurse=False)):
        original(mixer)


def _load_state_dict(
    original: Original, adapter: Any, state_dict: dict[str, object], *args: object, **kwargs: object
) -> object:
    """Megatron adds a prefix that suits only its wrapper of 16-bit models. Weights do not suffer,
    since they were loaded in place."""
    if not isinstance(adapter.module.module, Float16Module):
        state_dict = {
            key.removeprefix("module.") if saved_state.version_of(key) else key: value
            for key, value in state_dict.items()
        }
    return original(adapter, state_dict, *args, **kwargs)


def _local_shard(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _adapter_patches(target: str) -> list[Patch]:
    module = target.partition(":")[0]
    return [
        Patch(
            f"{target}.__init__",
            wrap(_init),
            "every rank would keep FP8 copies of all weights whole, which is what FSDP avoids",
        ),
        Patch(
            f"{module}:is_te_min_version",
            replace_with(any_version),
            "it asks for TE's version under `gradient_accumulation_fusion`",
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            f"{module}:DeviceMesh",
            replace_with(_MeshOnCpu),
            "its meshes name the device type",
            when=not torch.cuda.is_available(),
        ),
    ]


def _megatrons_adapter() -> str:
    if compat.has_module(module := "core.distributed.fsdp.mcore_adapter_v1"):
        return f"{module}:FullyShardedDataParallelV1"
    first = "core.distributed.fsdp.mcore_fsdp_adapter:FullyShardedDataParallelV1"
    return first if compat.find(first) else first.removesuffix("V1")


_SOURCE = "core.distributed.fsdp.src.megatron_fsdp"
_RELOAD = "core.optimizer.distrib_optimizer:DistributedOptimizer._copy_model_params_to_main_params"
_MISFIT = "an amax history that is absent or has another shape would fail the whole load"
_IN_PLACE = "a resumed job would lose its amax histories, and Adam's count of steps"

FEATURES = (
    Feature(
        "use_megatron_fsdp",
        [
            *_adapter_patches(_megatrons_adapter()),
            Patch(
                f"{_megatrons_adapter()}.load_state_dict",
                wrap(_load_state_dict),
                "an FP32 model would resume without its amax histories",
            ),
            Patch(
                _RELOAD,
                wrap(_reload_masters),
                "it raises, so no 16-bit job could start from a checkpoint's weights",
                when=compat.source_has(_RELOAD, "does not implement a model-to-main"),
            ),
            Patch(
                "training.checkpointing:default_planner",
                replace_with(SimpleNamespace(DefaultLoadPlanner=LoadPlanner)),
                _MISFIT,
            ),
            Patch(
                "training.checkpointing:validate_fsdp_dtensor_model_load",
                wrap(validate_model_load),
                _MISFIT,
                if_missing=IfMissing.SKIP,
            ),
            *(
                Patch(
                    f"{model}.__init__",
                    wrap(_defer_only_our_layers, reads=["config"]),
                    "FSDP would give torch's own modules torch's initialization, not the config's",
                )
                for model in (GPT, HYBRID, BERT, T5)
            ),
            Patch(
                f"{_SOURCE}.param_and_grad_buffer:gradient_reduce_preprocessing",
                wrap(_scale_first),
                "gloo cannot scale as it sums",
                when=not torch.cuda.is_available(),
            ),
            Patch(
                f"{_SOURCE}.param_and_grad_buffer:check_gpu_memory",
                replace_with(do_nothing),
                "there is no GPU to ask",
                when=not torch.cuda.is_available(),
            ),
            Patch(
                "training.arguments:validate_args",
                wrap(_with_many_queues),
                "either FSDP refuses the one queue that the emulation of a GPU claims",
                everywhere=True,
                when=not torch.cuda.is_available(),
            ),
        ],
        is_configured=lambda flags: getattr(flags, "use_megatron_fsdp", False),
    ),
    Feature(
        "Mamba under FSDP",
        [
            Patch(
                "core.ssm.mamba_mixer:MambaMixer.refresh_cache",
                wrap(_refresh_cache),
                "`eval()` would fill it from this rank's shards, and fail",
                if_missing=IfMissing.SKIP,
            )
        ],
        is_configured=lambda flags: (
            getattr(flags, "use_megatron_fsdp", False) or getattr(flags, "use_torch_fsdp2", False)
        ),
    ),
    Feature(
        "fp8_param_gather with use_megatron_fsdp",
        [
            Patch(
                f"{_SOURCE}.mixed_precision:{name}",
                replace_with(function),
                "it knows only TE's FP8 tensors",
                everywhere=True,
            )
            for name, function in {
                "is_float8tensor": is_float8tensor,
                "fp8_get_raw_data": fp8_get_raw_data,
                "fp8_set_raw_data": fp8_set_raw_data,
                "fp8_quantize": fp8_quantize,
                "fp8_create_transpose_cache": do_nothing,
                "fp8_discard_transpose_cache": do_nothing,
            }.items()
        ],
        is_configured=lambda flags: (
            getattr(flags, "use_megatron_fsdp", False) and getattr(flags, "fp8_param_gather", False)
        ),
    ),
    Feature(
        "use_torch_fsdp2",
        [
            *_adapter_patches(
                "core.distributed.torch_fully_sharded_data_parallel:TorchFullyShardedDataParallel"
            ),
            Patch(
                "training.checkpointing:load_checkpoint",
                wrap(fsdp2.load_checkpoint, reads=["skip_load_to_model_and_opt"]),
                _IN_PLACE,
                everywhere=True,
            ),
            Patch("training.checkpointing:_load_base_checkpoint", wrap(fsdp2.load_base), _IN_PLACE),
            *(
                Patch(
                    f"core.transformer.moe.experts:{experts}.sharded_state_dict",
                    wrap(fsdp2.shard_experts, reads=["prefix"]),
                    "it takes the data-parallel ranks' shards for replicas, and no save succeeds",
                )
                for experts in ("TEGroupedMLP", "SequentialMLP")
            ),
            Patch(
                "core.distributed.data_parallel_base:_BaseDataParallel.scale_gradients",
                wrap(_scale_gradients),
                "FSDP2's wrapper inherits a no-op, so a per-token loss is never divided",
            ),
            Patch(
                "core.dist_checkpointing.optimizer:to_local_if_dtensor",
                replace_with(_local_shard),
                "it matches shards by identity, and newer torch makes a new one at each call",
            ),
        ],
        is_configured=lambda flags: getattr(flags, "use_torch_fsdp2", False),
    ),
)
