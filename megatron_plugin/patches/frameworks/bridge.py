"""Megatron-Bridge."""

from collections.abc import Callable
from typing import Any

from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.utils import get_pg_size
from torch import Tensor, nn

from megatron_plugin.config.recipe import building_bf16_layers
from megatron_plugin.config.validation import uses_backend
from megatron_plugin.modules.fusion import wait_for_parameters
from megatron_plugin.patches.te_graphs import is_local
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Original, Patch, wrap
from megatron_plugin.runtime.refusal import Refusal, unsupported
from te_backend.fp8 import saved_state
from te_backend.ops.matmul import matmul


def built_in_bf16(original: Original, *args: object, **kwargs: object) -> object:
    with building_bf16_layers():
        return original(*args, **kwargs)


def is_split(adapter: Any) -> bool:
    """Whether each tensor-parallel rank holds only a part of it."""
    is_whole = getattr(adapter, "replicate_adapter", False)
    return not is_whole and get_pg_size(getattr(adapter, "tp_group", None)) > 1


def local_matrices(adapter: Any) -> tuple[Tensor, Tensor]:
    """(up, down), whose product updates this rank's shard of the weight. If the adapter is split,
    that takes the whole of one of them, whose gradient all ranks then share."""
    up, down = adapter.linear_out.weight, adapter.linear_in.weight
    if not is_split(adapter):
        return up, down
    if adapter.input_is_parallel:
        return gather_from_sequence_parallel_region(up, group=adapter.tp_group), down
    return up, gather_from_sequence_parallel_region(down, group=adapter.tp_group)


def _adapter_init(original: Original, adapter: Any, *args: object, **kwargs: object) -> None:
    built_in_bf16(original, adapter, *args, **kwargs)
    adapter.caller_communicates = is_split(adapter) and kwargs.get("disable_tensor_parallel_comm")


def _adapter_forward(
    original: Original, adapter: Any, x: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Where the caller communicates, a rank gives only its own shard's part of the result."""
    if not adapter.caller_communicates:
        return original(adapter, x, *args, **kwargs)
    wait_for_parameters(adapter.linear_in, adapter.linear_out)
    up, down = local_matrices(adapter)
    drops_input = adapter.dropout_position == "pre"
    rows = (adapter.dropout(x) if drops_input else x).flatten(0, -2)
    narrow = adapter.activation(matmul(rows, down.t(), x.dtype)) * (adapter.alpha / adapter.dim)
    output = matmul(narrow, up.t(), x.dtype).unflatten(0, x.shape[:-1])
    return output if drops_input else adapter.dropout(output)


def _grouped_adapter_init(
    original: Original, adapter: Any, *args: object, **kwargs: object
) -> None:
    original(adapter, *args, **kwargs)
    if get_pg_size(adapter.expert_tp_group) > 1:
        cure = "set expert_tensor_parallel_size to 1, or share_expert_adapters"
        raise Refusal(unsupported(f"an adapter for each expert where experts are split; {cure}"))


def _keeps_key(original: Original, peft: object, key: str | tuple[str, nn.Parameter]) -> bool:
    name = key[0] if isinstance(key, tuple) else key
    return saved_state.version_of(name) is not None or original(peft, key)


def _load_wrapped(
    original: Original, wrapper: nn.Module, state_dict: dict[str, Any], prefix: str, *args: object
) -> None:
    own = (f"{prefix}adapter.", f"{prefix}to_wrap.")
    for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(own)]:
        name = key.removeprefix(prefix)
        state_dict[f"{prefix}to_wrap.{name}"] = state_dict[key]
        if name.partition(".")[0] not in wrapper._modules:  # It shares the layer's own children.
            del state_dict[key]
    original(wrapper, state_dict, prefix, *args)


def _with_te_version(version: Callable[[str], str]) -> Callable[[str], str]:
    """Our layers return the norm's output as this release of TE does."""
    return lambda package: "2.21" if package == "transformer-engine" else version(package)


def _unfused_forward(
    original: Original, layer: nn.Module, *args: object, **kwargs: object
) -> object:
    from megatron.bridge.peft.lora_layers import LoRALinear

    return LoRALinear.forward(layer, *args, **kwargs)


def _with_post_norm(original: Original, layer: Any, *args: object, **kwargs: object) -> None:
    original(layer, *args, **kwargs)
    layer.post_layernorm.eps = layer.config.layernorm_epsilon


