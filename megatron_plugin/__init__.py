"""Runs Megatron-core on te_backend. Importing this package patches nothing."""

from __future__ import annotations

# Every interpreter imports this file at start-up, so it imports nothing itself, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
    from megatron.training.models.gpt import GPTModelConfig

    from megatron_plugin.config.options import Options

    hybrid_stack_spec: ModuleSpec

__all__ = ["Options", "enable", "get_gpt_layer_spec", "hybrid_stack_spec"]


def enable(options: Options | None = None) -> None:
    """Makes Megatron's `transformer_impl="transformer_engine"`, its default, mean this backend.

    It may be called more than once, and before or after Megatron is imported. `options` apply to
    models built from then on. Without them, those of an earlier call stay, or else they are read
    from the YAML file that `TE_BACKEND_CONFIG` names.

    Under mpirun or srun it also sets those of torchrun's variables that are missing.
    """
    import os

    from megatron_plugin.config import options as stored
    from megatron_plugin.runtime import import_hook, launchers, refusal

    refusal.hide_tracebacks()
    stored.select(options)
    launchers.adopt_launcher()
    import_hook.ignore_fallback_warnings()

    import megatron.core  # noqa: F401  (the start-up hook may call `enable` from within)

    from megatron_plugin import patches
    from megatron_plugin.runtime.log import notice

    patches.install()
    if options is not None and (path := os.environ.get("TE_BACKEND_CONFIG")):
        notice(f"{path} is not used, because enable() was given Options in its place")


def get_gpt_layer_spec(
    config: TransformerConfig | GPTModelConfig, vp_stage: int | None = None
) -> TransformerBlockSubmodules:
    """The block spec for this pipeline stage of a `GPTModel`, dense or MoE. It calls `enable`.

    `config` is a `TransformerConfig`, or Megatron's model config that holds one.
    """
    enable()
    from megatron_plugin.config import overlap_settings
    from megatron_plugin.modules.specs import gpt_block_spec

    transformer: TransformerConfig = getattr(config, "transformer", config)  # type: ignore[arg-type]
    if transformer.tp_comm_overlap and (source := getattr(config, "tp_comm_overlap_cfg", None)):
        overlap_settings.select(source)
    return gpt_block_spec(transformer, vp_stage)


def __getattr__(name: str) -> object:
    """`hybrid_stack_spec`, for a `HybridModel`, is made when asked for, and that calls `enable`."""
    if name == "hybrid_stack_spec":
        enable()
        from megatron_plugin.modules import specs

        return specs.hybrid_stack_spec()
    if name != "Options":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from megatron_plugin.config.options import Options

    return Options
