"""A stand-in for the `transformer_engine` package, which frameworks import unguarded.

It exists only in a process where the backend is on and TE is absent. Megatron's own modules do not
see it, since they would go on to ask for much more of TE.
"""

import enum
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import NoReturn

from megatron.core.utils import local_multi_tensor_applier
from torch import nn

from megatron_plugin.config import overlap_settings, recipe
from megatron_plugin.modules import grouped_linear, linear, norm
from megatron_plugin.patches.optimizer import multi_tensor_l2norm
from megatron_plugin.runtime import import_hook
from megatron_plugin.runtime.refusal import Refusal
from te_backend.optimizer import FusedAdam

PACKAGE = "transformer_engine"
_MACHINERY = ("importlib", "frozen_importlib")

Switch = Callable[..., object]


def fp8_autocast(enabled: bool = True, *_: object, **__: object) -> AbstractContextManager[None]:
    if enabled:
        raise Refusal(_unserved("pytorch.fp8_autocast(enabled=True)", "set fp8 in the config"))
    return recipe.without_fp8_passes()


def fp8_model_init(enabled: bool = True, *_: object, **__: object) -> AbstractContextManager[None]:
    if enabled:
        cure = "set fp8_param in the config"
        raise Refusal(_unserved("pytorch.fp8_model_init(enabled=True)", cure))
    return recipe.without_fp8_parameters()


def initialize_ub(*_: object, ub_cfgs: Mapping[str, object] | None = None, **__: object) -> None:
    """Our buffers are registered at first use, in whatever size and dtype that needs."""
    overlap_settings.select(ub_cfgs or None)


class UserBufferQuantizationMode(enum.Enum):
    NONE = "none"
    FP8 = "fp8"


def _unserved(name: str, cure: str = "turn off the feature that uses it") -> str:
    whole = f"{PACKAGE}.{name.removeprefix(f'{PACKAGE}.')}"
    return f"te-backend stands in for {PACKAGE}, but does not have {whole}; {cure}"


class _UnservedType(type):
    """A name that can be imported, subclassed and tested with `isinstance`, but not used."""

    te_name: str
    instances: tuple[type, ...]

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise Refusal(_unserved(cls.te_name))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, vars(cls).get("instances", ()))


def _unserved_names(path: str, *names: str, **of_ours: type) -> dict[str, type]:
    """Each of `of_ours` is the class of ours whose objects count as its instances."""
    kinds = dict.fromkeys(names, ()) | {name: (kind,) for name, kind in of_ours.items()}
    return {
        name: _UnservedType(
            name,
            (nn.Module,),
            {
                "te_name": f"{path}.{name}",
                "instances": instances,
                "__module__": f"{PACKAGE}.{path}",
            },
        )
        for name, instances in kinds.items()
    }


_OVERLAP = {"initialize_ub": initialize_ub}
# The functions by which a framework steers the layers.
SWITCHES: dict[str, Mapping[str, Switch]] = {
    "pytorch": {"fp8_autocast": fp8_autocast, "fp8_model_init": fp8_model_init, **_OVERLAP},
    "pytorch.module.base": _OVERLAP,
}
_MODES = {"UserBufferQuantizationMode": UserBufferQuantizationMode}

# Each module comes after its parent. Version 0 keeps every test for a feature of TE's false.
MODULES: dict[str, Mapping[str, object]] = {
    "": {"__version__": "0.0.0"},
    "common": {},
    "common.recipe": _unserved_names(
        "common.recipe",
        *("DelayedScaling", "Float8BlockScaling", "Float8CurrentScaling", "MXFP8BlockScaling"),
        "Format",
    ),
    "pytorch": {
        **SWITCHES["pytorch"],
        **_MODES,
        **_unserved_names(
            "pytorch",
            *("Float8BlockQuantizer", "Float8BlockwiseQTensor", "LayerNormMLP", "TransformerLayer"),
            GroupedLinear=grouped_linear.TEGroupedLinear,
            LayerNorm=norm.LayerNorm,
            LayerNormLinear=linear.TELayerNormColumnParallelLinear,
            Linear=linear.TELinear,
            RMSNorm=norm.RMSNorm,
        ),
    },
    "pytorch.attention": _unserved_names(
        "pytorch.attention", "_SplitAlongDim", "apply_rotary_pos_emb"
    ),
    "pytorch.module": {},
    # TE keeps a tensor of each weight's shape there, which frameworks free. Ours take no memory.
    "pytorch.module.base": {**_OVERLAP, **_MODES, "_dummy_wgrads": {}},
    "pytorch.ops": _unserved_names(
        "pytorch.ops",
        *("AddExtraInput", "ConstantScale", "Dropout", "LayerNorm", "Linear", "MakeExtraOutput"),
        *("RMSNorm", "Sequential"),
    ),
    "pytorch.optimizers": {
        "FusedAdam": FusedAdam,
        "multi_tensor_applier": local_multi_tensor_applier,
        "multi_tensor_l2norm": multi_tensor_l2norm,
    },
    "pytorch.optimizers.fused_adam": {"FusedAdam": FusedAdam},
}


class _Module(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_unserved(f"{self.__name__}.{name}"))


class _Importer:
    """Makes all the modules at the first import, since TE's `__init__` imports its parts too."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE or _is_asked_by_megatron():
            return None
        if name != PACKAGE:  # Under any other `name`, `from ... import` would swallow the message.
            raise ModuleNotFoundError(_unserved(name), name=PACKAGE)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, package: ModuleType) -> None:
        vars(package).update(MODULES[""])
        for path in filter(None, MODULES):
            name = f"{PACKAGE}.{path}"
            module = sys.modules[name] = _Module(name)
            spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
            vars(module).update(MODULES[path], __spec__=spec, __path__=[])
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, module)


def _is_asked_by_megatron() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").lstrip("_").startswith(_MACHINERY):
        frame = frame.f_back
    asker = frame.f_globals.get("__name__", "") if frame else ""
    return import_hook.is_megatron(asker) or import_hook.is_importing_megatron()


def install() -> None:
    import_hook.hidden_from_megatron += [f"{PACKAGE}.{path}".rstrip(".") for path in MODULES]
    sys.meta_path.insert(0, _Importer())
