"""The rows of the hook table that keep `gradient_accumulation_fusion` invisible.

Megatron's output layer and embedding are made to hand gradients over as our own layers do. Then
`.grad` only ever holds a true gradient or true zeros, and DDP can always add it to `main_grad`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_plugin.patches import optimizer
from megatron_plugin.runtime.patching import Hook, Original, around, by
from te_backend.layers.gradients import main_grad_of, placeholder_grad


def _make_ddp_hook(original: Original, ddp: Any, parameter: Any) -> Callable[..., None]:
    add_to_main_grad = original(ddp, parameter)
    parameter.ddp_skips_zero_tensors = True

    def hook(*args: Any) -> None:
        grad, was_added = parameter.grad, getattr(parameter, "grad_added_to_main_grad", False)
        if grad is not None and grad._is_zerotensor():
            parameter.grad_added_to_main_grad = True
        elif grad is not None and (
            replayed := getattr(parameter, "_cudagraph_wgrad_ready_event", None)
        ):
            # A graph hands autograd nothing, so this gradient is from elsewhere.
            torch.cuda.current_stream().wait_event(replayed)
            parameter.grad_added_to_main_grad = False
        add_to_main_grad(*args)
        parameter.grad_added_to_main_grad = was_added

    return hook


def _accumulate_only_under_ddp(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if "weight" in kwargs and not hasattr(kwargs["weight"], "main_grad"):
        kwargs["gradient_accumulation_fusion"] = False
    return original(layer, *args, **kwargs)


def _linear_forward(original: Original, ctx: Any, x: Tensor, weight: Any, *args: Any) -> Tensor:
    output = original(ctx, x, weight, *args)
    is_ours = ctx.gradient_accumulation_fusion and not hasattr(weight, "__fsdp_param__")
    ctx.fused_weight = weight if is_ours else None
    return output


def _linear_backward(original: Original, ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    weight = ctx.fused_weight
    if weight is None:
        return original(ctx, grad_output)
    ctx.gradient_accumulation_fusion = main_grad_of(weight, True) is not None
    if ctx.gradient_accumulation_fusion:
        grad_input, _, *others = _without_claim(weight, original, ctx, grad_output)
        return grad_input, placeholder_grad(weight), *others
    if ctx.grad_output_buffer is not None:
        raise RuntimeError(
            "defer_embedding_wgrad_compute keeps the output layer's weight gradient from autograd, "
            "so it does not work with hooks on that weight, torch.autograd.grad or "
            "backward(inputs=...); turn it off"
        )
    return original(ctx, grad_output)


def _embedding_backward(original: Original, ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    weight = ctx.weight
    if main_grad_of(weight, True) is not None:
        _without_claim(weight, original, ctx, grad_output)
        return None, placeholder_grad(weight)
    [ids] = ctx.saved_tensors
    return None, torch.ops.aten.embedding_dense_backward(grad_output, ids, len(weight), -1, False)


def _without_claim(weight: Any, backward: Original, *args: Any) -> Any:
    """Megatron's backward would make a placeholder, and tell DDP to ignore `.grad`."""
    state = vars(weight)
    claim = state.pop("grad_added_to_main_grad", None)
    try:
        return backward(*args)
    finally:
        if claim is not None:
            state["grad_added_to_main_grad"] = claim


def _fuses_if_tied_too(original: Callable[..., bool], embedding: Any, weight: Any) -> bool:
    """Megatron fuses only untied embeddings, because DDP adds a tied weight's placeholder."""
    if not getattr(weight, "zero_out_wgrad", False):
        return original(embedding, weight)
    weight.zero_out_wgrad = False
    try:
        return original(embedding, weight)
    finally:
        weight.zero_out_wgrad = True


_LAYERS = "core.tensor_parallel.layers"
_LINEAR = f"{_LAYERS}:LinearWithGradAccumulationAndAsyncCommunication"
_APEX = "the output layer's fused gradient accumulation comes from Apex"
_BYPASS = "hooks, penalties and `torch.autograd.grad` would miss a gradient that bypasses autograd"

HOOKS = (
    Hook(
        "core.distributed.distributed_data_parallel:"
        "DistributedDataParallel._make_backward_post_hook",
        around(_make_ddp_hook),
        "it would spend a pass over `main_grad` on adding a placeholder's zeros",
    ),
    Hook(
        f"{_LAYERS}:ColumnParallelLinear._forward_impl",
        around(_accumulate_only_under_ddp),
        "without DDP there is no `main_grad`, and the output layer must fill `.grad`",
    ),
    Hook(f"{_LINEAR}.forward", around(_linear_forward), _BYPASS),
    Hook(f"{_LINEAR}.backward", around(_linear_backward), _BYPASS),
    Hook(
        f"{_LAYERS}:EmbeddingWithGradAccumulationFusion.backward",
        around(_embedding_backward),
        _BYPASS,
    ),
    Hook(
        f"{_LAYERS}:VocabParallelEmbedding._fuse_wgrad_accumulation",
        around(_fuses_if_tied_too),
        "a tied embedding would make a dense gradient in every microbatch",
    ),
    Hook(f"{_LAYERS}:_grad_accum_fusion_available", by(True), _APEX),
    *(
        Hook(
            f"{module}:fused_weight_gradient_mlp_cuda",
            by(optimizer.weight_gradient_module),
            _APEX,
            absent=True,
        )
        for module in (_LAYERS, "core.utils")
    ),
)
