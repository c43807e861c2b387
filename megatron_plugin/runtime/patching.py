"""Applies hooks to Megatron's modules, whether or not they have been imported yet."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from megatron_plugin.startup import for_each_megatron_module

Original = Callable[..., Any]
Replacer = Callable[[Any], Any]

BLOCKS = (  # the classes that hold a pipeline stage's layers
    "core.transformer.transformer_block:TransformerBlock",
    "core.models.hybrid.hybrid_block:HybridStack",
)


class Hook(NamedTuple):
    """Replaces `module:name` or `module:Class.name`, under `megatron.`, by `replace(original)`.

    `everywhere` also reaches the modules that have already imported the name. `absent` marks a
    name that Megatron's code uses but defines only where TE or Apex is installed.
    """

    target: str
    replace: Replacer
    reason: str
    everywhere: bool = False
    absent: bool = False

    @property
    def module(self) -> str:
        return "megatron." + self.target.partition(":")[0]

    def locate(self, module: ModuleType) -> tuple[Any, str]:
        """The object that holds the name, and the name."""
        *path, name = self.target.partition(":")[2].split(".")
        owner = getattr(module, path[0], None) if path else module
        if owner is None or not (self.absent or hasattr(owner, name)):
            raise self._moved()
        return owner, name

    def check_module(self, package: ModuleType) -> None:
        """A module that has moved is never imported, so its hook would silently do nothing."""
        *folders, name = self.module.removeprefix(f"{package.__name__}.").split(".")
        places = [os.path.join(root, *folders) for root in package.__path__]
        if PathFinder.find_spec(name, places) is None:
            raise self._moved()

    def _moved(self) -> ImportError:
        from megatron_plugin.runtime.compat import ADVICE  # which imports this file

        return ImportError(
            f"te-backend hooks megatron.{self.target}, which this Megatron lacks; {ADVICE}"
        )

    def apply(self, module: ModuleType) -> None:
        owner, name = self.locate(module)
        original = getattr(owner, name, None)
        replacement = self.replace(original)
        setattr(owner, name, replacement)
        for other in list(sys.modules.values()) if self.everywhere else ():
            if isinstance(other, ModuleType) and vars(other).get(name) is original:
                setattr(other, name, replacement)


def by(value: Any) -> Replacer:
    return lambda _: value


def around(wrapper: Callable[..., Any]) -> Replacer:
    """`wrapper` gets the original function, and then the arguments."""

    def replace(original: Any) -> Any:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return wrapped

    return replace


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def install(hooks: Sequence[Hook]) -> None:
    def apply_to(module: ModuleType) -> None:
        for hook in hooks:
            if hook.module == module.__name__:
                hook.apply(module)
            elif hook.module.split(".")[:2] == module.__name__.split("."):
                hook.check_module(module)

    for_each_megatron_module(apply_to)
