"""The precision-aware optimizer, which the offload of optimizer state builds on too."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer, OptimizerConfig
from megatron.core.transformer.module import MegatronModule

from megatron_plugin.patches.te_names import any_version
from megatron_plugin.patches.validation import OPTIMIZER_CHECK
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Feature, Original, Patch, replace_with, wrap
from megatron_plugin.runtime.refusal import Refusal, unsupported
from megatron_plugin.runtime.stand_in_module import stand_in_module
from te_backend.optimizer import FusedAdam

# Megatron's name for: Adam keeps the masters itself, and writes the model's parameters.
ADAM_HAS_MASTERS = "use_precision_aware_optimizer_no_fp8_or_ds_fp8"
TE_OPTIMIZERS = "transformer_engine.pytorch.optimizers"


def _validate(original: Original, config: OptimizerConfig) -> None:
    with stand_in_module(TE_OPTIMIZERS, FusedAdam=FusedAdam):
        original(config)


def _unless_overridden(derived: property) -> property:
    def read(config: OptimizerConfig) -> bool:
        return vars(config).get(ADAM_HAS_MASTERS, derived.__get__(config))

    return property(read)


def _get_megatron_optimizer(
    original: Original,
    config: OptimizerConfig,
    model_chunks: Sequence[MegatronModule],
    *args: object,
    **kwargs: object,
) -> MegatronOptimizer:
    is_fp8 = any(getattr(getattr(x, "config", None), "fp8_param", False) for x in model_chunks)
    if is_fp8 and config.use_precision_aware_optimizer:
        vars(config)[ADAM_HAS_MASTERS] = False
    if config.use_precision_aware_optimizer and getattr(config, ADAM_HAS_MASTERS):
        for weight in (weight for chunk in model_chunks for weight in chunk.parameters()):
            vars(weight)["has_master_in_adam"] = True  # The log of the parameters' norm asks.
            grad = getattr(weight, "main_grad", None)  # Adam reads it, and no FP32 copy of it.
            if config.clip_grad and grad is not None and grad.dtype == torch.float16:
                raise Refusal(
                    "Megatron cannot clip the FP16 gradients of --use-precision-aware-optimizer; "
                    "add --accumulate-allreduce-grads-in-fp32"
                )
    moments = {config.exp_avg_dtype, config.exp_avg_sq_dtype}
    if config.optimizer_cpu_offload and moments & {torch.bfloat16, "bf16"}:
        notice("under optimizer_cpu_offload the moments are in FP32, whatever their dtypes say")
    if config.main_params_dtype in (torch.float16, "fp16"):
        fits = config.bf16 and not (is_fp8 or config.optimizer_cpu_offload)
        size = "as remainders, which take two bytes too" if fits else "whole, in four bytes"
        notice(f"main_params_dtype is FP16, but the masters stay exact: they are kept {size}")
    return original(config, model_chunks, *args, **kwargs)


def _reload_masters(
    original: Original, optimizer: DistributedOptimizer, state_dict: object = None
) -> None:
    adam: Any = optimizer.optimizer
    has_masters = isinstance(adam, FusedAdam) and adam.master_weights
    if state_dict is not None and (has_masters or optimizer.config.optimizer_cpu_offload):
        raise Refusal(
            unsupported(
                "load_main_params_from_ckpt with use_precision_aware_optimizer; turn one off"
            )
        )
    original(optimizer, state_dict)
    for parameter in list(adam.state) if has_masters else ():
        adam.reset_master(parameter)


def _set_states(
    original: Original,
    optimizer: DistributedOptimizer,
    model_param: object,
    tensors: dict[str, torch.Tensor],
) -> None:
    original(optimizer, model_param, {k: v for k, v in tensors.items() if k != "padding"})


_CONFIG = "core.optimizer.optimizer_config"
_SHARDED = "core.optimizer.distrib_optimizer:DistributedOptimizer"
SET_STATES = f"{_SHARDED}._set_main_param_and_optimizer_states"

FEATURE = Feature(
    "use_precision_aware_optimizer",
    [
        Patch(
            f"{_CONFIG}:OptimizerConfig.{OPTIMIZER_CHECK}",
            wrap(_validate),
            "it imports TE's Adam to look at its arguments",
        ),
        *(
            Patch(
                f"{module}:is_te_min_version",
                replace_with(any_version),
                "it would drop `store_param_remainders`",
            )
            for module in (_CONFIG, "core.optimizer")
        ),
        Patch(
            f"{_CONFIG}:OptimizerConfig.{ADAM_HAS_MASTERS}",
            _unless_overridden,
            "where it is a property, it cannot be set",
            when=isinstance(getattr(OptimizerConfig, ADAM_HAS_MASTERS, None), property),
        ),
        Patch(
            "core.optimizer:get_megatron_optimizer",
            wrap(_get_megatron_optimizer),
            "our Adam writes no FP8 weights, so Megatron must keep their masters",
            everywhere=True,
        ),
        Patch(
            f"{_SHARDED}._copy_model_params_to_main_params",
            wrap(_reload_masters),
            "the next step would undo a load of the weights, from masters that are older",
        ),
        Patch(
            SET_STATES,
            wrap(_set_states),
            "it would hand Adam a checkpoint's `padding` flag as state",
            when=not compat.source_has(SET_STATES, "isinstance(v, torch.Tensor)"),
        ),
    ],
    is_configured=lambda config: getattr(config, "use_precision_aware_optimizer", False),
)
