"""The router of a mixture of experts: scores, the group limit and top-k, in FP32."""

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, device_stream, kernels, runs_kernels
from te_backend.ops.memory import new_matrix

MOST_EXPERTS = 1024  # a token's keys must fit in its warp's share of shared memory


class Normalize(enum.IntEnum):
    """Whose scores are made to add up to 1."""

    NONE = 0
    ALL = 1
    CHOSEN = 2


class Router(NamedTuple):
    """The struct of this name in csrc/kernels/api.h. Of equal experts, the first is chosen.

    Attributes:
        sigmoid: A score is a logit's sigmoid, and otherwise its exponential.
        groups: If not 0, the experts form this many equal groups, and only those of the best
            `top_groups` can be chosen. A group counts by its `top_k // top_groups` best experts.
        scale: Multiplies the weights.
        keeps_all: Experts that are not chosen keep their weights too, all in FP32, as the
            auxiliary loss wants them.
    """

    top_k: int
    sigmoid: bool = False
    normalize: Normalize = Normalize.CHOSEN
    groups: int = 0
    top_groups: int = 0
    scale: float = 1.0
    keeps_all: bool = False


def router_forward(
    logits: Tensor, router: Router, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights and the choices, both [tokens, experts]. Then a copy of the choices for
    `router_backward`, since callers pad them in place. `bias` sways only which are chosen."""
    tokens, experts = _check(logits, router)
    check_tensor("the experts' bias", bias, (experts,), logits, torch.float32)
    dtype = torch.float32 if router.keeps_all else logits.dtype
    if not runs_kernels(logits):
        chosen = _reference_choices(logits.float(), router, bias)
        scores = _scores(logits.float(), router, chosen) * router.scale
        scores = scores if router.keeps_all else scores.where(chosen, 0)
        return scores.to(dtype), chosen, chosen.clone()
    weights = new_matrix(logits, tokens, experts, dtype)
    chosen = new_matrix(logits, tokens, experts, torch.bool)
    copy = new_matrix(logits, tokens, experts, torch.bool)
    kernels().router_forward(
        device_stream(logits),
        (DTYPE_CODES[logits.dtype], tokens, experts),
        router,
        logits.data_ptr(),
        address(bias),
        weights.data_ptr(),
        chosen.data_ptr(),
        copy.data_ptr(),
    )
    return weights, chosen, copy


def router_backward(grad: Tensor, logits: Tensor, chosen: Tensor, router: Router) -> Tensor:
    """The logits' gradient, from that of the weights."""
    shape = _check(logits, router)
    dtype = torch.float32 if router.keeps_all else None
    check_tensor("the weights' gradient", grad, shape, logits, dtype)
    check_tensor("the choices", chosen, shape, logits, torch.bool)
    if not runs_kernels(logits):
        return _reference_grad(grad.float(), logits.float(), chosen, router).to(logits.dtype)
    grad_logits = new_matrix(logits, *shape, logits.dtype)
    kernels().router_backward(
        device_stream(logits),
        (DTYPE_CODES[logits.dtype], *shape),
        router,
        logits.data_ptr(),
        chosen.data_ptr(),
        grad.data_ptr(),
        grad_logits.data_ptr(),
    )
    return grad_logits


def _check(logits: Tensor, router: Router) -> tuple[int, int]:
    tokens, experts = check_matrix("the router's logits", logits)
    top_k, groups, top_groups = router.top_k, router.groups, router.top_groups
    if not 1 <= top_k <= experts <= MOST_EXPERTS:
        raise ValueError(
            f"a router cannot choose {top_k} of {experts} experts; it chooses 1 or more, "
            f"of at most {MOST_EXPERTS}"
        )
    if groups and not (
        experts % groups == 0 < top_groups <= groups and top_k <= top_groups * experts // groups
    ):
        raise ValueError(
            f"{top_k} of {experts} experts cannot be chosen from {top_groups} of {groups} groups; "
            "the groups must be equal, and those that are kept must hold enough experts"
        )
    if (router.keeps_all and router.normalize is not Normalize.ALL) or not (
        router.sigmoid or router.normalize
    ):
        raise ValueError("normalize exponentials, and with keeps_all those of all experts")
    return tokens, experts


def _scores(x: Tensor, router: Router, chosen: Tensor | None) -> Tensor:
    if router.normalize is not Normalize.ALL and chosen is not None:
        x = x.where(chosen, -math.inf)
    if not router.sigmoid:
        return x.softmax(1)
    scores = x.sigmoid()
    return scores / (scores.sum(1, keepdim=True) + 1e-20) if router.normalize else scores


def _best(values: Tensor, k: int) -> Tensor:
    order = values.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return torch.zeros_like(values, dtype=torch.bool).scatter_(-1, order, value=True)


def _reference_choices(x: Tensor, router: Router, bias: Tensor | None) -> Tensor:
    if router.normalize is Normalize.ALL:
        keys = _scores(x, router, chosen=None)
    else:
        keys = x.sigmoid() if router.sigmoid else x
    keys = keys if bias is None else keys + bias
    if router.groups:
        grouped = keys.unflatten(1, (router.groups, -1))
        group_scores = grouped.topk(router.top_k // router.top_groups).values.sum(2)
        keys = grouped.where(_best(group_scores, router.top_groups)[..., None], -math.inf).flatten(
            1
        )
    return _best(keys, router.top_k)


def _reference_grad(grad: Tensor, x: Tensor, chosen: Tensor, router: Router) -> Tensor:
    scores = _scores(x, router, chosen)
    grad = router.scale * (grad if router.keeps_all else grad.where(chosen, 0))
    if router.normalize:
        grad = grad - (grad * scores).sum(1, keepdim=True)
    return grad * scores * (1 - x.sigmoid() if router.sigmoid else 1)
