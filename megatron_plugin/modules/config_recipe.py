"""Keeps each layer's recipe in step with Megatron's config, which is read on every pass."""

import operator

from megatron.core.extensions.transformer_engine import TEQuantizationParams
from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.transformer import TransformerConfig
from torch import nn

from megatron_plugin.config import options
from megatron_plugin.config.module_recipes import overridden
from megatron_plugin.config.recipe import (
    are_fp8_parameters_off,
    are_fp8_passes_off,
    is_building_bf16_layer,
    recipe_in,
)
from megatron_plugin.config.summary import announce
from megatron_plugin.config.validation import check_config
from megatron_plugin.runtime.refusal import Refusal
from te_backend.fp8.recipes import Recipe, weight_scaling
from te_backend.layers.core import LinearCore
from te_backend.layers.owner import CoreOwner

# Megatron reads these on every pass too, so setting one later must be refused as well.
_REFUSED_FIELDS = ("fp4", "fp8_multi_head_attention")
_fp8_fields = operator.attrgetter(
    "fp8",
    "fp8_recipe",
    "fp8_wgrad",
    "fp8_margin",
    "fp8_amax_history_len",
    "fp8_amax_compute_algo",
    "first_last_layers_bf16",
    "num_layers_at_start_in_bf16",
    "num_layers_at_end_in_bf16",
    "fp8_dot_product_attention",
    *_REFUSED_FIELDS,
)


class ConfigRecipe:
    """The `recipe_source` of a core, or of attention. It is made while the layer is built."""

    def __init__(self, config: TransformerConfig) -> None:
        self._config, self._fields, self._options = config, _fp8_fields(config), options.selected()
        self._was_built_in_bf16 = is_building_bf16_layer()
        self._had_fp8_attention = config.fp8_dot_product_attention
        self._has_fp8_weights = config.fp8_param and not are_fp8_parameters_off()
        self._layer_index: int | None = None
        self.own: TEQuantizationParams | None = None  # What `quant_recipe` has for this module.
        self._suspended: Recipe | None = None  # The recipe that a framework has turned off for now.

    def __call__(self, core: LinearCore) -> None:
        is_off = are_fp8_passes_off()
        if self._suspended and not is_off:
            core.set_recipe(self._suspended)
            self._suspended = None
        if not is_off and (fields := _fp8_fields(self._config)) != self._fields:
            self._follow_config(core)
            self._fields = fields
        if is_off and core.recipe:
            if obstacle := self._obstacle(recasts_weights=True):
                raise Refusal(
                    f"te-backend does not support fp8_autocast(enabled=False) with {obstacle}"
                )
            self._suspended = core.recipe
            core.set_recipe(None)

    def has_fp8_attention(self) -> bool:
        config = self._config
        if not (config.fp8_dot_product_attention and config.fp8):
            return False
        return not (are_fp8_passes_off() or self._stays_in_bf16())

    def _stays_in_bf16(self) -> bool:
        if self._layer_index is None:
            return self._was_built_in_bf16
        return is_first_last_bf16_layer(self._config, self._layer_index)

    def _wanted_recipe(self) -> Recipe | None:
        recipe = None if self._stays_in_bf16() else recipe_in(self._config, self._options)
        return overridden(recipe, self.own, self._options)

    def _follow_config(self, core: LinearCore) -> None:
        config = self._config
        check_config(config)
        recipe = self._wanted_recipe()
        if recipe != core.recipe or config.fp8_dot_product_attention != self._had_fp8_attention:
            before, after = (x and weight_scaling(x) for x in (core.recipe, recipe))
            if obstacle := self._obstacle(recasts_weights=bool(before) and after != before):
                raise Refusal(
                    f"the config's FP8 settings were changed after the model was built, which "
                    f"te-backend does not support with {obstacle}; set them before building it"
                )
            if recipe != core.recipe:
                core.set_recipe(recipe)
            self._had_fp8_attention = config.fp8_dot_product_attention
            announce(config)

    def follow(self, config: TransformerConfig, layer_index: int | None) -> None:
        """Some modules get a copy of the config, but run in the FP8 context of the original."""
        if _fp8_fields(config) == self._fields:
            self._config = config
        if layer_index is not None:
            self._layer_index = layer_index

    def override(self, core: LinearCore, own: TEQuantizationParams | None) -> None:
        if own is not None or self.own is not None:
            self.own = own
            core.set_recipe(self._wanted_recipe())

    def _obstacle(self, recasts_weights: bool) -> str | None:
        config, chosen = self._config, self._options
        obstacles = {
            "CUDA graphs, which would replay the old recipe": config.cuda_graph_impl != "none",
            "fp8_param, whose weights exist only in FP8": self._has_fp8_weights and recasts_weights,
            "statistics, dumps or interventions, whose rules were read for the old recipe": (
                options.has_debug_rules(chosen)
            ),
        }
        return next((name for name, present in obstacles.items() if present), None)


def configure_core(core: LinearCore, config: TransformerConfig) -> None:
    core.caches_weight = not config.disable_parameter_transpose_cache
    core.recipe_source = ConfigRecipe(config)


def follow(module: nn.Module, config: TransformerConfig, layer_index: int | None = None) -> None:
    for owner in module.modules():
        holder = owner.core if isinstance(owner, CoreOwner) else owner
        if isinstance(source := getattr(holder, "recipe_source", None), ConfigRecipe):
            source.follow(config, layer_index)
