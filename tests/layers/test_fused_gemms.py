"""The experts' MLP gives the same bits whether or not its GEMMs gather and activate."""

from unittest import mock

import pytest
import torch
from support.numerics import RECIPES

import te_backend
from te_backend.layers.moe.grouped_call import GroupedCall
from te_backend.layers.moe.grouped_linear import fused_mlp
from te_backend.ops.extension import kernels
from te_backend.ops.groups import Groups
from te_backend.ops.moe.token_permutation import TokenPermutation

pytestmark = pytest.mark.gpu

BLOCKWISE, TENSORWISE, DELAYED = (RECIPES[name] for name in ("blockwise", "tensorwise", "delayed"))
# name: the recipes of FC1 and FC2, and whether forward and backward end in an epilogue
CASES = {
    "bf16": (None, None, True, True),
    "blockwise": (BLOCKWISE, BLOCKWISE, True, True),
    "tensorwise": (TENSORWISE, TENSORWISE, True, False),
    "delayed": (DELAYED, DELAYED, False, True),
    "bf16-wgrad": (*[te_backend.BlockwiseScaling(fp8_wgrad=False)] * 2, True, True),
    "fp8-then-bf16": (BLOCKWISE, None, True, True),
    "bf16-then-delayed": (None, DELAYED, True, True),
}


def train(recipes, permutes, bias):
    torch.manual_seed(0)
    settings = dict(device="cuda", dtype=torch.bfloat16, deterministic=True)
    mlp = te_backend.GroupedMLP(4, 264, 384, bias, **settings)
    layers = mlp.linear_fc1, mlp.linear_fc2
    for layer, recipe in zip(layers, recipes, strict=True):
        layer.core.set_recipe(recipe)
    optimizer, results = torch.optim.SGD(mlp.parameters(), lr=0.01), []
    for _ in range(4):
        te_backend.begin_step(mlp)
        chosen = torch.rand(300, 4, device="cuda") < torch.tensor([0.1, 0.05, 1, 0.6], device="cuda")
        routing = TokenPermutation.of_choices(chosen, 600)
        x = torch.randn(300 if permutes else 600, 264, device="cuda").bfloat16().requires_grad_()
        weights = torch.rand(600, device="cuda").requires_grad_()
        groups, order = Groups(routing.counts, 600, x), routing if permutes else None
        output = fused_mlp(layers[0], mlp._activation, layers[1], x, groups, weights, order)
        output.backward(torch.randn_like(output))
        results += [output, x.grad, weights.grad, *(p.grad.clone() for p in mlp.parameters())]
        optimizer.step()
        optimizer.zero_grad()
    return results


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("permutes", "bias"), [(True, False), (False, False), (True, True)])
def test_gives_the_bits_of_the_separate_kernels(monkeypatch, case, permutes, bias):
    monkeypatch.setattr("te_backend.ops.activation.LARGE_INPUT", 0)
    *recipes, forward, backward = CASES[case]
    names = "grouped_gemm_activation", "grouped_gemm_activation_backward"
    spies = [mock.Mock(wraps=getattr(kernels(), name)) for name in names]
    for name, spy in zip(names, spies, strict=True):
        monkeypatch.setattr(kernels(), name, spy)
    fused = train(recipes, permutes, bias)
    assert [spy.called for spy in spies] == [forward, backward]
    monkeypatch.setattr(GroupedCall, "can_fuse", lambda call: False)
    torch.testing.assert_close(fused, train(recipes, permutes, bias), rtol=0, atol=0)
