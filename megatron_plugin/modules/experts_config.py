"""The config of Megatron's grouped experts, which would reach for TE or refuse what we can do."""

import copy
import functools
from collections.abc import Callable

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

_SHOWN: dict[str, Callable[[dict[str, object]], object]] = {
    "fp8": lambda fields: None,
    "fine_grained_activation_offloading": lambda fields: False,
    "bias_dropout_fusion": lambda fields: False,
    "use_transformer_engine_op_fuser": lambda fields: False,
    "moe_use_grouped_tensor": lambda fields: False,
    "bias_activation_fusion": lambda fields: (  # The experts' GELU is exact.
        fields["bias_activation_fusion"] and fields["activation_func"] is not F.gelu
    ),
}


def config_without_te(config: TransformerConfig) -> TransformerConfig:
    """A view that shares the config's fields, so that later changes reach both. It shows other
    values for a few, and has the config itself as `linear_config`."""
    config = getattr(config, "linear_config", config)
    view: TransformerConfig = object.__new__(_view_class(type(config)))  # type: ignore[arg-type]
    object.__setattr__(view, "__dict__", vars(config))
    object.__setattr__(view, "linear_config", config)
    return view


@functools.cache
def _view_class(kind: type) -> type:
    namespace = {
        "__slots__": ("linear_config",),
        "__copy__": lambda view: config_without_te(copy.copy(view.linear_config)),
        "__reduce_ex__": lambda view, protocol: (config_without_te, (view.linear_config,)),
        **{name: _field(name) for name in _SHOWN},
    }
    return type(kind.__name__, (kind,), namespace)


def _field(name: str) -> property:
    return property(
        lambda view: _SHOWN[name](vars(view)), lambda view, value: vars(view).update({name: value})
    )
