"""Which FP8 recipe a layer gets, from Megatron's config."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.transformer import TransformerConfig

from megatron_plugin.config import options
from te_backend import DelayedScaling
from te_backend.fp8.recipes import RECIPES, Recipe

_building_bf16_layer: ContextVar[bool] = ContextVar("building_bf16_layer", default=False)


def recipe_name(config: TransformerConfig) -> str:
    return str(getattr(config.fp8_recipe, "value", config.fp8_recipe))


def recipe_of(config: TransformerConfig) -> Recipe | None:
    """The recipe of the layer that is being built."""
    return None if is_building_bf16_layer() else recipe_in(config, options.selected())


def is_building_bf16_layer() -> bool:
    return _building_bf16_layer.get()


def recipe_in(config: TransformerConfig, chosen: options.Options) -> Recipe | None:
    if not config.fp8:
        return None
    kind = RECIPES[recipe_name(config)]
    fields: dict[str, Any] = {
        "format": config.fp8,
        "fp8_wgrad": config.fp8_wgrad,
        "fast_forward": chosen.fast_forward,
        "fast_backward": chosen.fast_backward,
    }
    if kind is DelayedScaling:
        fields["history_length"] = config.fp8_amax_history_len
        fields["algorithm"] = config.fp8_amax_compute_algo
        fields["margin"] = config.fp8_margin
    return kind(**fields)


def fp8_context(
    config: TransformerConfig, layer_no: int = -1, is_init: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Megatron builds and runs each layer inside this. Only building needs it: it is how a linear
    layer learns that it is one of `first_last_layers_bf16`."""
    if is_init and is_first_last_bf16_layer(config, layer_no):
        return _bf16_layer()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _bf16_layer() -> Iterator[None]:
    token = _building_bf16_layer.set(True)
    try:
        yield
    finally:
        _building_bf16_layer.reset(token)
