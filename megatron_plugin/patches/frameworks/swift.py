"""ms-swift, and its model layer mcore-bridge."""

from megatron_plugin.patches.frameworks.bridge import built_in_bf16
from megatron_plugin.runtime.patching import Patch, wrap

PATCHES = [
    Patch(
        "mcore_bridge.tuners.lora:LoraParallelLinear.update_layer",
        wrap(built_in_bf16),
        "its adapters are TE's layers that never run in FP8, but they would store FP8 weights",
    ),
]
