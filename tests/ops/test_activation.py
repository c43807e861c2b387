import math

import pytest
import torch
from support.numerics import (
    DTYPES,
    ROUNDING,
    SCALINGS,
    all_forms,
    assert_cast_of_its_plain_form,
    assert_same_fp8,
    error,
    with_grads,
)

from te_backend.ops.activation import (
    FP8_COPY,
    Activation,
    Function,
    activation_backward,
    activation_forward,
)
from te_backend.ops.cast import cast
from te_backend.ops.operand import PLAIN

FORMULAS = {
    Function.SILU: lambda x: x / (1 + (-x).exp()),
    Function.GELU: lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    Function.GELU_TANH: lambda x: (
        x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    ),
    Function.SQUARED_RELU: lambda x: x.clamp(min=0) ** 2,
    Function.QUICK_GELU: lambda x: x / (1 + (-1.702 * x).exp()),
}
LIMIT = 2.5
KINDS = {
    "plain": {},
    "gated": dict(gated=True),
    "clamped": dict(gated=True, limit=LIMIT),
    "offset": dict(gated=True, offset=-0.5),
    "clamped-offset": dict(gated=True, limit=LIMIT, offset=1.0),
}
gated_or_not = pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])


def exact(activation):
    formula = FORMULAS[activation.function]

    def gated(x):
        (first, second), limit = x.chunk(2, 1), activation.limit
        first = first.where(first <= limit, limit)
        second = second.where(second.abs() <= limit, second.detach().sign() * limit)
        return formula(first) * (second + activation.offset)

    return gated if activation.gated else formula


def tensors(rows, cols, gated, **where):
    return 3 * torch.randn(rows, cols * (1 + gated), **where), torch.randn(rows, cols, **where)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", Function)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_matches_fp64(device, dtype, function, kind):
    activation = Activation(function, **kind)
    for shape in ((7, 767), (200, 256)):
        x, grad = tensors(*shape, activation.gated, device=device, dtype=dtype)
        x[0], x[1] = LIMIT, -LIMIT
        expected, (expected_grad,), _ = with_grads(exact(activation), [x.double()], grad)
        output, kept = activation_forward(x, activation, PLAIN)
        grad_input, rebuilt = activation_backward(grad, kept, activation, PLAIN, PLAIN)
        assert error(output.plain, expected) < ROUNDING[dtype]
        assert error(grad_input.plain, expected_grad) < ROUNDING[dtype]
        assert torch.equal(rebuilt.plain, output.plain)


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
@pytest.mark.parametrize("shape", [(7, 767), (130, 712), (33, 192), (200, 384)])
@gated_or_not
def test_writes_the_cast_of_its_results(device, scaling, shape, gated):
    activation, request = Activation(Function.SILU, gated), all_forms(scaling)
    x, grad = tensors(*shape, gated, device=device, dtype=torch.bfloat16)
    output, kept = activation_forward(x, activation, request)
    results = activation_backward(grad, kept, activation, request, all_forms(output.scaling))
    for operand in (output, *results):
        assert_cast_of_its_plain_form(operand, scaling)


@pytest.mark.parametrize("shape", [(7, 767), (130, 712), (200, 384)])
@pytest.mark.parametrize("kind", ["plain", "gated", "clamped-offset"])
def test_backward_from_an_fp8_copy(device, shape, kind):
    activation = Activation(Function.GELU_TANH, keeps_fp8=True, **KINDS[kind])
    x, grad = tensors(*shape, activation.gated, device=device, dtype=torch.bfloat16)
    output, kept = activation_forward(x, activation, PLAIN)
    assert error(output.plain, exact(activation)(x.double())) < ROUNDING[x.dtype]
    assert_same_fp8(kept, cast(x, FP8_COPY).rowwise)
    _, (expected,), _ = with_grads(exact(activation), [kept.dequantize().double()], grad)
    grad_input, _ = activation_backward(grad, kept, activation, PLAIN)
    assert error(grad_input.plain, expected) < ROUNDING[x.dtype]


@pytest.mark.parametrize("function", Function)
def test_large_inputs_stay_finite_and_nan_stays_nan(device, function):
    x = torch.tensor([[-1e4, -200, 0, 200, 1e4, 1, 2, math.nan]], device=device)
    output, kept = activation_forward(x, Activation(function), PLAIN)
    grad, _ = activation_backward(torch.ones_like(x), kept, Activation(function), PLAIN)
    for result in (output.plain, grad.plain):
        assert result[0].isfinite().tolist() == [True] * 7 + [False]


def test_a_clamp_takes_in_infinity_and_keeps_nan(device):
    activation = Activation(Function.QUICK_GELU, gated=True, limit=LIMIT, offset=1.0)
    x = torch.tensor([[math.inf, 1, math.nan, 1, 1, -math.inf, 1, math.nan]], device=device)
    output, kept = activation_forward(x, activation, PLAIN)
    grad, _ = activation_backward(torch.ones_like(output.plain), kept, activation, PLAIN)
    assert output.plain[0].isfinite().tolist() == [True, True, False, False]
    assert grad.plain[0, [0, 5]].tolist() == [0, 0] and grad.plain[0, [2, 3]].isnan().all()
