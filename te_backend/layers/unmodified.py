"""When a fused block may do a module's work without calling it."""

import gc
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version
from torch.nn.modules import module as torch_modules

Packages = tuple[str, ...]  # prefixes of module names, whose code a block knows how to stand in for

OWN_PACKAGE = ("te_backend.",)
STOCK_PACKAGES = (*OWN_PACKAGE, "megatron_plugin.", "megatron.core.")  # nothing of a user's


class _Survey(NamedTuple):
    """What a class's methods were found to be, while `namespaces` keep their `versions`."""

    namespaces: list[dict[str, Any]]
    versions: list[int]
    methods: frozenset[str]
    is_patched: bool


_surveys: dict[tuple[type, Packages], _Survey] = {}


def is_unmodified(
    module: Any,
    kind: type,
    is_harmless: Callable[[Any], bool] = lambda hook: False,
    packages: Packages = OWN_PACKAGE,
) -> bool:
    """Nobody has replaced, wrapped, patched or hooked it, but for harmless forward pre-hooks."""
    if type(module) is not kind:
        return False
    state = module.__dict__
    if (
        state["_forward_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
        or is_patched(module, packages)
    ):
        return False
    hooks = state["_forward_pre_hooks"]
    return not hooks or all(map(is_harmless, hooks.values()))


def is_patched(module: object, packages: Packages) -> bool:
    """Whether a method that `forward` might call comes from outside `packages`, be it set on the
    module, on its class or on a base class."""
    if torch.compiler.is_dynamo_compiling():
        return _is_patched_uncompiled(module, packages)
    key, state = (type(module), packages), module.__dict__
    survey = _surveys.get(key)
    if survey is None or [*map(dict_version, survey.namespaces)] != survey.versions:
        survey = _surveys[key] = _survey(*key)
    if survey.is_patched:
        return True
    if state.keys().isdisjoint(survey.methods):
        return False
    return not all(is_from(state[name], packages) for name in survey.methods.intersection(state))


# The compiler can neither trace that question nor take a module for a constant.
_is_patched_uncompiled = torch.compiler.disable(is_patched)


def is_from(function: Any, packages: Packages) -> bool:
    """Goes by where the code lies, since `functools.wraps` gives a patch the original's names."""
    function = getattr(function, "__func__", function)
    if type(function) is not FunctionType:
        return False
    home, wrapped = function.__globals__.get("__name__", ""), getattr(function, "__wrapped__", None)
    if wrapped is None:
        return home.startswith(packages)
    return home.startswith((*packages, "torch._dynamo.")) and is_from(wrapped, packages)


def _survey(kind: type, packages: Packages) -> _Survey:
    # `vars` of a class is a read-only proxy. Only the dictionary behind it has a version.
    proxies = [vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__]
    namespaces = gc.get_referents(*proxies)
    methods = [
        (name, value)
        for namespace in namespaces
        for name, value in namespace.items()
        if _may_run_in_forward(name, value)
    ]
    return _Survey(
        namespaces,
        [*map(dict_version, namespaces)],
        frozenset(name for name, _ in methods),
        not all(is_from(method, packages) for _, method in methods),
    )


def _may_run_in_forward(name: str, value: Any) -> bool:
    if isinstance(value, type | property) or "state_dict" in name:
        return False
    is_method = callable(value) or hasattr(value, "__get__")
    return is_method and (name == "__call__" or not name.startswith("__"))
