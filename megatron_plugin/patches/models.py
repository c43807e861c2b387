"""The rows of the hook table for what lies outside a layer spec, model by model."""

import inspect
import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from packaging.version import Version

from megatron_plugin.config import validation
from megatron_plugin.modules import config_recipe
from megatron_plugin.modules.head import attach_head, head_of, refuse_head_options
from megatron_plugin.modules.norm import build_norm
from megatron_plugin.runtime.patching import Hook, Original, around, by


def _build(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    validation.check_model(model)
    if (mtp := getattr(model, "mtp", None)) and not getattr(model.config, "keep_mtp_in_bf16", 0):
        config_recipe.follow(mtp, model.config)


def _build_with_head(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    _build(original, model, *args, **kwargs)
    attach_head(model)


def _build_without_head(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    _build(original, model, *args, **kwargs)
    refuse_head_options(model)


def _build_hybrid(original: Original, *args: Any, **kwargs: Any) -> None:
    from megatron_plugin import hybrid_spec  # Megatron's hybrid package takes long to import

    call = inspect.signature(original).bind(*args, **kwargs)
    given, stock = call.arguments, hybrid_spec.hybrid_layer_specs.hybrid_stack_spec
    if given["config"].transformer_impl == validation.OUR_NAME:
        if given.get("hybrid_stack_spec") is None or given["hybrid_stack_spec"] is stock:
            given["hybrid_stack_spec"] = hybrid_spec.stack_spec()
        if given.get("hybrid_stack_spec") is hybrid_spec.stack_spec():
            hybrid_spec.check_pattern(given.get("hybrid_layer_pattern"))
    _build_with_head(original, *call.args, **call.kwargs)


def _run_head(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("output_processor") is None and (head := head_of(model, kwargs.get("labels"))):
        kwargs["output_processor"] = head
    return original(model, *args, **kwargs)


def _compute_loss(
    original: Original, model: Any, labels: Any, logits: Any, *args: Any, **kwargs: Any
) -> Any:
    group, classes = model.tp_group, logits.shape[-1]
    head = getattr(model, "output_layer", None)
    whole = getattr(head, "output_size", None) or getattr(model, "vocab_size", math.inf)
    if group.size() > 1 and classes * group.size() > whole:
        logits = F.pad(logits, (0, -classes % group.size()), value=-torch.inf)
        logits = tensor_parallel.scatter_to_tensor_model_parallel_region(logits, group=group)
    elif logits.dtype == torch.float32 and not _has_our_loss(model.config):
        logits = logits.clone()  # Megatron's own loss works in place on an FP32 tensor
    return original(model, labels, logits, *args, **kwargs)


def _has_our_loss(config: Any) -> bool:
    return config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl == "te"


def _any_layer_class(original: Original, config: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
    block = TransformerBlockSubmodules([spec]) if isinstance(spec, ModuleSpec) else spec
    return original(config, block, *args, **kwargs)


def _is_inference_layer(original: Original, layer: Any) -> bool:
    return hasattr(layer, "set_barrier_before_all_gather") and original(layer)


def _choose_head_norm(original: Original) -> Original:
    def layer_norm(**kind: Any) -> Original:
        def build(config: Any, **sizes: Any) -> Any:
            if config.transformer_impl == validation.OUR_NAME:
                return build_norm(config, **sizes, extra_state=False)
            return original().layer_norm(**kind)(config=config, **sizes)

        return build

    return lambda: SimpleNamespace(layer_norm=layer_norm)


def _require(original: Original, requirement: str | None, *args: Any, **kwargs: Any) -> None:
    if requirement is not None:  # our provider's is None
        original(requirement, *args, **kwargs)


def _add_residual(original: Original, x_with_bias: Any, residual: Any, prob: float) -> Any:
    x, bias = x_with_bias
    if bias is None and not prob and x.dtype == residual.dtype:
        return residual + x
    return original(x_with_bias, residual, prob)


_GPT = "core.models.gpt.gpt_model:GPTModel"
_HYBRID = "core.models.hybrid.hybrid_model:HybridModel"
_HEAD = "the output head runs as the model's `output_processor`"
_LOCAL = "Megatron's local layers would ignore `fp8`, and its heads our options"

HOOKS = (
    Hook(f"{_GPT}.__init__", around(_build_with_head), "the output head is outside the layer spec"),
    Hook(f"{_GPT}._postprocess", around(_run_head), _HEAD),
    Hook(f"{_HYBRID}.__init__", around(_build_hybrid), "the stock spec names TE's classes"),
    Hook(f"{_HYBRID}.forward", around(_run_head), _HEAD),
    Hook(
        "core.models.common.language_module.language_module:"
        "LanguageModule.compute_language_model_loss",
        around(_compute_loss),
        "a loss would take gathered logits for one rank's shard, or overwrite the caller's",
    ),
    Hook(
        "core.models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec_for_backend",
        around(_any_layer_class),
        "it refuses a subclass of Megatron's layer",
    ),
    Hook(
        "core.transformer.multi_token_prediction:is_inference_column_parallel_linear",
        around(_is_inference_layer),
        "without TE, the classes that it asks about are mocks",
    ),
    Hook(
        "core.models.backends:require",
        around(_require),
        "the stock BERT and T5 specs ask whether TE is installed",
        everywhere=True,
    ),
    Hook(
        "core.fusions.fused_bias_dropout:bias_dropout_add_fused_train",
        around(_add_residual),
        "a compiled function takes the host far longer than the one add that it may come to",
    ),
    Hook("core.models.bert.bert_model:BertModel.__init__", around(_build_without_head), _LOCAL),
    Hook("core.models.T5.t5_model:T5Model.__init__", around(_build_without_head), _LOCAL),
    Hook(
        "core.models.bert.bert_lm_head:LocalSpecProvider",
        _choose_head_norm,
        "without Apex, the head's norm refuses sequence parallelism",
    ),
    Hook(
        "core.datasets.t5_dataset:get_te_version",
        by(lambda: Version("2.21")),
        "it picks the form of the masks, and ours are those of today's TE",
    ),
)
