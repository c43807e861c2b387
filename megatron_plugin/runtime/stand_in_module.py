"""Answers an import that Megatron makes inside a function."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def stand_in_module(name: str, **contents: object) -> Iterator[None]:
    """Only for a moment, since other code takes an importable TE or Apex for a whole one."""
    hidden = {name: sys.modules[name]} if name in sys.modules else {}
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(contents)
    try:
        yield
    finally:
        del sys.modules[name]
        sys.modules.update(hidden)
