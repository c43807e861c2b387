import pytest
import torch
from support.numerics import (
    DTYPES,
    ROUNDING,
    SCALINGS,
    all_forms,
    assert_cast_of_its_plain_form,
    error,
    with_grads,
)

from te_backend.layers.dense.dropout import BiasDropoutAdd
from te_backend.ops.dropout import Dropout, bias_dropout_add, random_numbers
from te_backend.ops.operand import PLAIN

SHAPES = pytest.mark.parametrize("shape", [(134, 264), (7, 133)], ids=str)


def factors(shape, dropout):
    ones = torch.ones(shape, device=dropout.seed.device)
    return bias_dropout_add(ones, None, None, dropout, PLAIN).plain


def test_the_generator_is_philox():
    """The algorithm's known answer for a counter and a key of zeros."""
    halves = random_numbers(1, 8, torch.zeros(1, dtype=torch.int64)).view(4, 2)
    words = (halves[:, 0] + 2**16 * halves[:, 1]).tolist()
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@SHAPES
def test_the_mask_is_the_references(device, shape):
    seed = torch.tensor([0x3456_789A_FEDC_BA98])
    keeps = factors(shape, Dropout(0.25, seed.to(device))) != 0
    assert torch.equal(keeps.cpu(), random_numbers(*shape, seed) >= 2**14)


@pytest.mark.parametrize("probability", [0.1, 0.5, 1.0])
def test_elements_are_dropped_independently_and_the_mean_stays(device, probability):
    torch.manual_seed(0)
    first, second = (factors((256, 512), Dropout.draw(probability, device)) for _ in range(2))
    assert first.mean().item() == pytest.approx(float(probability < 1), abs=0.015)
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(8, 1)):
        both = ((first == 0) & (other == 0)).float().mean()
        assert both.item() == pytest.approx(probability**2, abs=0.007)


@pytest.mark.parametrize("dtype", DTYPES)
@SHAPES
def test_matches_torch_with_the_same_mask(device, dtype, shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size, device=device).to(dtype) for size in (shape, shape[1:], shape)]
    torch.manual_seed(1)
    mask = factors(shape, Dropout.draw(0.25, device)) != 0
    torch.manual_seed(1)
    output, grads, grad = with_grads(lambda *x: BiasDropoutAdd.apply(0.25, *x), inputs)
    expected, expected_grads, _ = with_grads(
        lambda residual, bias, x: residual + (x + bias) * mask / 0.75,
        [x.double() for x in inputs],
        grad,
    )
    assert error(output, expected) < ROUNDING[dtype]
    for actual, wanted, roundings in zip(grads, expected_grads, (1, 2, 1), strict=True):
        assert error(actual, wanted) < roundings**0.5 * ROUNDING[dtype]


@SHAPES
def test_casts_the_gradient(device, shape):
    torch.manual_seed(0)
    grad, dropout = torch.randn(shape, device=device).bfloat16(), Dropout.draw(0.1, device)
    for scaling in SCALINGS.values():
        masked = bias_dropout_add(grad, None, None, dropout, all_forms(scaling))
        assert_cast_of_its_plain_form(masked, scaling)
