"""Megatron-Bridge."""

from collections.abc import Callable
from typing import Any

from torch import nn

from megatron_plugin.config.recipe import building_bf16_layers
from megatron_plugin.runtime.patching import Original, Patch, wrap


def built_in_bf16(original: Original, *args: object, **kwargs: object) -> Any:
    with building_bf16_layers():
        return original(*args, **kwargs)


def _with_te_version(version: Callable[[str], str]) -> Callable[[str], str]:
    """Our layers return the norm's output as this release of TE does."""
    return lambda package: "2.21" if package == "transformer-engine" else version(package)


def _unfused_forward(original: Original, layer: nn.Module, *args: object, **kwargs: object) -> Any:
    from megatron.bridge.peft.lora_layers import LoRALinear

    return LoRALinear.forward(layer, *args, **kwargs)


_PEFT = "megatron.bridge.peft"

PATCHES = [
    Patch(
        f"{_PEFT}.utils:version",
        _with_te_version,
        "under sequence parallelism, LoRA looks up the version of the installed TE",
    ),
    Patch(
        f"{_PEFT}.utils:ParallelLinearAdapter.__init__",
        wrap(built_in_bf16),
        "replicated adapters are TE's layers, and would be the only ones in FP8",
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
