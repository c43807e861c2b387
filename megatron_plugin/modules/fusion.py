"""When a fused block may stand in for Megatron's modules, and what it then owes them."""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_plugin.config.known_fields import NEW_FIELDS, unknown_settings
from megatron_plugin.runtime import compat
from te_backend.layers import unmodified
from te_backend.layers.unmodified import STOCK_PACKAGES

_ensure_params_ready = compat.find("core.utils:ensure_params_ready")


def can_fuse_now(config: TransformerConfig) -> bool:
    """The blocks keep to one dtype, and torch.compile traces the single layers instead."""
    return not (
        config.fp32_residual_connection
        or torch.is_autocast_enabled("cuda")
        or torch.is_autocast_enabled("cpu")
        or torch.compiler.is_compiling()
        or has_unknown_settings(config)
    )


def has_unknown_settings(config: TransformerConfig) -> bool:
    return bool(NEW_FIELDS and unknown_settings(config))


def is_unmodified(
    module: object, kind: type, packages: unmodified.Packages = STOCK_PACKAGES
) -> bool:
    """Whether a fused block may do this module's work without calling it: nobody has replaced,
    wrapped, patched or hooked it. The block then owes its parameters a `wait_for_parameters`."""
    return unmodified.is_unmodified(module, kind, _only_waits_for_parameters, packages)


def is_patched(module: object) -> bool:
    return unmodified.is_patched(module, STOCK_PACKAGES)


def is_watched(module: nn.Module) -> bool:
    """Whether code other than Megatron's and ours sees what the module is called with."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return is_patched(module) or not all(
        unmodified.is_from(getattr(hook, "func", hook), STOCK_PACKAGES) for hook in hooks
    )


@torch.compiler.assume_constant_result
def is_stock(owner: object, name: str) -> bool:
    """Whether this method or function is still Megatron's, or our own replacement for it."""
    return unmodified.is_from(getattr(owner, name), STOCK_PACKAGES)


class StockFunctions:
    """`is_stock` for several functions of a module, which are looked into only when they change."""

    def __init__(self, home: ModuleType, names: Sequence[str]) -> None:
        self._home, self._names = home, names
        self._stock: list[object] | None = None

    def are_in_place(self) -> bool:
        functions = [*map(vars(self._home).get, self._names)]
        if functions != self._stock:
            if not all(is_stock(self._home, name) for name in self._names):
                return False
            self._stock = functions
        return True


def wait_for_parameters(*modules: nn.Module) -> None:
    """For a block that skips these modules' `forward`, and so DDP's wait for their all-gather."""
    if _ensure_params_ready:
        _ensure_params_ready([p for module in modules for p in module._parameters.values()])
        return
    for module in modules:
        for hook in module._forward_pre_hooks.values():  # `is_unmodified` found them to be DDP's.
            hook(module)


def wait_for_output_weight(output_layer: nn.Module, weight: Tensor) -> None:
    if _ensure_params_ready:
        _ensure_params_ready([weight])
    else:  # The embedding has already waited for a tied weight.
        wait_for_parameters(output_layer)


def _only_waits_for_parameters(hook: Callable[..., object]) -> bool:
    name = getattr(hook, "__qualname__", "")
    return name.startswith("DistributedDataParallel._make_forward_pre_hook.")
