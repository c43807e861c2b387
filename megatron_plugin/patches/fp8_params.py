"""`--fp8-param-gather`: weights that are stored and all-gathered in FP8.

Megatron gives such weights a byte buffer of their own, and leaves five functions to the backend.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron.core.distributed.param_and_grad_buffer import (
    _ParamAndGradBucketGroup,
    _ParamAndGradBuffer,
)
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer, OptimizerConfig
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import CheckpointException

from megatron_plugin.config.validation import fp8_param_optimizer_problems
from megatron_plugin.modules import fp8_weights
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, replace_with, wrap
from megatron_plugin.runtime.refusal import Refusal, refuse, unsupported
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_store import Shard, write_shards
from te_backend.ops.quantized import Granularity, padded

SCALE_BYTES = 16  # cuBLASLt wants a scale aligned to this.


def is_float8tensor(tensor: Tensor) -> bool:
    return isinstance(tensor, Fp8Parameter)


def is_blockwise_float8tensor(tensor: Tensor) -> bool:
    return isinstance(tensor, Fp8Parameter) and tensor.store.granularity is Granularity.TILE


def requantize_whole_params_from_high_precision(
    params: Sequence[Fp8Parameter], srcs: Sequence[Tensor]
) -> None:
    for weight, values in zip(params, srcs, strict=True):
        weight.store.write(values.view(weight.shape).to(weight.dtype), is_final=True)


def dequantize_fp8_tensor(fp8_tensor: Fp8Parameter) -> Tensor:
    return fp8_tensor.store.read()


def modify_underlying_storage(tensor: Fp8Parameter, new_raw_data: Tensor) -> None:
    tensor.store.relocate(new_raw_data)


def quantize_param_shard(
    model_params: Sequence[Fp8Parameter],
    main_params: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    data_parallel_group: ProcessGroup,
    fsdp_shard_model_params: Sequence[Tensor] | None = None,
) -> None:
    if fsdp_shard_model_params is not None:
        raise Refusal(unsupported("fp8_param under FSDP; turn one off"))
    shards = [
        Shard(weight.store, torch.empty(0) if master is None else master, start or 0)
        for weight, master, start in zip(model_params, main_params, start_offsets, strict=True)
    ]
    write_shards(shards, data_parallel_group)


def post_all_gather_processing(model_params: Sequence[Fp8Parameter]) -> None:
    for weight in model_params:
        weight.store.version += 1


class _ParamDataWithScales:
    """Appends the weights' scales to a buffer's `param_data`, outside of all buckets. Whoever
    copies that tensor to swap or restore the weights then takes bytes and scales together.

    It acts as the tensor is assigned, because the memory may have to come from NCCL's pool.
    """

    def __set__(self, buffer: _ParamAndGradBuffer, data: Tensor | None) -> None:
        stores = [weight.store for weight in buffer.params if isinstance(weight, Fp8Parameter)]
        if data is not None and stores and data.dtype == torch.uint8:
            start = padded(data.numel(), SCALE_BYTES)
            data.resize_(0).untyped_storage().resize_(0)  # It holds only zeros so far.
            sizes = [padded(store.scale_inv.nbytes, SCALE_BYTES) for store in stores]
            data.resize_(start + sum(sizes)).zero_()
            for store, slot in zip(stores, data[start:].split(sizes), strict=True):
                store.relocate_scale(slot[: store.scale_inv.nbytes].view(torch.float32))
        vars(buffer)["param_data"] = data


def _get_megatron_optimizer(
    original: Original,
    config: OptimizerConfig,
    model_chunks: Sequence[MegatronModule],
    *args: object,
    **kwargs: object,
) -> MegatronOptimizer:
    problems = []
    for chunk in model_chunks:
        is_fp8 = getattr(getattr(chunk, "config", None), "fp8_param", False)
        ddp = getattr(chunk, "ddp_config", None)
        if is_fp8 != (gathers := getattr(ddp, "fp8_param_gather", False)):
            problems.append(
                f"the model has fp8_param={is_fp8}, but its DistributedDataParallelConfig has "
                f"fp8_param_gather={gathers}; set both or neither"
            )
        if is_fp8:
            is_plain = chunk.config.params_dtype == torch.float32
            lacks_masters = is_plain and not getattr(ddp, "use_megatron_fsdp", False)
            problems += fp8_param_optimizer_problems(config, lacks_masters)
            is_sharded = all(getattr(x, "use_distributed_optimizer", False) for x in (config, ddp))
            if not (is_sharded or getattr(config, "use_layer_wise_distributed_optimizer", False)):
                problems.append("fp8_param needs use_distributed_optimizer to train; turn that on")
    refuse(problems)
    return original(config, model_chunks, *args, **kwargs)


def _load(
    original: Original,
    strategy: TorchDistLoadShardedStrategy,
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: Path,
    *args: object,
    **kwargs: object,
) -> object:
    """By default Megatron saves optimizer state as it lies in DDP's buffers."""
    wanted = _has_byte_buffer([getattr(x, "key", "") for x in nested_values(sharded_state_dict)])
    try:
        return original(strategy, sharded_state_dict, checkpoint_dir, *args, **kwargs)
    except (Exception, CheckpointException) as error:
        if wanted is None:
            raise
        saved = _has_byte_buffer(list(strategy.load_tensors_metadata(checkpoint_dir)))
        if saved in (None, wanted):
            raise
        raise Refusal(
            f"this optimizer state was saved {'with' if saved else 'without'} --fp8-param-gather, "
            "in a layout that depends on it; save it with --dist-ckpt-optim-fully-reshardable, "
            "or load with --no-load-optim"
        ) from error


