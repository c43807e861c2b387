"""Watches Megatron's modules being imported. `te_backend_startup.pth` runs this in every
interpreter, so it imports nothing, and touches nothing unless the backend is selected."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_listeners: list[Callable[[ModuleType], None]] = []


def install() -> None:
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def for_each_megatron_module(listener: Callable[[ModuleType], None]) -> None:
    """Calls `listener` with every Megatron module, now or as soon as it has been imported."""
    install()
    _listeners.append(listener)
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None) if name.startswith("megatron.") else None
        if spec is not None and spec.name == name and name not in _Watcher.running:
            listener(module)


def is_selected() -> bool:
    value = os.environ.get("TE_BACKEND", "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"TE_BACKEND is {value!r}; set it to 1 or 0")
    pairs = zip(sys.argv, sys.argv[1:], strict=False)
    return value in ("1", "true", "yes", "on") or ("--spec", "megatron_plugin") in pairs


class _Watcher:
    running: set[str] = set()  # noqa: RUF012  (modules whose code has not yet run to its end)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if not name.startswith("megatron."):
            return None
        if not (_listeners or is_selected()):
            if "megatron.core" in sys.modules:  # now only `enable` can select it, and that installs
                # A new list, since the import system is going through this one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):  # 3.11 allows older finders
                continue
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _ReportingLoader(spec.loader)
                return spec
        return None


class _ReportingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        _Watcher.running.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _Watcher.running.discard(name)
        for listener in _listeners:
            listener(module)
        if name == "megatron.core" and is_selected():
            from megatron_plugin import enable

            enable()
