"""`moe_router_fusion`, against Megatron's own unfused router."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.models import DEVICE, FP32, LLAMA, make_model
from support.numerics import error

GROUPS = dict(moe_router_num_groups=4, moe_router_group_topk=2)
SIGMOID = dict(moe_router_score_function="sigmoid")
# name: (fields, the launches of the kernel)
ROUTERS = {
    "softmax": ({}, 2),
    "pre-softmax": (dict(moe_router_pre_softmax=True, moe_z_loss_coeff=0.1, **GROUPS), 2),
    "deepseek": (
        dict(
            SIGMOID,
            **GROUPS,
            moe_router_enable_expert_bias=True,
            moe_router_topk_scaling_factor=2.5,
            moe_router_load_balancing_type="seq_aux_loss",
        ),
        2,
    ),
    "one-sigmoid": (dict(SIGMOID, moe_router_topk=1, moe_aux_loss_coeff=0.0), 1),
    "dropping": (dict(moe_expert_capacity_factor=0.7), 2),
    "fp64": (dict(moe_router_dtype="fp64"), 0),
    "replay": (dict(moe_enable_routing_replay=True), 1),
}


def outcome(fields, padding_mask, **fusion):
    defaults = dict(num_moe_experts=16, moe_router_topk=4, moe_aux_loss_coeff=1.0)
    router = make_model(**LLAMA, **FP32, **defaults | fields, **fusion).decoder.layers[0].mlp.router
    torch.manual_seed(1)
    if router.expert_bias is not None:
        router.expert_bias.normal_(std=0.1)
    x = (5 * torch.randn(9, 3, 64, device=DEVICE)).requires_grad_()
    weights, chosen = router(x, padding_mask)
    return chosen, weights, *torch.autograd.grad(weights, x, torch.randn_like(weights))


@pytest.mark.every_release
@pytest.mark.parametrize("name", ROUTERS)
def test_it_routes_as_megatron_does(megatron, name, monkeypatch):
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    from megatron_plugin.patches import router

    # Outside a schedule, backward leaves a scale there that a later schedule cannot write to.
    monkeypatch.setattr(MoEAuxLossAutoScaler, "main_loss_backward_scale", None)
    fields, launches = ROUTERS[name]
    padding_mask = torch.rand(9, 3, device=DEVICE) < 0.2 if name == "softmax" else None
    with mock.patch.object(router, "route", wraps=router.route) as kernel:
        wanted_choices, *wanted = outcome(fields, padding_mask)
        choices, *found = outcome(fields, padding_mask, moe_router_fusion=True)
    assert kernel.call_count == launches
    assert torch.equal(choices, wanted_choices)
    assert max(map(error, found, wanted)) < 1e-5


@pytest.mark.every_release
@pytest.mark.parametrize("has_bias", [False, True])
def test_fp32_logits_need_no_fp32_tokens_in_backward(megatron, has_bias):
    from megatron.core.transformer.moe.moe_utils import router_gating_linear

    from te_backend.ops.moe import gating

    shapes = [(9, 3, 64), (16, 64), (16,)][: 2 + has_bias]
    inputs = [torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    logits = router_gating_linear(*inputs[:2], inputs[2] if has_bias else None, torch.float32)
    grad = torch.randn_like(logits)
    with mock.patch.object(gating, "split_floats", wraps=gating.split_floats) as split:
        logits.backward(grad)
    torch.nn.functional.linear(*exact).backward(grad.double())
    assert split.call_count == 1
    for found, wanted in zip(inputs, exact, strict=True):
        assert error(found.grad, wanted.grad.bfloat16()) < 5e-4


def balancing_loss(function):
    """What `function` gives, and the exact value."""
    probs = torch.rand(4096, 64, dtype=torch.float32, device=DEVICE)
    counts = torch.randint(500, 525, (64,), device=DEVICE)
    sizes = dict(total_num_tokens=4096, topk=8, num_experts=64, moe_aux_loss_coeff=1e-3)
    exact = (probs.double().sum(0) * counts).sum() * 64 * 1e-3 / (8 * 4096**2)
    return function(probs=probs, tokens_per_expert=counts, **sizes, fused=True), exact


@pytest.mark.every_release
@pytest.mark.parametrize("default", [torch.float32, torch.bfloat16, torch.float16])
def test_the_auxiliary_loss_ignores_torchs_default_dtype(megatron, default):
    from megatron.core.transformer.moe import router

    torch.set_default_dtype(default)
    try:
        loss, exact = balancing_loss(router.switch_load_balancing_loss_func)
    finally:
        torch.set_default_dtype(torch.float32)
    assert error(loss, exact) < 1e-6


def test_an_auxiliary_loss_that_was_patched_first_is_called(megatron):
    from megatron.core.transformer.moe import moe_utils

    from megatron_plugin.patches import router

    def doubled(**arguments):
        return 2 * moe_utils.switch_load_balancing_loss_func(**arguments)

    loss, exact = balancing_loss(partial(router._aux_loss, doubled))
    assert error(loss, 2 * exact) < 1e-6


def test_an_auxiliary_loss_that_was_edited_is_called(megatron, monkeypatch):
    from megatron.core.transformer.moe import moe_utils, router

    from megatron_plugin.config.known_code import EDITED

    def edited(probs, tokens_per_expert, **arguments):
        return probs.sum()

    original = moe_utils.switch_load_balancing_loss_func
    monkeypatch.setattr(original, "__code__", edited.__code__)
    monkeypatch.setitem(EDITED, "auxiliary loss", [])
    loss, _ = balancing_loss(router.switch_load_balancing_loss_func)
    assert loss.item() == pytest.approx(4096 * 64 / 2, rel=0.02)
