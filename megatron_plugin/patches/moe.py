"""The rows of the hook table that mixtures of experts need."""

from typing import Any

import torch
from torch import Tensor

from megatron_plugin.config import options
from megatron_plugin.config.validation import OUR_NAME
from megatron_plugin.modules import moe_dispatcher
from megatron_plugin.modules.experts import GroupedExperts
from megatron_plugin.patches import ragged_gemms
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Hook, Original, around, by
from te_backend.ops.extension import why_gemms_take_turns
from te_backend.ops.matmul import matmul
from te_backend.ops.moe.token_permutation import TokenPermutation


def _build_layer(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    moe_dispatcher.choose_dispatcher(layer)
    config = layer.config
    if config.transformer_impl != OUR_NAME:
        return
    if problem := _graph_problem(layer):
        raise ValueError(f"te-backend does not support {problem}")
    if layer.use_shared_expert and config.moe_shared_expert_overlap:
        device = torch.cuda.current_device() if torch.cuda.is_available() else -1
        if obstacle := why_gemms_take_turns(device):
            raise ValueError(f"{obstacle}; turn moe_shared_expert_overlap off, or upgrade cuBLAS")
    keeps_fp8 = options.selected().fp8_fc1_output or config.activation_func_fp8_input_store
    if keeps_fp8 and (layer.use_shared_expert or not isinstance(layer.experts, GroupedExperts)):
        notice("shared and ungrouped experts run Megatron's MLP, which fp8_fc1_output passes by")


def _graph_problem(layer: Any) -> str | None:
    config = layer.config
    if config.cuda_graph_impl == "none":
        return None
    parts = {part.name for part in config.cuda_graph_modules or ()}
    if named := sorted(parts & {"moe", "moe_router", "moe_preprocess"}):
        return f"cuda_graph_modules with {', '.join(named)} (leave it empty, for whole layers)"
    recomputes = config.recompute_granularity == "selective" and "moe" in config.recompute_modules
    if recomputes and config.cuda_graph_impl == "local":
        return "moe in recompute_modules with cuda_graph_impl='local' (leave one out)"
    reads_counts = (
        config.moe_token_dispatcher_type in ("alltoall", "allgather")
        and not config.moe_pad_expert_input_to_capacity
        and not isinstance(layer.token_dispatcher, moe_dispatcher.LocalDispatcher)
    )
    if reads_counts and not parts:
        return (
            "CUDA graphs of experts whose counts are read back (use moe_grouped_gemm without "
            "expert parallelism, or moe_pad_expert_input_to_capacity)"
        )
    return None


def _compute(original: Original, layer: Any, tokens: Any, probs: Any) -> Any:
    if isinstance(layer.token_dispatcher, moe_dispatcher.LocalDispatcher):
        return layer.token_dispatcher.compute(layer.experts, tokens, probs), None
    return original(layer, tokens, probs)


def _permute(original: Original, tokens: Any, routing_map: Any, **kwargs: Any) -> Any:
    if kwargs.pop("fused", False) and not (kwargs.get("drop_and_pad") or kwargs.get("align_size")):
        return moe_dispatcher.permute(
            tokens, routing_map, kwargs.get("probs"), kwargs["num_out_tokens"]
        )
    return original(tokens, routing_map, **kwargs)


def _unpermute(original: Original, rows: Any, order: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(order, TokenPermutation):
        return moe_dispatcher.unpermute(rows, order, kwargs.get("probs"))
    return _unfused(original, rows, order, *args, **kwargs)


def _sort_chunks(original: Original, rows: Any, sizes: Any, order: Any, **kwargs: Any) -> Any:
    if kwargs.get("fused"):
        return moe_dispatcher.sort_chunks(rows, sizes, order, kwargs.get("probs"))
    return original(rows, sizes, order, **kwargs)


def _unfused(original: Original, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "fused": False})


def _gating_gemm(
    a: Tensor, b: Tensor, dtype: torch.dtype, layout: str, bias: Tensor | None = None, **_: Any
) -> tuple[Tensor]:
    """TE's GEMM as the router calls it: `b @ a`, of which `layout` says which to transpose."""
    a, b = (x.t() if letter == "T" else x for x, letter in zip((a, b), layout, strict=True))
    if a.dtype != b.dtype:
        a, b = a.to(dtype), b.to(dtype)
    return (matmul(b, a, dtype, None if bias is None else bias.to(dtype)),)


_LOCAL = "Megatron's dispatchers read the counts back even where no token leaves the rank"
_PERMUTE = "`moe_permute_fusion` wants TE's kernels"
_ROUTER = "`moe_router_fusion` wants TE's kernels; Megatron's own code runs in their place"
_DISPATCHERS = "core.transformer.moe.token_dispatcher"

HOOKS = (
    Hook("core.transformer.moe.moe_layer:MoELayer.__init__", around(_build_layer), _LOCAL),
    Hook(
        "core.transformer.moe.moe_layer:MoELayer.routed_experts_compute", around(_compute), _LOCAL
    ),
    Hook(f"{_DISPATCHERS}:permute", around(_permute), _PERMUTE),
    Hook(f"{_DISPATCHERS}:unpermute", around(_unpermute), _PERMUTE),
    Hook(f"{_DISPATCHERS}:sort_chunks_by_idxs", around(_sort_chunks), _PERMUTE),
    Hook(
        "core.transformer.moe.moe_utils:te_general_gemm",
        by(_gating_gemm),
        "torch's GEMM may lose terms, and for FP32 logits takes an FP32 copy of the input",
        absent=True,
    ),
    Hook(
        "core.extensions.transformer_engine:te_supports_deterministic_moe_aux_loss",
        by(lambda: True),
        _ROUTER,
    ),
    *(
        Hook(f"core.transformer.moe.router:{name}", around(_unfused), _ROUTER)
        for name in (
            "topk_routing_with_score_function",
            "compute_routing_scores_for_aux_loss",
            "switch_load_balancing_loss_func",
        )
    ),
    *ragged_gemms.HOOKS,
)
