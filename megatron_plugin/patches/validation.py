"""Refuses what the backend lacks before anything is built. No job runs without these patches."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator

from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from megatron_plugin.config import fsdp_validation, validation
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Feature, Original, Patch, wrap
from megatron_plugin.runtime.refusal import refuse, together

_STREAMS_BY_DEFAULT = "training.config.training_config:CheckpointConfig.stream_ckpt_dequant"


def _config_post_init(original: Original, config: TransformerConfig) -> None:
    if not validation.uses_backend(config):
        return original(config)
    if config.fp8 is True:  # Megatron's layers take it for a switch. This is TE's default format.
        config.fp8 = "hybrid"
    validation.check_config(config)  # This comes first, or Megatron would ask for TE by name.
    with _lifted_refusals(config):
        return original(config)


@contextlib.contextmanager
def _lifted_refusals(config: TransformerConfig) -> Iterator[None]:
    """Hides from Megatron's own checks what only TE cannot combine: offload with pipelining or
    recompute, and delayed scaling with recomputed norms and activations or with BF16 layers.
    It also hides the fused permutation, for which those checks look for TE's kernels, and
    `fp8_output_proj`, which they allow only in MXFP8."""
    hidden: dict[str, object] = {"cpu_offloading": False, "moe_permute_fusion": False}
    if hasattr(config, "fp8_output_proj"):
        hidden["fp8_output_proj"] = False
    if config.fp8 and config.fp8_recipe == "delayed":
        hidden["fp8_recipe"] = "blockwise" if config.batch_invariant_mode else "tensorwise"
    real = {name: getattr(config, name) for name in hidden}
    vars(config).update(hidden)
    try:
        yield
    finally:
        vars(config).update(real)


def _validate_args(
    original: Original, args: Namespace, *others: object, **kwargs: object
) -> Namespace:
    if not validation.uses_backend(args):
        return original(args, *others, **kwargs)
    if args.fine_grained_activation_offloading:  # Megatron insists, though only TE would read it.
        os.environ["NVTE_CPU_OFFLOAD_V1"] = "1"
    if args.fp8_param_gather and compat.find(_STREAMS_BY_DEFAULT):  # Only TE's tensors can stream.
        args.stream_ckpt_dequant = False
    with together() as problems:
        refuse([*validation.flag_problems(args), *fsdp_validation.flag_problems(args)])
        result = original(args, *others, **kwargs)
        if problems:  # The job ends here, so its config's problems must be found now.
            config = compat.find("training.arguments:core_transformer_config_from_args")(args)
            refuse(validation.model_problems(config))
        return result


def _validate_optimizer(original: Original, config: OptimizerConfig) -> None:
    refuse(validation.optimizer_problems(config))
    original(config)


_REASON = "a setting that only TE acts on would be ignored"
OPTIMIZER_CHECK = "validate" if hasattr(OptimizerConfig, "validate") else "__post_init__"

FEATURE = Feature(
    "the validation of settings",
    [
        Patch(
            "core.transformer.transformer_config:TransformerConfig.__post_init__",
            wrap(_config_post_init),
            _REASON,
        ),
        Patch("training.arguments:validate_args", wrap(_validate_args), _REASON, everywhere=True),
        Patch(
            f"core.optimizer.optimizer_config:OptimizerConfig.{OPTIMIZER_CHECK}",
            wrap(_validate_optimizer),
            _REASON,
        ),
    ],
)
