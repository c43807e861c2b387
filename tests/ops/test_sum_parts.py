import pytest
import torch
from support.numerics import DTYPES, ROUNDING, error

from te_backend.ops.sum_parts import sum_parts


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "rows", "cols"), [(1, 64, 1), (3, 37, 135), (7, 130, 256)])
def test_the_sum_is_rounded_once_and_stays_in_its_columns(device, dtype, count, rows, cols):
    parts = torch.randn(count + 1, rows, cols, device=device).to(dtype)
    wide = torch.zeros(rows, 3 * cols, device=device, dtype=dtype)
    sum_parts(parts[0], parts[1:], wide[:, cols : 2 * cols])
    assert error(wide[:, cols : 2 * cols], parts.double().sum(0)) < ROUNDING[dtype]
    assert torch.equal(wide[:, cols : 2 * cols], sum(parts[1:].float(), parts[0].float()).to(dtype))
    assert not wide[:, :cols].any() and not wide[:, 2 * cols :].any()


@pytest.mark.parametrize("cols", [3, 64])
def test_the_parts_may_be_some_rows_of_taller_matrices(device, cols):
    parts = torch.randint(9, (4, 11, cols), device=device).bfloat16()[:, 3:]
    sum_parts(parts[0], parts[1:], total := torch.empty_like(parts[0]))
    assert torch.equal(total, parts.sum(0))


def test_an_output_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="2 rows of 3 adjacent"):
        sum_parts(torch.ones(2, 3), torch.ones(1, 2, 3), torch.ones(3, 2).t())
