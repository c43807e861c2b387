"""Probes of the installed Megatron. Code asks them what is there, and never for a version."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, cast

import megatron
from megatron.core import package_info

if TYPE_CHECKING:
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.transformer import TransformerConfig
    from torch import nn

VERSION = package_info.__version__.partition("+")[0]  # A checkout appends its commit.
TESTED_RELEASES = ("0.16", "0.17", "0.18", "0.19", "0.20", "0.21")
IS_TESTED = f"{package_info.MAJOR}.{package_info.MINOR}" in TESTED_RELEASES


@functools.cache
def has_module(name: str) -> bool:
    """Whether `megatron.<name>` exists. Nothing is imported, since some modules take seconds."""
    # A checkout and an installed wheel share `megatron`, so each level is looked up on its own.
    places = list(megatron.__path__)
    for part in name.split("."):
        found = (PathFinder.find_spec(part, [place]) for place in places)
        if (spec := next(filter(None, found), None)) is None:
            return False
        places = list(spec.submodule_search_locations or ())
    return True


def find(target: str) -> Any:
    """The object at `module:name` or `module:Class.name` under `megatron.`, or else None."""
    module, _, path = target.partition(":")
    if not has_module(module):
        return None
    found: object = importlib.import_module(f"megatron.{module}")
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def trainer_flag(name: str) -> Any:
    """None unless Megatron's trainer has parsed that flag. The trainer is not imported."""
    flags = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    return getattr(flags, name, None)


def accepts(function: Callable[..., object], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def source_has(target: str, text: str) -> bool:
    """For a difference that shows only in a function's body."""
    function = find(target)
    return function is not None and text in inspect.getsource(function)


def schedule_empties_inputs() -> bool:
    """Whether a schedule node's `free_input` takes the memory away from autograd too."""
    return not find("core.pipeline_parallel.utils:ScheduleNodeInputWrapper")


def innermost(model: "nn.Module") -> "LanguageModule":
    """The model inside its wrappers. Megatron's `unwrap_model` stops at its own FSDP."""
    while "module" in getattr(model, "_modules", ()):
        model = model.get_submodule("module")
    return cast("LanguageModule", model)


def enum_name(value: object) -> Any:
    """Megatron holds a choice as a string at first, and may turn it into an enum later."""
    return getattr(value, "name", value)


def cuda_graph_modules(config: "TransformerConfig") -> set[str]:
    """The parts of a layer that are graphed one by one. None stands for whole layers."""
    parts = getattr(config, "cuda_graph_modules", None) or getattr(config, "cuda_graph_scope", None)
    if not isinstance(parts, list | tuple):
        parts = enum_name(parts).split(",") if parts else ()
    return {*map(enum_name, parts)} - {"full"}


def cuda_graph_impl(config: "TransformerConfig") -> str:
    """Some releases spell "full_iteration" as a scope of "local"."""
    is_whole = config.cuda_graph_impl == "local" and "full_iteration" in cuda_graph_modules(config)
    return "full_iteration" if is_whole else config.cuda_graph_impl
