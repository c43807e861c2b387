"""The router, against one that goes through each token in FP64."""

import math

import pytest
import torch
from support.groups import poison_free_memory
from support.numerics import DTYPES, ROUNDING, error, with_grads

from te_backend.layers.moe.routing import route
from te_backend.ops.moe.router import MOST_EXPERTS, Normalize, Router

KINDS = {
    "softmax": dict(),
    "pre-softmax": dict(normalize=Normalize.ALL, scale=1.5),
    "sigmoid": dict(sigmoid=True, scale=2.5),
    "bare-sigmoid": dict(sigmoid=True, normalize=Normalize.NONE),
    "all-softmax": dict(normalize=Normalize.ALL, keeps_all=True),
    "all-sigmoid": dict(sigmoid=True, normalize=Normalize.ALL, keeps_all=True),
}
# tokens, experts, top-k, groups, and how many of them are kept
SHAPES = [(41, 2, 2, 0, 0), (17, 33, 5, 0, 0), (13, 96, 8, 8, 3), (9, MOST_EXPERTS, 3, 512, 2)]


def first(values, k):
    return sorted(range(len(values)), key=lambda index: -values[index])[:k]


def exact_choices(logits, router, bias):
    keys = logits.sigmoid() if router.sigmoid else logits
    if router.normalize is Normalize.ALL:
        keys = keys / keys.sum(1, keepdim=True) if router.sigmoid else keys.softmax(1)
    chosen = torch.zeros_like(logits, dtype=torch.bool)
    for token, row in enumerate(keys + bias):
        if router.groups:
            groups, best = row.view(router.groups, -1), router.top_k // router.top_groups
            kept = first([sum(sorted(x)[::-1][:best]) for x in groups.tolist()], router.top_groups)
            groups[[group for group in range(router.groups) if group not in kept]] = -math.inf
        chosen[token, first(row.tolist(), router.top_k)] = True
    return chosen


def exact_weights(logits, router, chosen):
    scores = logits.sigmoid() if router.sigmoid else logits.exp()
    if router.normalize:
        counted = scores if router.normalize is Normalize.ALL else scores * chosen
        scores = scores / counted.sum(1, keepdim=True)
    return router.scale * (scores if router.keeps_all else scores * chosen)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_fp64(device, kind, dtype):
    for tokens, experts, top_k, groups, top_groups in SHAPES:
        router = Router(top_k, groups=groups, top_groups=top_groups, **kind)
        logits = (2 * torch.randn(tokens, experts)).to(device, dtype)
        bias = 0.1 * torch.randn(experts).to(device) if router.sigmoid else None
        poison_free_memory(device)
        found, chosen = route(logits.requires_grad_(), router, bias)
        grad = torch.randn(tokens, experts).to(found)
        (grad_logits,) = torch.autograd.grad(found, logits, grad)
        exact = logits.detach().double()
        assert torch.equal(chosen, exact_choices(exact, router, 0 if bias is None else bias))
        wanted, (wanted_grad,), _ = with_grads(
            lambda x, router=router, chosen=chosen: exact_weights(x, router, chosen), [exact], grad
        )
        assert found.dtype == (torch.float32 if router.keeps_all else dtype)
        assert error(found, wanted) < ROUNDING[found.dtype]
        assert error(grad_logits, wanted_grad) < ROUNDING[dtype]


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_token_gets_its_experts_whatever_its_logits(device, kind):
    inf, nan = math.inf, math.nan
    rows = [[0.0, -0.0, 0, 0], [-1e4] * 4, [1e4, -1e4, 1e4, 0], [-inf, 1, -inf, 2], [1, 2, 3, nan]]
    logits = torch.tensor([*rows, [nan] * 4, [inf] * 4], device=device).requires_grad_()
    for groups in (0, 2):
        weights, chosen = route(logits, Router(2, groups=groups, top_groups=groups, **kind))
        assert chosen.sum(1).tolist() == [2] * 7
        assert chosen[:4].nonzero()[:, 1].tolist() == [0, 1, 0, 1, 0, 2, 1, 3]
        assert weights.isfinite().all(1).tolist()[:6] == [True] * 4 + [False] * 2
        (grad,) = torch.autograd.grad(weights, logits, torch.randn_like(weights))
        assert grad.isfinite().all(1).tolist()[:6] == [True] * 4 + [False] * 2


def test_the_results_may_be_changed_in_place(device):
    logits, grad = (
        torch.randn(5, 8, device=device, requires_grad=True),
        torch.randn(5, 8).to(device),
    )
    (wanted,) = torch.autograd.grad(route(logits, Router(2))[0], logits, 2 * grad)
    weights, chosen = route(logits, Router(2))
    chosen.fill_(True)
    assert torch.equal(torch.autograd.grad(weights.mul_(2), logits, grad)[0], wanted)


def test_no_tokens(device):
    logits = torch.empty(0, 8, device=device, requires_grad=True)
    weights, chosen = route(logits, Router(2, groups=4, top_groups=2))
    assert chosen.shape == torch.autograd.grad(weights.sum(), logits)[0].shape == (0, 8)


@pytest.mark.parametrize(
    ("router", "message"),
    [
        (Router(9), "cannot choose 9 of 8"),
        (Router(0), "cannot choose 0 of 8"),
        (Router(2, groups=3, top_groups=1), "must be equal"),
        (Router(3, groups=4, top_groups=1), "enough experts"),
        (Router(2, groups=2, top_groups=3), "from 3 of 2 groups"),
        (Router(2, normalize=Normalize.NONE), "normalize exponentials"),
    ],
)
def test_impossible_choices_are_refused(router, message):
    with pytest.raises(ValueError, match=message):
        route(torch.randn(3, 8), router)
