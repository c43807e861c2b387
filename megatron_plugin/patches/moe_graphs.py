"""CUDA graphs of the parts of an MoE layer that `cuda_graph_modules` names.

Megatron's `MoETransformerLayer` splits the pass at the experts, whose shapes change with every
batch, but only hybrid models are built from it. What follows the experts is graphed only under
the `allgather` dispatcher, which has unpermuted the tokens by then.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from megatron.core.transformer import TransformerConfig, cuda_graphs, transformer_layer
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from megatron_plugin.config.validation import CAN_SPLIT_MOE_LAYERS, uses_backend
from megatron_plugin.modules import graphed_experts
from megatron_plugin.modules.moe_dispatcher import LocalDispatcher
from megatron_plugin.patches.targets import LAYER
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Feature, Original, Patch, wrap
from megatron_plugin.runtime.refusal import Refusal
from te_backend.ops.moe.token_permutation import TokenPermutation

if TYPE_CHECKING:
    from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
    from megatron.core.transformer.transformer_layer import MoETransformerLayer

_PERMUTATION = "reversed_local_input_permutation_mapping"


def _graphs_parts(config: TransformerConfig) -> bool:
    is_local = uses_backend(config) and compat.cuda_graph_impl(config) == "local"
    return is_local and bool(compat.cuda_graph_modules(config))


def _has_experts(submodules: TransformerLayerSubmodules) -> bool:
    kind = getattr(submodules.mlp, "func", None) or getattr(submodules.mlp, "module", None)
    return inspect.isclass(kind) and issubclass(kind, MoELayer)


def _layer_init(
    original: Original,
    layer: TransformerLayer,
    config: TransformerConfig,
    submodules: TransformerLayerSubmodules,
    *args: object,
    **kwargs: object,
) -> None:
    is_plain = CAN_SPLIT_MOE_LAYERS and type(layer) is TransformerLayer
    if is_plain and _graphs_parts(config) and _has_experts(submodules):
        layer.__class__ = transformer_layer.MoETransformerLayer
        type(layer).__init__(layer, config, submodules, *args, **kwargs)
        return
    vars(layer).setdefault("is_moe_layer", False)  # Under `mlp`, some releases read it too early.
    original(layer, config, submodules, *args, **kwargs)
    if uses_backend(config) and isinstance(layer.mlp, MoELayer):
        _fit_to_graphs(layer)


def _fit_to_graphs(layer: TransformerLayer) -> None:
    if problems := list(graphed_experts.problems(layer)):
        raise Refusal(*problems)
    if getattr(layer, "use_partial_cudagraphs", False) and layer.recompute_pre_mlp_layernorm:
        layer.recompute_pre_mlp_layernorm = False
        notice("the norm ahead of the experts is not recomputed: the router's graph holds it")


def _create_managers(
    original: Original, layer: "MoETransformerLayer", config: TransformerConfig
) -> None:
    original(layer, config)
    if (
        _graphs_parts(config)
        and "attn" in compat.cuda_graph_modules(config)
        and layer.submodules_config.self_attention is not IdentityOp
        and not hasattr(layer, "cudagraph_manager")
    ):
        layer.cudagraph_manager_attention = cuda_graphs.CudaGraphManager(
            config, layer, function_name="_forward_attention"
        )
        vars(layer)["_forward_attention"] = partial(_attend, layer._forward_attention, config)


def _attend(
    graphed: Original, config: TransformerConfig, *args: object, **kwargs: object
) -> object:
    """Generation takes graphs only of whole layers, and RL turns them off as it runs."""
    generates = kwargs.get("inference_context") is not None or torch.is_inference_mode_enabled()
    return graphed(*args, eager=generates or config.cuda_graph_impl != "local", **kwargs)


def _transition(original: Original, layer: "MoETransformerLayer", mode: str) -> None:
    is_ours = mode == "partial" and uses_backend(layer.config)
    if is_ours and layer.config.moe_token_dispatcher_type != "allgather":
        vars(layer)["cudagraph_manager_postprocess"] = None  # So Megatron makes none.
    original(layer, mode)
    if is_ours and hasattr(layer, "mlp"):  # RL splits a layer long after it was built.
        _fit_to_graphs(layer)


def _get_dispatcher_state(
    original: Original, layer: "MoETransformerLayer"
) -> tuple[Sequence[str], list[Tensor]]:
    dispatcher = cast("MoETokenDispatcher", cast(MoELayer, layer.mlp).token_dispatcher)
    if isinstance(dispatcher, LocalDispatcher):
        return ("routing_map",), [dispatcher.routing_map]
    names, tensors = original(layer)
    is_made_here = _PERMUTATION in dispatcher.cudagraph_attrs  # Others permute after the graph.
    if is_made_here and isinstance(permutation := vars(dispatcher)[_PERMUTATION], TokenPermutation):
        return names, [*tensors, *permutation]
    return names, tensors


def _set_dispatcher_state(
    original: Original, layer: "MoETransformerLayer", attr_outputs: Sequence[Tensor]
) -> None:
    named = len(layer._local_cudagraph_attr_names)
    original(layer, attr_outputs[:named])
    if tables := attr_outputs[named:]:
        setattr(cast(MoELayer, layer.mlp).token_dispatcher, _PERMUTATION, TokenPermutation(*tables))


def _record(
    original: Original, runner: cuda_graphs._CudaGraphRunner, *args: object, **kwargs: object
) -> object:
    trains = getattr(runner.base_module, "training", False)  # A sampler is no module.
    if trains and (problem := graphed_experts.in_training(runner.base_module)):
        raise Refusal(problem)
    return original(runner, *args, **kwargs)


# Where this exists, `TransformerLayer` has its `__init__` from a mixin, which Mamba layers share.
_BASE = "core.transformer.transformer_layer:_TransformerLayer"
_SPLIT = "core.transformer.transformer_layer:MoETransformerLayer"
_STATE = "a replay runs no Python, so the dispatcher's state must be among the graph's outputs"

FEATURE = Feature(
    "CUDA graphs of MoE layers",
    [
        Patch(
            f"{_BASE if compat.find(_BASE) else LAYER}.__init__",
            wrap(_layer_init),
            "a GPT model's MoE layer would be graphed whole, or not at all",
        ),
        Patch(
            "core.transformer.cuda_graphs:_CudaGraphRunner.record_graph_capture",
            wrap(_record),
            "only now is it plain that a model which was set up to generate is trained",
        ),
        *(
            Patch(f"{_SPLIT}.{name}", wrap(wrapper), reason, when=CAN_SPLIT_MOE_LAYERS)
            for name, wrapper, reason in (
                ("create_mcore_cudagraph_manager", _create_managers, "it ignores `attn`"),
                (
                    "transition_cudagraph_scope",
                    _transition,
                    "a graph after the experts would warm up on indices that no kernel has written",
                ),
                ("_get_token_dispatcher_attrs", _get_dispatcher_state, _STATE),
                ("_restore_token_dispatcher_attrs", _set_dispatcher_state, _STATE),
            )
        ),
    ],
    is_configured=lambda config: (
        config.cuda_graph_impl != "none" and getattr(config, "num_moe_experts", None)
    ),
)
