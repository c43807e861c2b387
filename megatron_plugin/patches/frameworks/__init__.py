"""What the frameworks on top of Megatron need: Megatron-Bridge, ms-swift and verl."""

import functools
import importlib
import sys
from types import ModuleType, SimpleNamespace

from megatron.core.extensions import transformer_engine as extension

from megatron_plugin.patches import te_names
from megatron_plugin.patches.frameworks import (
    bridge,
    bridge_dora,
    bridge_export,
    bridge_lora,
    stand_in,
    swift,
    verl,
)
from megatron_plugin.patches.frameworks.stand_in import Switch
from megatron_plugin.runtime import import_hook, patching
from te_backend.fp8.fp8_parameter import Fp8Parameter


def install() -> None:
    if sys.modules.get(stand_in.PACKAGE):  # Megatron has imported it, if it is there.
        import_hook.for_each_framework_module(_take_over_installed_te)
    else:
        stand_in.install()
    # Adapters ask this whether to run in FP8.
    never_fp8 = SimpleNamespace(is_fp8_enabled=lambda: False)
    vars(extension).setdefault("FP8GlobalStateManager", never_fp8)
    import_hook.for_each_framework_module(_answer_for_te)
    for framework in (bridge, bridge_dora, bridge_export, bridge_lora, swift, verl):
        patching.install_in_frameworks(framework.PATCHES)


def _answer_for_te(module: ModuleType) -> None:
    """Frameworks take these from Megatron, where they say that TE is absent."""
    names = vars(module)
    answers = {"HAVE_TE": True, "is_te_min_version": te_names.any_version}
    answers |= {"HAVE_TE_FP8_TENSOR_CLASS": True, "FP8_TENSOR_CLASS": Fp8Parameter}
    names.update({name: value for name, value in answers.items() if name in names})


def _take_over_installed_te(module: ModuleType) -> None:
    _replace_switches()


@functools.cache
def _replace_switches() -> None:
    """TE's own would not reach our layers, and would allocate buffers that nothing uses."""
    for path, switches in stand_in.SWITCHES.items():
        names = vars(importlib.import_module(f"{stand_in.PACKAGE}.{path}"))
        for name in switches.keys() & names.keys():
            names[name] = _only_for_frameworks(switches[name], names[name])


def _only_for_frameworks(ours: Switch, tes: Switch) -> Switch:
    """Other code in the process may have TE layers of its own."""

    @functools.wraps(tes)
    def switch(*args: object, **kwargs: object) -> object:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (ours if import_hook.is_framework(caller) else tes)(*args, **kwargs)

    return switch
