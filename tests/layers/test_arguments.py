"""The arguments that layers share reach each of them, as do those that no other test gives."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.numerics import ROUNDING, error
from torch import nn

from te_backend import (
    ActivationOffload,
    BlockwiseScaling,
    ColumnParallelLinear,
    DelayedScaling,
    GroupedLinear,
    GroupedMLP,
    LayerNorm,
    Linear,
    NormLinear,
    Packing,
    RMSNorm,
    RowParallelLinear,
    TensorwiseScaling,
)
from te_backend.layers import core
from te_backend.layers.owner import CoreOwner
from te_backend.ops import gemm
from te_backend.ops.moe import grouped_gemm

WIDTH, COUNTS = 16, [5, 3]
LINEAR = {
    "plain": partial(Linear, WIDTH, WIDTH),
    "column": partial(ColumnParallelLinear, WIDTH, WIDTH),
    "row": partial(RowParallelLinear, WIDTH, WIDTH),
    "norm": partial(NormLinear, WIDTH, WIDTH),
    "grouped": partial(GroupedLinear, len(COUNTS), WIDTH, WIDTH),
    "mlp": partial(GroupedMLP, len(COUNTS), WIDTH, WIDTH),
}
NORMS = {"layer-norm": partial(LayerNorm, WIDTH), "rms-norm": partial(RMSNorm, WIDTH)}


def every(layers):
    return pytest.mark.parametrize("make", layers.values(), ids=layers)


def run(layer, x):
    return layer(x, COUNTS) if isinstance(layer, GroupedLinear | GroupedMLP) else layer(x)


def rows(dtype=torch.float32):
    return torch.randn(sum(COUNTS), WIDTH, dtype=dtype, requires_grad=True)


@pytest.fixture
def gemms(monkeypatch):
    """Sees every GEMM of the reference path."""
    spy = mock.Mock(wraps=gemm.gemm)
    for module in (gemm, grouped_gemm, core):
        monkeypatch.setattr(module, "gemm", spy)
    return spy


@every(LINEAR)
@pytest.mark.parametrize("bias", [False, True])
def test_bias(make, bias):
    layer = make(bias=bias)
    for name, parameter in layer.named_parameters():
        if name.rpartition(".")[2].startswith("bias"):
            nn.init.ones_(parameter)
    assert run(layer, 0 * rows()).any() == bias


@every(LINEAR | NORMS)
def test_device_and_dtype(make):
    layer = make(device="meta", dtype=torch.float16)
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {("meta", torch.float16)}


@every(LINEAR | NORMS)
def test_accumulate_main_grad(make):
    plain, fused, x = make(), make(accumulate_main_grad=True), rows()
    fused.load_state_dict(plain.state_dict())
    for layer in (plain, fused):
        for parameter in layer.parameters():
            parameter.main_grad = torch.ones_like(parameter)
        run(layer, x).square().sum().backward()
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert ours.grad is None and (theirs.main_grad == 1).all()
        assert error(ours.main_grad, 1 + theirs.grad) < ROUNDING[torch.float32]


@every(LINEAR)
@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_every_gemm(make, deterministic, gemms):
    run(make(deterministic=deterministic), rows()).sum().backward()
    assert {call.kwargs["deterministic"] for call in gemms.call_args_list} == {deterministic}


@pytest.mark.parametrize("kind", [TensorwiseScaling, DelayedScaling, BlockwiseScaling])
@pytest.mark.parametrize("fast", [False, True])
def test_each_direction_accumulates_fast_only_with_permission(kind, fast, gemms):
    for recipe in (kind(fast_backward=fast), kind(fast_forward=fast)):
        Linear(WIDTH, WIDTH, recipe=recipe)(rows()).sum().backward()
    asked = [call.kwargs["fast_accumulation"] for call in gemms.call_args_list]
    assert asked == [False, fast, fast, fast, False, False]


@every(LINEAR)
def test_amax_group_reaches_every_history(make):
    group = mock.Mock(dist.ProcessGroup)
    layer = make(recipe=DelayedScaling(), amax_group=group)
    cores = [module.core for module in layer.modules() if isinstance(module, CoreOwner)]
    assert {history.group for one in cores for history in one.histories} == {group}


@every({name: make for name, make in (LINEAR | NORMS).items() if name != "mlp"})
def test_reset_parameters_draws_what_a_new_layer_has(make):
    torch.manual_seed(1)
    new = make()
    layer = copy.deepcopy(new)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, torch.nan)
    torch.manual_seed(1)
    layer.reset_parameters()
    assert all(map(torch.equal, layer.parameters(), new.parameters()))


@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm, partial(NormLinear, out_features=WIDTH)])
def test_eps(kind):
    """Far above the variance, it divides the result by its root."""
    small, large, x = kind(WIDTH, eps=1e8), kind(WIDTH, eps=4e8), rows()
    large.load_state_dict(small.state_dict())
    assert error(2 * large(x), small(x)) < ROUNDING[torch.float32]


def test_weights_scale_the_rows_of_a_grouped_mlp():
    mlp, x, weights = LINEAR["mlp"](), rows(), torch.rand(sum(COUNTS))
    expected = mlp(x, COUNTS) * weights[:, None]
    assert error(mlp(x, COUNTS, weights=weights), expected) < ROUNDING[torch.float32]


@pytest.mark.parametrize("retains", [False, True])
def test_retain_pinned_buffers(retains):
    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    # A limit that no other test has, since equal settings share a pool.
    offload = ActivationOffload(
        [layer], 1, min_elements=0, max_pinned_bytes=3 << 20, retain_pinned_buffers=retains
    )
    with offload.forward_pass():
        loss = layer(rows()).sum()
    loss.backward()
    assert offload.summary().pinned_bytes > 0
    for _ in range(12):
        with offload.forward_pass():
            pass
    assert bool(offload.summary().pinned_bytes) == retains


@pytest.mark.parametrize("eps", [None, -1e-5, float("nan"), "1e-5"])
def test_a_bad_eps_is_refused_at_once(eps):
    for build in (RMSNorm, lambda size, eps: NormLinear(size, 8, eps=eps)):
        with pytest.raises(ValueError, match="give a finite number"):
            build(8, eps)


def test_a_packing_asks_for_a_tensor():
    with pytest.raises(TypeError, match="cu_seqlens is a list; pass a tensor"):
        Packing([0, 3, 8])
