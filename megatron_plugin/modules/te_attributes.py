"""The attributes of TE's linear layers that Megatron and frameworks read and set.

Setting one is honoured or refused, and never ignored.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from megatron.core.extensions.transformer_engine import TEQuantizationParams
from megatron.core.quantization.quant_config import QuantizationConfig
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_plugin.modules.config_recipe import ConfigRecipe
from megatron_plugin.runtime.refusal import Refusal, unsupported
from te_backend.layers.core import LinearCore


def alias(path: str) -> property:
    """TE's name for an attribute of ours, which may lie one level down, as in `core.recipe`."""
    holder, _, name = path.rpartition(".")

    def set_(module: object, value: object) -> None:
        setattr(getattr(module, holder) if holder else module, name, value)

    return property(operator.attrgetter(path), set_)


def fixed(name: str, get: Callable[[Any], object]) -> property:
    """An attribute that the constructor decides. It can only be set to the value that it has."""

    def set_(module: object, value: object) -> None:
        if value != get(module):
            raise cannot_set(module, name, value)

    return property(get, set_)


def cannot_set(module: object, name: str, value: object) -> Refusal:
    what = f"setting {name}={value!r} on a {type(module).__name__} that has been built"
    return Refusal(unsupported(f"{what}; build the module with that setting instead"))


def refuse_keywords(module: object, **asked_for: object) -> None:
    """Constructor keywords of Megatron's that only TE acts on."""
    for name, value in asked_for.items():
        if value:
            raise Refusal(unsupported(f"{name} in a {type(module).__name__}; leave it out"))


def returned_bias(bias: Tensor | None) -> Tensor | None:
    """What a layer returns of a bias that it has not added.

    A checkpoint runs the layer with gradients off, and then makes itself the origin of whatever
    came back. Were that the parameter, its gradient would lead back into the checkpoint for ever.
    """
    return bias if bias is None or torch.is_grad_enabled() else bias.view_as(bias)


class LinearAttributes:
    """Those that dense and grouped layers share."""

    config: TransformerConfig
    core: LinearCore
    skip_bias_add: bool
    use_bias: Any
    _tp_group: ProcessGroup | None

    fuse_wgrad_accumulation = alias("core.accumulate_main_grad")
    # Megatron sets this where it recomputes the input, so that no FP8 copy is kept.
    save_original_input = alias("_keeps_input")
    apply_bias = fixed("apply_bias", lambda layer: layer.use_bias and not layer.skip_bias_add)
    fp8 = fixed("fp8", lambda layer: layer.core.recipe is not None)
    params_dtype = fixed("params_dtype", lambda layer: next(layer.parameters()).dtype)
    symmetric_ar_type = fixed("symmetric_ar_type", lambda layer: None)
    te_quant_params = fixed("te_quant_params", lambda layer: layer.core.recipe_source.own)
    tp_group = fixed("tp_group", lambda layer: layer._tp_group)

    @property
    def te_return_bias(self) -> bool:
        return self.skip_bias_add and self.use_bias

    @te_return_bias.setter
    def te_return_bias(self, value: bool) -> None:
        self.skip_bias_add = value

    return_bias = te_return_bias

    @property
    def disable_parameter_transpose_cache(self) -> bool:
        return not self.core.caches_weight

    @disable_parameter_transpose_cache.setter
    def disable_parameter_transpose_cache(self, value: bool) -> None:
        self.core.caches_weight = not value

    @property
    def is_first_microbatch(self) -> bool:
        """Whether the next pass casts the weight anew, rather than taking the step's FP8 copy."""
        return self.core.weight_cast is None or self.core.weight_cast._made_from is None

    @is_first_microbatch.setter
    def is_first_microbatch(self, value: bool | None) -> None:
        if value is not False and self.core.weight_cast:
            self.core.weight_cast.invalidate()

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        self.tp_group = tp_group

    def finish_init(self, quantization_config: QuantizationConfig | None) -> None:
        """A model calls it with the entry of `quant_recipe` that matches this module's name."""
        entry = quantization_config
        own = None if entry is None else TEQuantizationParams.parse_from_config(entry)
        cast(ConfigRecipe, self.core.recipe_source).override(self.core, own)

    def backward_dw(self) -> None:
        """Computes the weight gradients that `delay_wgrad_compute` has held back."""
        self.core.delayed_grads.compute()

    def _delay_grads_of(self, weights: Iterable[Tensor]) -> None:
        if self.config.delay_wgrad_compute:
            self.core.delayed_grads.is_on = True
            for weight in weights:  # DDP's hook must wait for them.
                vars(weight)["delayed_grads"] = self.core.delayed_grads
