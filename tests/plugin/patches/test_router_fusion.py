"""`moe_router_fusion`, against Megatron's own unfused router."""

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