def _post_norm_last(original: Original, wrapper: Any, *args: object, **kwargs: object) -> object:
    """The adapter updates the weight, so its output belongs ahead of the layer's own post-norm."""
    children = wrapper.to_wrap._modules
    if (norm := children.get("post_layernorm")) is None:
        return original(wrapper, *args, **kwargs)
    children["post_layernorm"] = _NO_NORM
    try:
        output, bias = original(wrapper, *args, **kwargs)
    finally:
        children["post_layernorm"] = norm
    return norm(output), bias


def _validate_graphs(original: Original, config: Any, **kwargs: object) -> None:
    """Bridge checks a config again after TE's graphs have become local ones."""
    if not is_local(config):
        original(config, **kwargs)


def _captures_attention(original: Original, config: Any) -> bool:
    return original(config) or (is_local(config) and not compat.cuda_graph_modules(config))


def _vision_config(original: Original, *args: object, **kwargs: object) -> object:
    """Megatron's graphs cannot stand in: they need the same shapes in every microbatch, while the
    encoder pads only in training, and does not run without an image."""
    config: Any = original(*args, **kwargs)
    if uses_backend(config) and config.cuda_graph_impl == "transformer_engine":
        raise Refusal(unsupported("vision_cuda_graph_impl='transformer_engine' (set it to 'none')"))
    return config


_NO_NORM = nn.Identity()
_PEFT = "megatron.bridge.peft"

PATCHES = [
    Patch(
        "megatron.bridge.utils.cuda_graph:validate_cuda_graph_configuration",
        wrap(_validate_graphs),
        "it allows graphs of whole layers only if they are TE's",
        everywhere=True,
    ),
    Patch(
        "megatron.bridge.utils.cuda_graph:cuda_graph_captures_attention",
        wrap(_captures_attention),
        "it would let document masking into graphs of whole layers, which need fixed shapes",
        everywhere=True,
    ),
    Patch(
        "megatron.bridge.models.qwen_vl.modelling_qwen3_vl.transformer_config"
        ":get_vision_model_config",
        wrap(_vision_config),
        "the encoder's graphs would be refused under the name of the language model's",
        everywhere=True,
    ),
    *(
        Patch(
            f"megatron.bridge.models.{home}:TERowParallelLinearLayerNorm.__init__",
            wrap(_with_post_norm),
            "Gemma's norms after attention and MLP would not get the model's epsilon",
        )
        for home in ("common.te_layers", "gemma.gemma2_provider", "gemma.gemma3_provider")
    ),
    *(
        Patch(
            f"{_PEFT}.{wrapper}.forward",
            wrap(_post_norm_last),
            "on Gemma 3, the adapter would be added after a norm, as no merged weight is",
        )
        for wrapper in ("lora_layers:LoRALinear", "dora_layers:DoRALinear")
    ),
    Patch(
        f"{_PEFT}.utils:version",
        _with_te_version,
        "under sequence parallelism, LoRA looks up the version of the installed TE",
    ),
    Patch(
        f"{_PEFT}.utils:ParallelLinearAdapter.__init__",
        wrap(_adapter_init),
        "replicated adapters are TE's layers, and would be the only ones in FP8",
    ),
    Patch(
        f"{_PEFT}.utils:ParallelLinearAdapter.forward",
        wrap(_adapter_forward),
        "on split experts, routed or shared, it would compute what no merged weight does",
    ),
    Patch(
        f"{_PEFT}.utils:GroupedExpertLinearAdapter.__init__",
        wrap(_grouped_adapter_init),
        "on split experts, no gradient would pass its all-gather",
    ),
    Patch(
        f"{_PEFT}.base:PEFT.adapter_key_filter",
        wrap(_keeps_key),
        "a frozen layer's amax histories still change, and a resumed job needs them",
    ),
    Patch(
        f"{_PEFT}.adapter_wrapper:AdapterWrapper._load_from_state_dict",
        wrap(_load_wrapped),
        "it saves the wrapped layer's state under names that no load would give to that layer",
    ),
    *(
        Patch(
            f"{_PEFT}.lora_layers:{wrapper}.forward",
            wrap(_unfused_forward),
            "use_transformer_engine_op_fuser would rebuild the base layer from TE's operations",
        )
        for wrapper in ("TEFusedLoRALinear", "TEFusedLoRAMergeLinear")
    ),
]
