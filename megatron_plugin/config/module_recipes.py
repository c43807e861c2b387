"""`quant_recipe`: Megatron matches modules by name, and gives each a precision of its own."""

from collections.abc import Iterator
from typing import Any

from megatron.core.extensions.transformer_engine import TEQuantizationParams
from megatron.core.quantization.quant_config import MatchContext, QuantizationConfig
from megatron.core.transformer import TransformerConfig

from megatron_plugin.config import options
from megatron_plugin.runtime.refusal import unsupported
from te_backend.fp8.recipes import RECIPES, Recipe


def overridden(
    recipe: Recipe | None, params: TEQuantizationParams | None, chosen: options.Options
) -> Recipe | None:
    """The recipe of a module that would otherwise have `recipe`."""
    if params is None:
        return recipe
    own = params.training_recipe
    if not (own.override_quantized_autocast if recipe else own.override_nonquantized_autocast):
        return recipe
    if (name := _name_of(own)) is None:
        return None
    fields: dict[str, Any] = {"format": own.fp8_format}
    return RECIPES[name](
        **fields, fast_forward=chosen.fast_forward, fast_backward=chosen.fast_backward
    )


def problems(config: TransformerConfig) -> Iterator[str]:
    if config.quant_recipe is None or config.use_kitchen:  # That is refused by its own name.
        return
    if config.fp8_param:
        yield unsupported("quant_recipe with fp8_param; turn one off")
    for key, entry in config.quant_recipe.configs.items():
        try:
            params = TEQuantizationParams.parse_from_config(
                QuantizationConfig(entry, MatchContext("", None), key)
            )
        except ValueError as error:
            yield f"quant_recipe's entry {key!r} is not valid: {error}"
            continue
        for what in _unsupported(params, config):
            yield unsupported(f"{what} in quant_recipe's entry {key!r}")


def _unsupported(params: TEQuantizationParams, config: TransformerConfig) -> Iterator[str]:
    own = params.training_recipe
    if (name := _name_of(own)) not in (None, "tensorwise", "blockwise"):
        yield f"fp8_quantization_recipe={name!r} (choose 'tensorwise' or 'blockwise')"
    if name == "tensorwise" and config.batch_invariant_mode:
        yield "batch_invariant_mode with tensorwise scaling (choose 'blockwise')"
    if own.fp8_format not in ("e4m3", "hybrid"):
        yield f"fp8_format={own.fp8_format!r} (choose 'e4m3' or 'hybrid')"
    for field in ("fp4_quantization_recipe", "recipe_attrs", "fp8_param", "fp4_param"):
        if getattr(own, field, None):
            yield f"{field} (leave it out)"
    if params.evaluation_recipe not in (None, own):
        yield "an evaluation_recipe that differs from training's (leave it out)"


def _name_of(recipe: Any) -> str | None:
    return getattr(recipe.fp8_quantization_recipe, "value", recipe.fp8_quantization_recipe)
