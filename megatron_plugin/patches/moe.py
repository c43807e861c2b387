"""Mixtures of experts: the experts' fused path, the local dispatcher, permutation and gating."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.config.validation import uses_backend
from megatron_plugin.modules import deepep, experts, moe_dispatcher
from megatron_plugin.modules.activation import kernel_activation, stores_input_in_fp8
from megatron_plugin.modules.experts_config import config_without_te
from megatron_plugin.modules.fusion import is_stock
from megatron_plugin.modules.grouped_linear import SkippedBiases
from megatron_plugin.patches.fusion import wrap_if_stock
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, replace_with, wrap
from megatron_plugin.runtime.refusal import Refusal
from te_backend.layers.differentiation import Grads
from te_backend.layers.moe.grouped_linear import groups_of
from te_backend.layers.shapes import as_rows
from te_backend.ops.extension import why_gemms_take_turns
from te_backend.ops.groups import Groups
from te_backend.ops.matmul import matmul
from te_backend.ops.moe import gating
from te_backend.ops.moe.token_permutation import TokenPermutation

if TYPE_CHECKING:
    from megatron.core.transformer.moe.token_dispatcher import _DeepepManager

_PERMUTE_CAN_PAD = compat.accepts(moe_utils.permute, "align_size")


def _grouped_init(
    original: Original,
    mlp: TEGroupedMLP,
    num_local_experts: int,
    config: TransformerConfig,
    *args: object,
    **kwargs: object,
) -> None:
    own = config_without_te(config) if uses_backend(config) else config
    original(mlp, num_local_experts, own, *args, **kwargs)
    experts.prepare(mlp)


def _grouped_forward(
    original: Original,
    mlp: TEGroupedMLP,
    permuted_local_hidden_states: Tensor,
    tokens_per_expert: Tensor,
    permuted_probs: Tensor,
    *args: object,
    **kwargs: object,
) -> tuple[Tensor, None]:
    rows, extras = permuted_local_hidden_states, (*args, *kwargs.values())
    if (
        not experts.are_ours(mlp)
        or any(extra is not None for extra in extras)
        or (hasattr(mlp, "_unfused_forward") and not is_stock(mlp, "_unfused_forward"))
    ):
        return original(mlp, rows, tokens_per_expert, permuted_probs, *args, **kwargs)
    groups, activation = groups_of(rows, tokens_per_expert), kernel_activation(mlp)
    if activation is not None:
        return experts.forward(mlp, activation, rows, groups, permuted_probs), None
    stay_on_device = is_stock(mlp, "_apply_bias") and not experts.shows_counts(mlp, rows)
    counts = experts.CountsOnDevice(groups) if stay_on_device else tokens_per_expert
    return original(mlp, rows, counts, permuted_probs)


def _apply_bias(original: Original, *args: object, **kwargs: object) -> Tensor:
    """It is a static method in some releases, so its arguments are counted from the end."""
    if not kwargs:
        *_, rows, biases, counts, probs = args
        if biases is not None and (isinstance(biases, SkippedBiases) or isinstance(counts, Groups)):
            return experts.add_biases(rows, biases, counts, probs)
    return original(*args, **kwargs)


def _sequential_init(
    original: Original,
    mlp: SequentialMLP,
    num_local_experts: int,
    config: TransformerConfig,
    *args: object,
    **kwargs: object,
) -> None:
    # Megatron's fused activations for a single expert are gated ones, and SwiGLU takes no bias.
    has_no_kernel = config.activation_func is F.gelu or config.add_bias_linear
    if uses_backend(config) and config.bias_activation_fusion and has_no_kernel:
        notice("bias_activation_fusion is off in the experts: Megatron has no kernel for theirs")
        config = copy.copy(config)
        config.bias_activation_fusion = False
    original(mlp, num_local_experts, config, *args, **kwargs)


def _layer_init(original: Original, layer: MoELayer, *args: object, **kwargs: object) -> None:
    original(layer, *args, **kwargs)
    config = layer.config
    if not uses_backend(config):
        return
    moe_dispatcher.choose_dispatcher(layer)
    with_gemms_on_a_second_stream = {
        "moe_shared_expert_overlap": layer.use_shared_expert,
        "overlap_moe_expert_parallel_comm": config.moe_latent_size,
    }
    for name, has_gemms in with_gemms_on_a_second_stream.items():
        if has_gemms and getattr(config, name):
            device = torch.cuda.current_device() if torch.cuda.is_available() else -1
            if obstacle := why_gemms_take_turns(device):
                raise Refusal(f"{obstacle}; turn {name} off, or upgrade cuBLAS")
    has_stock_mlps = layer.use_shared_expert or not experts.are_ours(layer.experts)
    if stores_input_in_fp8(config) and has_stock_mlps:
        notice("shared and ungrouped experts run Megatron's MLP, which fp8_fc1_output passes by")


def _layer_forward(original: Original, layer: MoELayer, *args: object, **kwargs: object) -> object:
    moe_dispatcher.choose_for_pass(layer)
    return original(layer, *args, **kwargs)


def _routed_experts_compute(
    original: Original, layer: MoELayer, hidden_states: Tensor, probs: Tensor
) -> tuple[Tensor, Tensor | None]:
    if torch.compiler.is_dynamo_compiling() and experts.are_ours(layer.experts):
        return _compute_uncompiled(original, layer, hidden_states, probs)
    if isinstance(layer.token_dispatcher, moe_dispatcher.LocalDispatcher):
        grouped = cast(TEGroupedMLP, layer.experts)
        return layer.token_dispatcher.compute(grouped, hidden_states, probs), None
    if len(hidden_states) and moe_dispatcher.can_fold_second_permutation(layer):
        return moe_dispatcher.compute_after_all_to_all(layer, hidden_states, probs), None
    if len(hidden_states) and deepep.can_fold_permutation(layer):
        return deepep.compute(layer, hidden_states), None
    return original(layer, hidden_states, probs)


# Grouped layers break the compiler's graph anyway, and it cannot trace the choice of their path.
_compute_uncompiled = torch.compiler.disable(_routed_experts_compute)


def _indices_to_multihot(
    original: Original, manager: "_DeepepManager", indices: Tensor, probs: Tensor
) -> tuple[Tensor, Tensor]:
    return deepep.multihot(indices, probs, manager.num_local_experts)


def _permute(
    original: Original, tokens: Tensor, routing_map: Tensor, **kwargs: Any
) -> Sequence[object]:
    if kwargs.pop("fused", False) and not kwargs.get("drop_and_pad"):
        probs, rows = kwargs.get("probs"), kwargs["num_out_tokens"]
        # Our experts pad for themselves, so `align_size` adds no rows, and the counts stay.
        padding = (None, kwargs.get("tokens_per_expert")) if _PERMUTE_CAN_PAD else ()
        return *moe_dispatcher.permute(tokens, routing_map, probs, rows), *padding
    return original(tokens, routing_map, **kwargs)


def _unpermute(
    original: Original,
    permuted_tokens: Tensor,
    sorted_indices: Tensor | TokenPermutation,
    *args: object,
    **kwargs: Any,
) -> Tensor:
    if isinstance(sorted_indices, TokenPermutation):
        return moe_dispatcher.unpermute(permuted_tokens, sorted_indices, kwargs.get("probs"))
    return original(permuted_tokens, sorted_indices, *args, **{**kwargs, "fused": False})


def _sort_chunks_by_idxs(
    original: Original, input: Tensor, split_sizes: Tensor, sorted_idxs: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if kwargs.get("fused"):
        return moe_dispatcher.sort_chunks(input, split_sizes, sorted_idxs, kwargs.get("probs"))
    return original(input, split_sizes, sorted_idxs, **kwargs)


def _gating_gemm(
    A: Tensor,
    B: Tensor,
    out_dtype: torch.dtype,
    layout: str,
    bias: Tensor | None = None,
    **_: object,
) -> tuple[Tensor]:
    """TE's GEMM as the router calls it: `B @ A`, of which `layout` says which to transpose."""
    a, b = (x.t() if letter == "T" else x for x, letter in zip((A, B), layout, strict=True))
    if a.dtype != b.dtype:
        a, b = a.to(out_dtype), b.to(out_dtype)
    return (matmul(b, a, out_dtype, None if bias is None else bias.to(out_dtype)),)


