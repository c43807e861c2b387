"""Selects the backend for a script that knows nothing of it.

`te_backend_startup.pth` runs this in every interpreter, so it imports nothing heavy, and touches
nothing unless the backend is selected.
"""

import os
import sys

from megatron_plugin import enable
from megatron_plugin.runtime import import_hook


def install() -> None:
    import_hook.enable_with_megatron(is_selected, enable)


def is_selected() -> bool:
    value = os.environ.get("TE_BACKEND", "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        from megatron_plugin.runtime import refusal

        refusal.hide_tracebacks()
        raise refusal.Refusal(f"TE_BACKEND is {value!r}; set it to 1 or 0")
    pairs = zip(sys.argv, sys.argv[1:], strict=False)
    return value in ("1", "true", "yes", "on") or ("--spec", "megatron_plugin") in pairs