def _has_byte_buffer(keys: Sequence[str]) -> bool | None:
    buffers = [key for key in keys if ".gbuf_idx_" in key]
    return any("uint8" in key for key in buffers) if buffers else None


def _start_param_sync(
    original: Original, buckets: _ParamAndGradBucketGroup, force_sync: bool = False
) -> None:
    original(buckets, force_sync=force_sync)
    if force_sync and buckets.ddp_config.overlap_param_gather:
        post_all_gather_processing([p for p in buckets.params if isinstance(p, Fp8Parameter)])


def _optimizer_init(
    original: Original, optimizer: DistributedOptimizer, *args: object, **kwargs: object
) -> None:
    original(optimizer, *args, **kwargs)
    for buffer in getattr(optimizer, "buffers", ()):
        for weight in buffer.params:
            if is_float8tensor(weight):
                weight.clear_high_precision_init_val()


def _optimizer_sharded_state_dict(
    original: Original,
    optimizer: DistributedOptimizer,
    model_sharded_state_dict: ShardedStateDict | None = None,
    *args: object,
    **kwargs: object,
) -> ShardedStateDict:
    def with_parameter(shard: ShardedTensor) -> ShardedTensor:
        parameter = fp8_weights.parameter_behind(getattr(shard, "data", None))
        return shard if parameter is None else dataclasses.replace(shard, data=parameter)

    state = dict_list_map_outplace(with_parameter, model_sharded_state_dict or {})
    return original(optimizer, state, *args, **kwargs)


_BUCKETS = "core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
_OPTIMIZER = "core.optimizer.distrib_optimizer:DistributedOptimizer"

FEATURE = Feature(
    "fp8_param",
    [
        *(
            Patch(
                f"core.fp8_utils:{function.__name__}",
                replace_with(function),
                "Megatron knows only TE's FP8 tensors",
                everywhere=True,
            )
            for function in (
                is_float8tensor,
                dequantize_fp8_tensor,
                modify_underlying_storage,
                quantize_param_shard,
                post_all_gather_processing,
            )
        ),
        *(
            Patch(
                f"core.fp8_utils:{function.__name__}",
                replace_with(function),
                "the layer-wise optimizer gathers whole weights, and casts them on every rank",
                everywhere=True,
                if_missing=IfMissing.SKIP,
            )
            for function in (is_blockwise_float8tensor, requantize_whole_params_from_high_precision)
        ),
        Patch(
            "core.distributed.param_and_grad_buffer:_ParamAndGradBuffer.param_data",
            replace_with(_ParamDataWithScales()),
            "weights that are restored from a copy of the buffer would keep later scales",
            if_missing=IfMissing.DEFINE,
        ),
        Patch(
            "core.optimizer:get_megatron_optimizer",
            wrap(_get_megatron_optimizer),
            "FP8 weights would silently stay as they are, or be stored twice",
            everywhere=True,
        ),
        Patch(
            "core.dist_checkpointing.strategies.torch:TorchDistLoadShardedStrategy.load",
            wrap(_load),
            "the flag changes the keys of optimizer state, and a missing key names no cause",
        ),
        Patch(
            f"{_BUCKETS}.start_param_sync",
            wrap(_start_param_sync),
            "a forced all-gather would leave FP8 weights with their old transposes",
            when=not compat.source_has(f"{_BUCKETS}.start_param_sync", "_post_param_sync"),
        ),
        Patch(
            f"{_OPTIMIZER}.__init__",
            wrap(_optimizer_init),
            "a rank that has no shard of an FP8 weight would keep its initial values on the host",
        ),
        Patch(
            f"{_OPTIMIZER}.sharded_state_dict",
            wrap(_optimizer_sharded_state_dict),
            "it looks for the FP8 parameters themselves in the model's state dict",
            when=fp8_weights.set_checkpoint_parameter_id is None,
        ),
    ],
    is_configured=lambda config: getattr(config, "fp8_param", False),
)
