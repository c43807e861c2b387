import pytest
import torch
from support.numerics import DTYPES

from te_backend.ops.accumulate_stats import StatField, accumulate_stats, empty_totals
from te_backend.ops.cast import cast
from te_backend.ops.groups import Groups
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity

SCALINGS = [Scaling(E4M3), Scaling(E5M2), *(Scaling(E4M3, Granularity(n)) for n in (1, 2))]


def wide(rows, cols, device, dtype=torch.bfloat16):
    """Some values are zero, and some underflow."""
    x = torch.randn(rows, cols) * torch.randn(rows, cols).mul(4).exp().clamp(max=1e4)
    return x.where(torch.rand(rows, cols) > 0.1, 0).to(device, dtype)


def form_of(x, scaling, transposed, groups=None):
    request = Request.one_layout(scaling, transposed, groups)
    return cast(x, request)[1 + transposed]


def tallied(x, scaling, transposed, groups=None, totals=None):
    totals = empty_totals(1, x.device)[0] if totals is None else totals
    accumulate_stats(x, totals, 0, form_of(x, scaling, transposed, groups), transposed, groups)
    return totals


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
def test_totals_match_fp64(device, dtype, transposed, scaling):
    for shape in ((1, 1), (300, 203), (129, 384)):
        x = wide(*shape, device, dtype) + (shape[0] == 1)
        back = form_of(x, scaling, transposed).dequantize().double()
        exact, back = x.double(), back.t() if transposed else back
        real = exact != 0
        expected = [
            *(x.numel(), 0, real.sum(), exact.sum(), exact.abs().sum(), exact.square().sum()),
            *((real & (back == 0)).sum(), 0, (back - exact).square().sum()),
            (back[real] / exact[real] - 1).abs().sum(),
            *(exact.max(), -exact.min(), -exact[real].abs().min()),
        ]
        found = tallied(x, scaling, transposed).tolist()
        assert found[: StatField.MAX_SCALE] == pytest.approx(list(map(float, expected)), rel=1e-6)
        largest = exact.abs().max().item() / torch.finfo(scaling.dtype).max
        assert 0.9999 * largest < found[StatField.MAX_SCALE] <= 2 * largest
        assert 0 < -found[StatField.MIN_SCALE] <= max(found[StatField.MAX_SCALE], 1)


def test_more_tiles_than_blocks(device):
    x = wide(2600, 2056, device)
    found = tallied(x, SCALINGS[2], False).tolist()
    assert found[StatField.FINITE] == x.numel()
    assert found[StatField.SQUARES] == pytest.approx(x.double().square().sum().item(), rel=1e-12)


def test_a_stale_scale_overflows(device):
    x = torch.tensor([[1.0, -2.0, 2.5, -7.0]], device=device)
    found = tallied(x, Scaling(E4M3, expected=x.new_tensor([2.0])), False)
    assert found[StatField.OVERFLOWS] == 2
    assert found[StatField.SQUARE_ERRORS].item() == pytest.approx(0.25 + 25)


def test_values_that_are_not_finite_are_counted_dated_and_left_out(device):
    totals = empty_totals(1, device)[0]
    for moment, odd in ((3, 1.0), (9, torch.inf), (7, torch.nan), (8, -torch.inf)):
        accumulate_stats(torch.tensor([[-2.0, odd]], device=device), totals, moment)
    found = dict(zip(StatField, totals.tolist(), strict=True))
    assert (found[StatField.FINITE], found[StatField.NON_FINITE], found[StatField.SUM]) == (
        5,
        3,
        -7,
    )
    assert (found[StatField.MAX], found[StatField.MIN], found[StatField.FIRST_NON_FINITE]) == (
        1,
        2,
        -7,
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
def test_groups_add_up_and_spare_rows_are_not_read(device, transposed, scaling):
    counts, x = [130, 0, 1, 256], wide(400, 136, device)
    x[sum(counts) :] = torch.nan
    groups = Groups(torch.tensor(counts, device=device), len(x), x)
    expected = empty_totals(1, device)[0]
    for rows in x[: sum(counts)].split(counts):
        tallied(rows, scaling, transposed, totals=expected)
    assert tallied(x, scaling, transposed, groups).tolist() == pytest.approx(expected.tolist())


def test_another_tensors_form_is_refused(device):
    x, totals = wide(32, 48, device), empty_totals(1, device)[0]
    with pytest.raises(ValueError, match="another shape"):
        accumulate_stats(x, totals, fp8=form_of(x[:16], SCALINGS[0], False))