def _gating_backward(original: Original, ctx: Any, grad_output: Tensor) -> Grads:
    is_ours = getattr(moe_utils, "te_general_gemm", None) is _gating_gemm
    is_mixed = ctx.router_dtype == torch.float32 and (
        ctx.input_dtype == ctx.weight_dtype == torch.bfloat16
    )
    if not (is_ours and is_mixed) or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return original(ctx, grad_output)
    tokens, weight, bias = ctx.saved_tensors
    wants_input, wants_weight, *_ = ctx.needs_input_grad
    grad = as_rows(grad_output)
    pieces = gating.split_floats(grad)
    return (
        gating.gating_input_grad(pieces, weight).view(*tokens.shape) if wants_input else None,
        gating.gating_weight_grad(pieces, as_rows(tokens)) if wants_weight else None,
        None if bias is None else grad.sum(0).to(weight.dtype),
        None,
    )


_GROUPED = "core.transformer.moe.experts:TEGroupedMLP"
_LAYER = "core.transformer.moe.moe_layer:MoELayer"
_DISPATCHERS = "core.transformer.moe.token_dispatcher"
_COUNTS = "Megatron reads the token counts back, even where no token leaves the rank"
_PERMUTE = "`moe_permute_fusion` wants TE's kernels"

FEATURE = Feature(
    "mixtures of experts",
    [
        Patch(f"{_GROUPED}.__init__", wrap(_grouped_init), "under FP8 it wants TE's padding"),
        Patch(f"{_GROUPED}.forward", wrap_if_stock(_grouped_forward), _COUNTS),
        Patch(f"{_GROUPED}._apply_bias", wrap_if_stock(_apply_bias), _COUNTS),
        Patch(
            "core.transformer.moe.experts:SequentialMLP.__init__",
            wrap(_sequential_init),
            "its experts would fail for want of a fused activation",
        ),
        Patch(
            "core.transformer.moe.moe_layer:HAVE_TE",
            replace_with(value=True),
            "it asks for TE before it builds the projections of `moe_latent_size`",
        ),
        Patch(f"{_LAYER}.__init__", wrap(_layer_init), _COUNTS),
        Patch(f"{_LAYER}.forward", wrap(_layer_forward), "a patched dispatcher must be called"),
        Patch(f"{_LAYER}.routed_experts_compute", wrap(_routed_experts_compute), _COUNTS),
        Patch(
            f"{_DISPATCHERS}:_DeepepManager._indices_to_multihot",
            wrap_if_stock(_indices_to_multihot),
            "it waits for the GPU three times",
            if_missing=IfMissing.SKIP,
            when="DeepEP dispatcher" not in EDITED,
        ),
        Patch(
            f"{_DISPATCHERS}:permute",
            wrap(_permute, reads=["probs", "num_out_tokens", "fused"]),
            _PERMUTE,
        ),
        Patch(f"{_DISPATCHERS}:unpermute", wrap(_unpermute, reads=["probs", "fused"]), _PERMUTE),
        Patch(
            f"{_DISPATCHERS}:sort_chunks_by_idxs",
            wrap(_sort_chunks_by_idxs, reads=["probs", "fused"]),
            _PERMUTE,
        ),
        Patch(
            "core.transformer.moe.moe_utils:te_general_gemm",
            replace_with(_gating_gemm),
            "torch's GEMM may lose terms, and for FP32 logits takes an FP32 copy of the input",
            if_missing=IfMissing.DEFINE,
        ),
        Patch(
            "core.transformer.moe.moe_utils:RouterGatingLinearFunction.backward",
            wrap_if_stock(_gating_backward),
            "for FP32 logits it stores the tokens and their gradient in FP32",
            if_missing=IfMissing.SKIP,
            when="router's gating" not in EDITED,
        ),
    ],
    is_configured=lambda config: getattr(config, "num_moe_experts", None),
)
