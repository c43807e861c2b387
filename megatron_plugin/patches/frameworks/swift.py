"""ms-swift, and its model layer mcore-bridge."""

from typing import Any

from torch.utils._pytree import tree_map_only

from megatron_plugin.patches.frameworks.bridge import built_in_bf16
from megatron_plugin.runtime.patching import Original, Patch, wrap
from te_backend.fp8.fp8_parameter import Fp8Parameter


def _get_weight(
    original: Original, bridge: object, mg_weight: Any, *args: object, **kwargs: object
) -> Any:
    values = tree_map_only(Fp8Parameter, Fp8Parameter.dequantize, mg_weight)
    return original(bridge, values, *args, **kwargs)


PATCHES = [
    Patch(
        "mcore_bridge.bridge.gpt_bridge:GPTBridge._get_weight",
        wrap(_get_weight),
        "it would hand FP8 parameters, which have no memory of their own, to safetensors",
    ),
    Patch(
        "mcore_bridge.tuners.lora:LoraParallelLinear.update_layer",
        wrap(built_in_bf16),
        "its adapters are TE's layers, whose few columns gain nothing from FP8",
    ),
]
