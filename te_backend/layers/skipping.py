"""When a fused block may do a module's work without calling it."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules


def can_skip(
    module: nn.Module | None, kind: type, is_harmless: Callable[[Any], bool] = lambda hook: False
) -> bool:
    """Nobody has replaced, wrapped or hooked it, but for forward pre-hooks that are harmless."""
    if type(module) is not kind:
        return False
    state = module.__dict__
    if (
        "forward" in state
        or state["_forward_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
    ):
        return False
    hooks = state["_forward_pre_hooks"]
    return not hooks or all(map(is_harmless, hooks.values()))
