"""`--fp8-param-gather`: weights that are held and gathered in FP8.

Megatron gives such weights a byte buffer of their own, and leaves five functions to the backend.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import CheckpointException

from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Hook, Original, around, by
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_cast import Fp8ParameterCast, StackCast
from te_backend.fp8.weight_store import Shard, WeightStore, write_shards


class _MegatronWeight(Fp8Parameter):
    """Megatron's optimizer starts its master weights from these two methods."""

    def get_high_precision_init_val(self) -> Tensor:
        return self.store.read() if self.store.exact is None else self.store.exact

    def clear_high_precision_init_val(self) -> None:
        self.store.exact = None
        self.store.keeps_exact = self.requires_grad  # a frozen weight has no master to load into


def problems(config: Any) -> list[str]:
    """What `settings.check_config` refuses of a config with `fp8_param`."""
    recipe = getattr(config.fp8_recipe, "value", config.fp8_recipe)
    refusals = {
        "fp8_recipe='blockwise' (choose tensorwise or delayed)": recipe == "blockwise",
        "FP32 parameters (set bf16 or fp16)": config.params_dtype == torch.float32,
        "init_model_with_meta_device (turn one off)": config.init_model_with_meta_device,
    }
    return [f"fp8_param with {text}" for text, refused in refusals.items() if refused]


def convert_to_fp8_parameters(layer: Any, names: Sequence[str]) -> None:
    """The last step of a Megatron linear layer's construction."""
    if not (layer.config.fp8_param and layer.core.weight_cast):
        return
    for name in names:
        plain = getattr(layer, name)
        # A model that is built under `no_grad` is for inference, and gets no master weights.
        held = nn.Parameter(_MegatronWeight(WeightStore(plain, torch.is_grad_enabled())))
        vars(held).update(vars(plain))
        setattr(layer, name, held)
    if not isinstance(layer.core.weight_cast, StackCast):  # that one takes either kind
        layer.core.weight_cast = Fp8ParameterCast(layer.core.weight_cast)
    layer.register_state_dict_post_hook(_save_plain_weights)


def _save_plain_weights(layer: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, parameter in layer.named_parameters(recurse=False):
        if isinstance(weight := state[prefix + name], Fp8Parameter):
            state[prefix + name] = plain = weight.store.read()
            if weight is parameter:  # `keep_vars`: the optimizer looks its parameters up here
                compat.stand_in_for_parameter(plain, weight)


def _is_held(tensor: Tensor) -> bool:
    return isinstance(tensor, Fp8Parameter)


def _read(weight: Fp8Parameter) -> Tensor:
    return weight.store.read()


def _relocate(weight: Fp8Parameter, place: Tensor) -> None:
    weight.store.relocate(place)


def _write_shards(
    weights: Sequence[Fp8Parameter],
    masters: Sequence[Tensor | None],
    starts: Sequence[int | None],
    group: Any,
) -> None:
    shards = [
        Shard(weight.store, torch.empty(0) if master is None else master, start or 0)
        for weight, master, start in zip(weights, masters, starts, strict=True)
    ]
    write_shards(shards, group)


def _note_gather(weights: Sequence[Fp8Parameter]) -> None:
    for weight in weights:
        weight.store.version += 1


def _gather_bytes(original: Original, whole: Tensor, shard: Tensor, **kwargs: Any) -> Any:
    if whole.is_cpu:
        whole, shard = whole.view(torch.uint8), shard.view(torch.uint8)
    return original(whole, shard, **kwargs)


def _check_optimizer(original: Original, config: Any, model_chunks: Any, *a: Any, **k: Any) -> Any:
    for chunk in model_chunks:
        held = getattr(getattr(chunk, "config", None), "fp8_param", False)
        gathers = getattr(getattr(chunk, "ddp_config", None), "fp8_param_gather", False)
        if held != gathers:
            raise ValueError(
                f"the model has fp8_param={held}, but its DistributedDataParallelConfig has "
                f"fp8_param_gather={gathers}; set both or neither"
            )
        if held and not (
            config.use_distributed_optimizer and chunk.ddp_config.use_distributed_optimizer
        ):
            raise ValueError("fp8_param needs use_distributed_optimizer to train; turn that on")
        if held and config.optimizer not in ("adam", "sgd"):
            raise ValueError(
                f"te-backend does not support fp8_param with optimizer={config.optimizer!r}; "
                "choose adam or sgd"
            )
    return original(config, model_chunks, *a, **k)


def _explain_layout(original: Original, strategy: Any, state: Any, checkpoint_dir: Any) -> Any:
    """By default Megatron saves optimizer state as it lies in DDP's buffers."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    wanted = _has_byte_buffer([getattr(value, "key", "") for value in nested_values(state)])
    try:
        return original(strategy, state, checkpoint_dir)
    except (Exception, CheckpointException) as error:
        if wanted is None:
            raise
        saved = _has_byte_buffer(list(strategy.load_tensors_metadata(checkpoint_dir)))
        if saved in (None, wanted):
            raise
        raise ValueError(
            f"this optimizer state was saved {'with' if saved else 'without'} --fp8-param-gather, "
            "in a layout that depends on it; save it with --dist-ckpt-optim-fully-reshardable, "
            "or load with --no-load-optim"
        ) from error


def _has_byte_buffer(keys: Sequence[str]) -> bool | None:
    buffers = [key for key in keys if ".gbuf_idx_" in key]
    return any("uint8" in key for key in buffers) if buffers else None


_HELD = "Megatron knows only TE's FP8 tensors"
_REFUSAL = "FP8 weights would silently stay as they are, or be held twice"

HOOKS = (
    *(
        Hook(f"core.fp8_utils:{name}", by(function), _HELD, everywhere=True)
        for name, function in (
            ("is_float8tensor", _is_held),
            ("dequantize_fp8_tensor", _read),
            ("modify_underlying_storage", _relocate),
            ("quantize_param_shard", _write_shards),
            ("post_all_gather_processing", _note_gather),
        )
    ),
    Hook(
        "core.distributed.param_and_grad_buffer:dist_all_gather_func",
        around(_gather_bytes),
        "gloo silently garbles FP8 and BF16 buckets that are gathered in one call",
    ),
    Hook(
        "core.optimizer:get_megatron_optimizer", around(_check_optimizer), _REFUSAL, everywhere=True
    ),
    Hook(
        "core.dist_checkpointing.strategies.torch:TorchDistLoadShardedStrategy.load",
        around(_explain_layout),
        "the flag changes the keys of optimizer state, and a missing key names no cause",
    ),
)
