import math

import pytest
import torch
from support.groups import COUNTS, grouped_rows, poison_free_memory
from support.numerics import (
    DTYPES,
    ROUNDING,
    SCALINGS,
    all_forms,
    assert_cast_of_its_plain_form,
    assert_same_fp8,
    assert_same_operand,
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
from te_backend.ops.groups import Groups
from te_backend.ops.operand import NOTHING, PLAIN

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
    assert_same_fp8(kept.x, cast(x, FP8_COPY).rowwise)
    _, (expected,), _ = with_grads(exact(activation), [kept.x.dequantize().double()], grad)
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 767), (200, 384)], ids=str)
@pytest.mark.parametrize("keeps_fp8", [False, True])
@gated_or_not
def test_a_bias_gives_the_bits_of_its_rounded_sum(device, dtype, shape, keeps_fp8, gated):
    activation = Activation(Function.GELU_TANH, gated, keeps_fp8)
    x, grad = tensors(*shape, gated, device=device, dtype=dtype)
    bias, request, results = torch.randn_like(x[0]), all_forms(SCALINGS["e4m3"]), []
    for given, late_bias in ((x + bias, None), (x, bias)):
        output, kept = activation_forward(given, activation, request, bias=late_bias)
        if late_bias is not None:
            late_bias.zero_()
        results.append([output, *activation_backward(grad, kept, activation, request, PLAIN)])
    for expected, actual in zip(*results, strict=True):
        assert_same_operand(actual, expected)


def assert_the_tiles_amax_changes_no_bit(x, grad, activation, weights=None, groups=None):
    request = all_forms(SCALINGS["e5m2"]).within(groups)
    poison_free_memory("cuda")
    _, kept = activation_forward(x, activation, request, weights)
    assert kept.tile_amax is not None
    pruned, whole = (
        activation_backward(grad, one, activation, request, NOTHING.within(groups), weights)[0]
        for one in (kept, kept._replace(tile_amax=None))
    )
    assert_same_operand(pruned, whole, groups)
    amax = pruned.plain.abs().max().float()
    torch.testing.assert_close(pruned.scaling.measured.max(), amax, rtol=0, atol=0, equal_nan=True)
    return amax


@pytest.fixture
def all_inputs_are_large(monkeypatch):
    monkeypatch.setattr("te_backend.ops.activation.LARGE_INPUT", 0)


@pytest.mark.gpu
@pytest.mark.usefixtures("all_inputs_are_large")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 8), (133, 264), (4099, 4104)], ids=str)
@pytest.mark.parametrize("kind", ["plain", "gated", "clamped-offset"])
def test_the_tiles_amax_changes_no_bit(dtype, shape, kind):
    def draw(width, spread):
        """With a spread, there are outliers among tokens and among features."""
        sizes = [(spread * torch.randn(*n, device="cuda")).exp() for n in ((rows, 1), (width,))]
        values = torch.randn(rows, width, device="cuda")
        return (values * sizes[0].clamp(max=2) * sizes[1].clamp(max=2)).to(dtype)

    rows, cols = shape
    for function in Function:
        activation = Activation(function, **KINDS[kind])
        for spread in (0, 1):
            x, grad = draw(cols * (1 + activation.gated), spread), draw(cols, spread)
            assert_the_tiles_amax_changes_no_bit(x, grad, activation)


@pytest.mark.gpu
@pytest.mark.usefixtures("all_inputs_are_large")
@pytest.mark.parametrize(
    ("counts", "spare"), [COUNTS["ragged"], COUNTS["whole-tiles"], ([9000, 0, 3001, 7], 200)]
)
def test_the_tiles_amax_changes_no_bit_of_weighted_groups(counts, spare):
    x, grad = (grouped_rows(counts, spare, cols, "cuda") for cols in (2 * 1032, 1032))
    weights, groups = 4 * torch.randn(len(x), device="cuda"), Groups(counts, len(x), x)
    activation = Activation(Function.SILU, gated=True)
    assert assert_the_tiles_amax_changes_no_bit(x, grad, activation, weights, groups) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("value", [300.0, math.inf, math.nan])
@pytest.mark.parametrize("place", ["gate", "factor", "grad"])
def test_the_tiles_amax_hides_no_outlier_in_the_last_tile(place, value):
    x, grad = (torch.randn(4096, n * 4104, device="cuda").bfloat16() for n in (2, 1))
    x[-1, 4103], x[-1, -1], grad[-1, -1] = 1, 1, 0.25
    dict(gate=x[:, :4104], factor=x, grad=grad)[place][-1, -1] = value
    assert not assert_the_tiles_amax_changes_no_bit(x, grad, Activation(Function.SILU, True)) < 60
