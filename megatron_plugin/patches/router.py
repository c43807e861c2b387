"""`moe_router_fusion`: one kernel for a router's scores and choices, and one for their gradient."""

import torch
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, replace_with, wrap
from te_backend.layers.moe.routing import route
from te_backend.layers.unmodified import STOCK_PACKAGES, is_from
from te_backend.ops.checks import FLOATS
from te_backend.ops.moe.router import MOST_EXPERTS, Normalize, Router


def _has_kernel(logits: Tensor, score_function: str, *others: object) -> bool:
    """`others` are the arguments that it lacks, such as a replay of earlier choices."""
    return (
        score_function in ("softmax", "sigmoid")
        and logits.dtype in FLOATS
        and logits.shape[-1] <= MOST_EXPERTS
        and all(other is None or other is False for other in others)
        and not torch.compiler.is_compiling()
    )


def _topk_routing(
    original: Original,
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    score_function: str = "softmax",
    expert_bias: Tensor | None = None,
    fused: bool = False,
    *args: object,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    if not (fused and _has_kernel(logits, score_function, *args, *kwargs.values())):
        settings = (use_pre_softmax, num_groups, group_topk, scaling_factor, score_function)
        fused = False
        return original(logits, topk, *settings, expert_bias, fused, *args, **kwargs)
    if sigmoid := score_function == "sigmoid":
        normalize = Normalize.CHOSEN if topk > 1 else Normalize.NONE
    else:
        normalize = Normalize.ALL if use_pre_softmax else Normalize.CHOSEN
    groups = (num_groups or 1, group_topk) if group_topk else (0, 0)
    router = Router(topk, sigmoid, normalize, *groups, scale=scaling_factor or 1.0)
    bias = expert_bias.float() if sigmoid and expert_bias is not None else None
    return route(logits, router, bias)


def _aux_loss_scores(
    original: Original,
    logits: Tensor,
    topk: int,
    score_function: str,
    fused: bool = False,
    padding_mask: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    if not (fused and _has_kernel(logits, score_function, *kwargs.values())):
        return original(
            logits, topk, score_function, fused=False, padding_mask=padding_mask, **kwargs
        )
    router = Router(topk, score_function == "sigmoid", Normalize.ALL, keeps_all=True)
    scores, chosen = route(logits, router)
    if padding_mask is None:
        return chosen, scores
    is_token = ~padding_mask[:, None]
    return chosen & is_token, scores * is_token


def _aux_loss(
    original: Original,
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    topk: int,
    num_experts: int,
    moe_aux_loss_coeff: float,
    fused: bool = False,
    padding_mask: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    if (
        fused
        and padding_mask is None
        and kwargs.keys() <= {"deterministic"}
        and isinstance(total_num_tokens, int)
        and total_num_tokens > 0
        # Counts times a Python number have torch's default dtype, which may be 16 bits wide.
        and probs.dtype == torch.get_default_dtype() == torch.float32
        and "auxiliary loss" not in EDITED
        and not torch.compiler.is_compiling()
        and is_from(original, STOCK_PACKAGES)
    ):
        # In this order it takes four kernels, forward and backward, where Megatron's takes seven.
        factor = num_experts * moe_aux_loss_coeff / (topk * total_num_tokens**2)
        return (probs * (tokens_per_expert * factor)).sum()
    return original(
        probs=probs,
        tokens_per_expert=tokens_per_expert,
        total_num_tokens=total_num_tokens,
        topk=topk,
        num_experts=num_experts,
        moe_aux_loss_coeff=moe_aux_loss_coeff,
        fused=False,
        padding_mask=padding_mask,
        **kwargs,
    )


_ROUTER = "core.transformer.moe.router"
_KERNELS = "it wants TE's kernels"

FEATURE = Feature(
    "moe_router_fusion",
    [
        Patch(f"{_ROUTER}:topk_routing_with_score_function", wrap(_topk_routing), _KERNELS),
        Patch(f"{_ROUTER}:compute_routing_scores_for_aux_loss", wrap(_aux_loss_scores), _KERNELS),
        Patch(
            f"{_ROUTER}:switch_load_balancing_loss_func",
            wrap(_aux_loss),
            "it wants TE's kernel for what is one sum over the tokens",
        ),
        Patch(
            "core.extensions.transformer_engine:te_supports_deterministic_moe_aux_loss",
            replace_with(lambda: True),
            "that sum is deterministic",
            if_missing=IfMissing.SKIP,
        ),
    ],
    is_configured=lambda config: (
        getattr(config, "moe_router_fusion", False)
        or getattr(config, "moe_router_aux_loss_fusion", False)
    ),
)
