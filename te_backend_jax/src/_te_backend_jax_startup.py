"""Turns FP8 on in Paxml, if ENABLE_TE and ENABLE_FP8 are set when Praxis is imported.

te_backend_jax_startup.pth runs this in every interpreter. So it lies outside the package, which
imports JAX, and imports only what Python has already loaded.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The function in te_backend_jax.pax that follows each module's import.
PATCHES = {"praxis.layers": "patch_layers", "paxml.trainer_lib": "patch_trainer"}


def install() -> None:
    if _Finder not in map(type, sys.meta_path):  # A venv may read its .pth files twice.
        sys.meta_path.insert(0, _Finder())


def is_set(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{name} is {value!r}; set it to 1 or 0")
    return value in ("1", "true", "yes", "on")


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in PATCHES or not (is_set("ENABLE_TE") and is_set("ENABLE_FP8")):
            return None
        for finder in sys.meta_path:
            spec: Any = finder is not self and finder.find_spec(name, path, target)
            if spec:
                spec.loader = _PatchingLoader(spec.loader)
                return spec
        return None


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        from te_backend_jax import pax

        getattr(pax, PATCHES[module.__name__])(module)
