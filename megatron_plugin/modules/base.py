"""What the modules share: where parameters live, their checkpoint keys, and who may skip them."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from megatron_plugin.config.validation import check_config, check_selected, recipe_of
from megatron_plugin.runtime.log import announce
from te_backend.layers import unmodified

STOCK_PACKAGES = (*unmodified.OWN_PACKAGE, "megatron_plugin.", "megatron.core.")


def parameter_settings(config: Any) -> dict[str, Any]:
    """Keywords for a te_backend layer. The config is checked again, since it may have changed."""
    check_config(config)
    announce(config)
    device = "cuda" if torch.cuda.is_available() and not config.use_cpu_initialization else "cpu"
    return {
        "device": "meta" if config.init_model_with_meta_device else device,
        "dtype": config.params_dtype,
        "accumulate_main_grad": config.gradient_accumulation_fusion,
    }


def linear_settings(config: Any) -> dict[str, Any]:
    check_selected(config)  # not for norms, which an old release's local T5 takes from TE
    return {
        **parameter_settings(config),
        "recipe": recipe_of(config),
        "amax_group": amax_group(config),
        "deterministic": config.deterministic_mode,
    }


def amax_group(config: Any) -> Any:
    if not parallel_state.model_parallel_is_initialized():
        return None
    return parallel_state.get_amax_reduction_group(True, config.tp_only_amax_red)


class EmptyExtraState(nn.Module):
    """Checkpoints of TE's spec have an `_extra_state` for each linear layer and norm. Ours is
    empty, which TE accepts. TE's is a pickle, and is never run."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        pass

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args)


def is_unmodified(module: nn.Module | None, kind: type) -> bool:
    """Whether a fused block may do this module's work without calling it: nobody has replaced,
    wrapped, patched or hooked it. The block then owes its parameters a `wait_for_parameters`."""
    return unmodified.is_unmodified(module, kind, _only_waits_for_parameters, STOCK_PACKAGES)


def is_patched(module: nn.Module) -> bool:
    return unmodified.is_patched(module, STOCK_PACKAGES)


@torch.compiler.assume_constant_result
def is_stock(owner: Any, name: str) -> bool:
    """Whether this method or function is still Megatron's, or our own replacement for it."""
    return unmodified.is_from(getattr(owner, name), STOCK_PACKAGES)


def returned_bias(bias: Tensor | None) -> Tensor | None:
    """What a layer returns of a bias that it has not added.

    A checkpoint runs the layer with gradients off, and then makes itself the origin of whatever
    came back. Were that the parameter, its gradient would lead back into the checkpoint for ever.
    """
    return bias if bias is None or torch.is_grad_enabled() else bias.view_as(bias)


def _only_waits_for_parameters(hook: Any) -> bool:
    name = getattr(hook, "__qualname__", "")
    return name.startswith("DistributedDataParallel._make_forward_pre_hook.")
