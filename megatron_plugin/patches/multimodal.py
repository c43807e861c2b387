"""Megatron's vision towers and projector, and the LLaVA and MIMO models that hold them."""

import inspect
from types import SimpleNamespace
from typing import TYPE_CHECKING

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from torch import nn

from megatron_plugin.config import options, validation
from megatron_plugin.config.recipe import recipe_in
from megatron_plugin.modules import config_recipe, packed_sequences
from megatron_plugin.modules.norm import TENorm
from megatron_plugin.patches.te_names import any_version, init_with_our_classes
from megatron_plugin.runtime import compat, patching
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Original,
    Patch,
    replace_with,
    when_used,
    wrap,
)
from megatron_plugin.runtime.refusal import Refusal, unsupported
from te_backend.layers.owner import CoreOwner

if TYPE_CHECKING:
    from megatron.core.models.mimo import MimoModel, MimoModelConfig
    from megatron.core.models.multimodal.llava_model import LLaVAModel
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel
    from megatron.core.models.vision.multimodal_projector import MultimodalProjector

VISION, LLAVA, MIMO = "vision towers and projectors", "LLaVAModel", "MimoModel"
CLIP_NORMS = ("ln_pre_impl", "ln_post_impl")
OUTSIDE_THE_LAYERS = -1  # This is the layer number that `get_fp8_context` has by default.


def _clip_init(original: Original, tower: "CLIPViTModel", *args: object, **kwargs: object) -> None:
    call = inspect.signature(original).bind(tower, *args, **kwargs)
    for name in CLIP_NORMS:
        call.arguments.setdefault(name, TENorm)
    original(*call.args, **call.kwargs)


def _tower_init(original: Original, tower: MegatronModule, *args: object, **kwargs: object) -> None:
    patching.require(VISION)
    init_with_our_classes(original, tower, *args, **kwargs)
    if (
        tower.config.fp8
        and any(tower.get_submodule("decoder.layers").children())
        and not _our_linears(tower)
    ):
        raise Refusal(
            f"fp8 is set in the config of a {type(tower).__name__}, but it has Megatron's local "
            "layers, which ignore it; use get_vit_layer_with_transformer_engine_spec, or set fp8 "
            "to None in that config"
        )


def _projector_init(
    original: Original,
    projector: "MultimodalProjector",
    config: TransformerConfig,
    *args: object,
    **kwargs: object,
) -> None:
    patching.require(VISION)
    init_with_our_classes(original, projector, config, *args, **kwargs)
    linears = _our_linears(projector)
    # Megatron builds it as layer 0, which `first_last_layers_bf16` spares, but runs it as no layer.
    config_recipe.follow(projector, config, OUTSIDE_THE_LAYERS)
    for linear in linears:
        if linear.core.recipe is None:
            linear.core.set_recipe(recipe_in(config, options.selected()))
    # This is no refusal, because an affine projector can only be built from a local layer.
    if config.fp8 and not linears:
        notice("the projector has Megatron's local layers, so it does not compute in FP8")


def _our_linears(module: nn.Module) -> list[CoreOwner]:
    return [child for child in module.modules() if isinstance(child, CoreOwner)]


def _llava_init(original: Original, model: "LLaVAModel", *args: object, **kwargs: object) -> None:
    patching.require(LLAVA)
    init_with_our_classes(original, model, *args, **kwargs)
    if not model.add_decoder:
        _refuse_statistics("a LLaVAModel that has add_decoder=False")


def _mimo_init(
    original: Original,
    model: "MimoModel",
    mimo_config: "MimoModelConfig",
    *args: object,
    **kwargs: object,
) -> None:
    patching.require(MIMO)
    config = mimo_config.language_model_spec.params["config"]
    if validation.uses_backend(config) and getattr(mimo_config, "module_to_grid_map", None):
        _refuse_statistics("a MimoModel that has a module_to_grid_map")
    original(model, mimo_config, *args, **kwargs)


def _refuse_statistics(model: str) -> None:
    """They are gathered from a language model on every rank, by Megatron's global groups."""
    if options.has_debug_rules(options.selected()):
        raise Refusal(unsupported(f"statistics, dumps or interventions in {model}; leave them out"))


def _packed_context_parallelism(module: str, flag: str, if_missing: IfMissing) -> list[Patch]:
    tex = SimpleNamespace(thd_get_partitioned_indices=packed_sequences.partitioned_indices)
    return [
        Patch(
            f"{module}:{name}",
            replace_with(value),
            "TE's extension divides packed sequences among context-parallel ranks",
            if_missing=if_missing,
        )
        for name, value in {"tex": tex, flag: True, "is_te_min_version": any_version}.items()
    ]


_CLIP = "core.models.vision.clip_vit_model:CLIPViTModel"
_VIT = "core.models.vision.vit_model"
_LLAVA = "core.models.multimodal.llava_model"
_CHECKS = "Megatron's local layers would ignore `fp8`"

FEATURES = (
    Feature(
        VISION,
        [
            Patch(
                f"{_CLIP}.__init__",
                wrap(_clip_init, reads=CLIP_NORMS),
                "without TE, its default norm is torch's, which does not take a config",
            ),
            Patch(f"{_CLIP}.__init__", wrap(_tower_init), _CHECKS),
            Patch("core.models.vision.radio:RADIOViTModel.__init__", wrap(_tower_init), _CHECKS),
            *(
                Patch(
                    f"{_VIT}:{tower}.__init__",
                    wrap(_tower_init),
                    _CHECKS,
                    when=compat.has_module(_VIT),
                )
                for tower in ("ViTModel", "QwenVLViTModel", "KimiViTModel")
            ),
            Patch(
                "core.models.vision.multimodal_projector:MultimodalProjector.__init__",
                wrap(_projector_init),
                "it is built in one FP8 context, and runs in another",
            ),
        ],
        is_configured=when_used,
        owned_modules=("core.models.vision.",),
    ),
    Feature(
        LLAVA,
        [
            Patch(
                f"{_LLAVA}:LLaVAModel.__init__",
                wrap(_llava_init),
                "it looks for TE's attention in a spec that may be older than `enable`",
            ),
            *_packed_context_parallelism(_LLAVA, "HAVE_TEX", IfMissing.DEFINE),
        ],
        is_configured=when_used,
        owned_modules=("core.models.multimodal.",),
    ),
    Feature(
        MIMO,
        [
            Patch(
                "core.models.mimo.model.base:MimoModel.__init__",
                wrap(_mimo_init),
                "statistics would wait for ever for a rank that has no language model",
            ),
            *_packed_context_parallelism(
                "core.models.mimo.partition.utils", "_HAVE_TEX", IfMissing.SKIP
            ),
        ],
        is_configured=when_used,
        owned_modules=("core.models.mimo.",),
    ),
)
