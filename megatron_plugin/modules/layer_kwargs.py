"""Turns Megatron's config into the keywords of a te_backend layer."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from torch.distributed import ProcessGroup

from megatron_plugin.config.recipe import recipe_of
from megatron_plugin.config.summary import announce
from megatron_plugin.config.validation import check_config, check_selected


def parameter_kwargs(config: TransformerConfig) -> dict[str, Any]:
    """The config is checked again, since it may have changed since it was made."""
    check_config(config)
    announce(config)
    device = "cuda" if torch.cuda.is_available() and not config.use_cpu_initialization else "cpu"
    return {
        "device": "meta" if config.init_model_with_meta_device else device,
        "dtype": config.params_dtype,
        "accumulate_main_grad": config.gradient_accumulation_fusion,
    }


def linear_kwargs(config: TransformerConfig) -> dict[str, Any]:
    check_selected(config)  # Norms are spared, as some local specs take theirs from TE.
    return {
        **parameter_kwargs(config),
        "recipe": recipe_of(config),
        "amax_group": amax_group(config),
        "deterministic": config.deterministic_mode,
    }


def amax_group(config: TransformerConfig) -> ProcessGroup | None:
    if not parallel_state.model_parallel_is_initialized():
        return None
    return parallel_state.get_amax_reduction_group(
        with_context_parallel=True, tp_only_amax_red=config.tp_only_amax_red
    )
