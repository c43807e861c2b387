"""What works on torch's layers gives the same result on these, or raises."""

import pytest
import torch
import torch.nn.functional as F
from support.numerics import error
from torch import nn

from te_backend import GroupedLinear, GroupedMLP, LayerNorm, Linear, NormLinear
from te_backend.layers.core import LinearCore
from te_backend.layers.dense.loss import cross_entropy, linear_cross_entropy

COUNTS = [5, 0, 7]


def torch_grouped(layer, x):
    parts = enumerate(x.split(COUNTS))
    return torch.cat(
        [F.linear(p, getattr(layer, f"weight{g}"), getattr(layer, f"bias{g}")) for g, p in parts]
    )


# How to build a layer, its further arguments, and the same function in plain torch.
LAYERS = {
    "linear": (lambda **k: Linear(16, 8, **k), (), lambda m, x: F.linear(x, m.weight, m.bias)),
    "norm": (
        lambda **k: LayerNorm(16, **k),
        (),
        lambda m, x: F.layer_norm(x, [16], m.weight, m.bias),
    ),
    "norm-linear": (
        lambda **k: NormLinear(16, 8, **k),
        (),
        lambda m, x: F.linear(
            F.layer_norm(x, [16], m.layer_norm_weight, m.layer_norm_bias), m.weight, m.bias
        ),
    ),
    "grouped": (lambda **k: GroupedLinear(3, 16, 8, **k), (COUNTS,), torch_grouped),
    "grouped-mlp": (
        lambda **k: GroupedMLP(3, 16, 8, True, activation="gelu", **k),
        (COUNTS,),
        lambda m, x: torch_grouped(m.linear_fc2, F.gelu(torch_grouped(m.linear_fc1, x))),
    ),
}


@pytest.fixture(params=LAYERS)
def case(request, device):
    """Parameters with empty `main_grad`s, a function that gives a loss, and its true gradients."""
    build, arguments, reference = LAYERS[request.param]
    layer = build(accumulate_main_grad=True, device=device)
    parameters = [*layer.parameters()]
    for parameter in parameters:
        nn.init.normal_(parameter)
        parameter.main_grad = torch.zeros_like(parameter)
    x = torch.randn(sum(COUNTS), 16, device=device, requires_grad=True)
    *expected, _ = torch.autograd.grad(reference(layer, x).square().sum(), [*parameters, x])
    return parameters, x, lambda: layer(x, *arguments).square().sum(), expected


def assert_close(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert error(one, other) < 1e-5


def test_a_hook_sees_the_gradient_and_its_result_counts(case):
    parameters, _, loss, expected = case
    seen = []
    handle = parameters[0].register_hook(lambda grad: seen.append(grad) or 3 * grad)
    loss().backward()
    handle.remove()
    loss().backward()
    assert_close(seen, expected[:1])
    totals = [4 * expected[0], *(2 * grad for grad in expected[1:])]
    assert_close([p.main_grad for p in parameters], totals)
    assert all(p.grad is None for p in parameters)


def test_a_hook_after_accumulation_finds_the_gradient(case):
    parameters, _, loss, expected = case
    seen = []
    parameters[-1].register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    loss().backward()
    assert_close(seen, expected[-1:])
    assert_close([p.main_grad for p in parameters], expected)


def test_autograd_grad_returns_gradients_and_leaves_main_grad_alone(case):
    parameters, x, loss, expected = case
    assert_close(torch.autograd.grad(loss(), parameters), expected)
    torch.autograd.grad(loss(), x)
    assert not any(p.main_grad.any() or p.grad is not None for p in parameters)


def test_backward_fills_only_its_inputs(case):
    parameters, _, loss, expected = case
    loss().backward(inputs=parameters[:1])
    assert_close([parameters[0].main_grad], expected[:1])
    assert not any(p.main_grad.any() or p.grad is not None for p in parameters[1:])


def test_a_second_derivative_raises(case):
    _, x, loss, _ = case
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(), x, create_graph=True)


def test_a_second_derivative_raises_though_the_output_gradient_is_constant(device):
    x = torch.randn(4, 16, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(LayerNorm(16, device=device)(x).sum(), x, create_graph=True)


def test_backward_leaves_the_callers_logits_alone(device):
    source = torch.randn(12, 40, device=device, requires_grad=True)
    labels, grads = torch.randint(40, (12,), device=device), []
    for loss in (cross_entropy, lambda *args: F.cross_entropy(*args, reduction="none")):
        logits = 2 * source
        z_loss = logits.logsumexp(-1).square().sum()
        grads += torch.autograd.grad(loss(logits, labels).sum() + z_loss, source)
        assert torch.equal(logits, 2 * source)
    assert error(*grads) < 1e-5


def test_the_fused_loss_can_run_backward_twice(device):
    x, weight = (torch.randn(n, 16, device=device, requires_grad=True) for n in (12, 40))
    labels = torch.randint(40, (12,), device=device)
    loss = linear_cross_entropy(LinearCore(None, x.device), True, x, weight, labels, None, None)
    first = torch.autograd.grad(loss.sum(), [x, weight], retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss.sum(), [x, weight])))


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_patched_layer_of_a_grouped_mlp_is_called(where, monkeypatch):
    mlp, x, calls = GroupedMLP(3, 16, 8), torch.randn(sum(COUNTS), 16), []
    expected = mlp(x, COUNTS)
    owner = GroupedLinear if where == "class" else mlp.linear_fc1
    original = owner.forward
    monkeypatch.setattr(owner, "forward", lambda *args: calls.append(1) or original(*args))
    assert torch.equal(mlp(x, COUNTS), expected)
    assert len(calls) == (2 if where == "class" else 1)
