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
    new_tile_amax,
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


def gradient_casts(x, grad, activation):
    """With and without the tiles' amax."""
    request = all_forms(SCALINGS["e5m2"])
    tile_amax = new_tile_amax(x, activation, request)
    assert tile_amax is not None
    outputs = [
        activation_forward(x, activation, request, tile_amax=t)[0] for t in (tile_amax, None)
    ]
    assert_same_fp8(*(output.rowwise for output in outputs))
    return [
        activation_backward(grad, x, activation, request, tile_amax=t)[0] for t in (tile_amax, None)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 8), (133, 264), (4099, 4104)], ids=str)
@pytest.mark.parametrize("kind", ["gated", "clamped-offset"])
def test_the_tiles_amax_changes_no_byte(monkeypatch, dtype, shape, kind):
    monkeypatch.setattr("te_backend.ops.activation.LARGE_INPUT", 0)
    rows, cols = shape
    for function in FORMULAS.keys() - {Function.SQUARED_RELU}:
        for spread in (0, 1):  # The second has outliers among tokens and among features.
            x, grad = (
                (
                    torch.randn(rows, width, device="cuda")
                    * (spread * torch.randn(rows, 1, device="cuda")).exp().clamp(max=4)
                    * (spread * torch.randn(width, device="cuda")).exp().clamp(max=4)
                ).to(dtype)
                for width in (2 * cols, cols)
            )
            pruned, whole = gradient_casts(x, grad, Activation(function, **KINDS[kind]))
            assert pruned.scaling.measured == pruned.plain.abs().max() == whole.scaling.measured
            assert_same_fp8(pruned.rowwise, whole.rowwise)
            assert_same_fp8(pruned.transposed, whole.transposed)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [300.0, math.inf, math.nan])
@pytest.mark.parametrize("place", ["gate", "factor", "grad"])
def test_the_tiles_amax_hides_no_outlier_in_the_last_tile(place, value):
    x, grad = (torch.randn(4099, n * 4104, device="cuda").bfloat16() for n in (2, 1))
    x[-1, 4103], x[-1, -1], grad[-1, -1] = 1, 1, 0.25
    dict(gate=x[:, :4104], factor=x, grad=grad)[place][-1, -1] = value
    activation, request = Activation(Function.SILU, gated=True), all_forms(SCALINGS["e5m2"])
    tile_amax = new_tile_amax(x, activation, request)
    activation_forward(x, activation, request, tile_amax=tile_amax)
    found, _ = activation_backward(grad, x, activation, request, tile_amax=tile_amax)
    amax = found.plain.abs().max().float()
    assert not amax < 60
    torch.testing.assert_close(found.scaling.measured[0], amax, rtol=0, atol=0, equal_nan=True)
