import math
import random

import pytest
import torch
from safetensors.torch import load_file
from support.numerics import DTYPES, SCALINGS, all_forms, assert_same_fp8, bytes_of, error

from te_backend.ops.cast import cast, sum_rows
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity
from te_backend.ops.scale_update import update_scales
from te_backend.ops.transpose import transpose

SCALINGS = {**SCALINGS, "128x128": Scaling(E4M3, Granularity.TILE)}
every_scaling = pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)


def random_matrix(seed):
    """Ragged or whole shapes, with rows of very different magnitudes."""
    rng = random.Random(seed)
    rows, cols = (rng.choice([rng.randint(1, 300), 8 * rng.randint(1, 40)]) for _ in range(2))
    dtype = rng.choice(DTYPES)
    reach = 2 if dtype == torch.float16 else 15
    generator = torch.Generator().manual_seed(seed)
    magnitudes = 10 ** (rng.uniform(-reach, reach) + torch.rand(rows, 1, generator=generator))
    return (torch.randn(rows, cols, generator=generator) * magnitudes).to(dtype)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_tensorwise_equals_te(device, references, name):
    te = load_file(references / "casts.safetensors")
    made = cast(te["input"].to(device), all_forms(SCALINGS[name]))
    assert torch.equal(bytes_of(made.rowwise), te[f"tensorwise.{name}.bytes"])
    assert torch.equal(bytes_of(made.transposed), te[f"tensorwise.{name}.bytes"].t())
    assert made.rowwise.scale_inv.item() == te[f"tensorwise.{name}.scale_inv"].item()


@pytest.mark.parametrize("name", ["1x128", "128x128"])
def test_blockwise_equals_te(device, references, name):
    te = load_file(references / "casts.safetensors")
    made = cast(te["input"].to(device), all_forms(SCALINGS[name])).rowwise
    assert torch.equal(bytes_of(made), te[f"blockwise.{name}.bytes"])
    assert torch.equal(made.dequantize().cpu(), te[f"blockwise.{name}.dequantized"].float())


def test_delayed_scales_equal_te(device, references):
    te = load_file(references / "casts.safetensors")
    recorded, expected = torch.zeros(2, 1, device=device)
    history = torch.zeros(1, 4, device=device)
    request = Request(rowwise=True, scaling=Scaling(E4M3, expected=expected, record=recorded))
    for amax, scale in zip(te["delayed.amax"], te["delayed.scale_after"], strict=True):
        cast(amax.view(1, 1).to(device), request)
        update_scales(recorded, history, expected, margin=1, most_recent=False)
        made = cast(torch.zeros(1, 1, device=device), request).rowwise
        assert made.scale_inv.item() == scale.float().reciprocal().item()


@every_scaling
@pytest.mark.parametrize("seed", range(12))
def test_every_element_is_rounded_to_its_neighbour(device, scaling, seed):
    x = random_matrix(seed)
    made = cast(x.to(device), all_forms(scaling))
    format = torch.finfo(scaling.dtype)
    for matrix, exact in ((made.rowwise, x.double()), (made.transposed, x.double().t())):
        ones = matrix._replace(buffer=matrix.buffer.clone())
        ones.data.fill_(1)
        unit = ones.dequantize().double().cpu()
        half_step = format.eps / 2 * torch.maximum(exact.abs(), unit * format.smallest_normal)
        assert ((matrix.dequantize().cpu() - exact).abs() <= half_step * 1.0001).all()
        assert matrix.data.float().abs().max() >= format.max / 2
        assert not bytes_of(matrix)[len(exact) :].any()
        assert not bytes_of(matrix)[:, exact.shape[1] :].any()
        if scaling.granularity is not Granularity.TENSOR:
            assert (unit.log2() == unit.log2().round()).all()
    assert error(made.column_sums.sum(0), x.double().sum(0)) < 1e-5


@pytest.mark.gpu
@every_scaling
def test_kernel_gives_the_reference_bytes(scaling):
    for seed in range(40):
        x = random_matrix(seed)
        # An odd offset takes the path for unaligned rows.
        on_gpu = torch.cat([x.new_zeros(seed % 2), x.flatten()]).cuda()[seed % 2 :].view(x.shape)
        made, expected = (cast(tensor, all_forms(scaling)) for tensor in (on_gpu, x))
        assert_same_fp8(made.rowwise, expected.rowwise)
        assert_same_fp8(made.transposed, expected.transposed)


@every_scaling
@pytest.mark.parametrize("magnitude", [0.0, 1e-38, 1e-43, 3e38])
def test_extreme_magnitudes_give_finite_scales(device, scaling, magnitude):
    x = torch.full((256, 256), magnitude)
    x[3], x[128:, :128] = 0, 0
    made = cast(x.to(device), all_forms(scaling))
    for matrix, exact in ((made.rowwise, x), (made.transposed, x.t())):
        assert matrix.scale_inv.isfinite().all() and (matrix.scale_inv > 0).all()
        assert not matrix.dequantize().cpu()[exact == 0].any()
        if magnitude in (1e-38, 3e38):
            assert error(matrix.dequantize(), exact) < 0.07


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", [*SCALINGS, "delayed"])
def test_a_non_finite_value_stays_non_finite(device, name, value):
    delayed = Scaling(E4M3, measure=False, expected=torch.ones(1, device=device))
    x = torch.randn(130, 136, device=device, dtype=torch.bfloat16)
    x[129, 5] = value
    made = cast(x, all_forms(SCALINGS.get(name, delayed)))
    assert made.rowwise.dequantize()[129, 5].isnan()
    assert made.transposed.dequantize()[5, 129].isnan()
    assert made.rowwise.scale_inv.isfinite().all()


def test_a_stale_scale_saturates(device):
    scaling = Scaling(E4M3, measure=False, expected=torch.ones(1, device=device))
    made = cast(torch.tensor([[0.5, -100.0]], device=device), all_forms(scaling))
    assert made.rowwise.dequantize().tolist() == [[0.5, -1.0]]


@pytest.mark.gpu
@pytest.mark.big
def test_more_than_two_to_the_31_elements():
    x = torch.zeros(65537, 32768, dtype=torch.bfloat16, device="cuda")
    x[0, 0], x[-1, -1] = 1, -448 * 4
    made = cast(x, Request(rowwise=True, transposed=True, scaling=Scaling(E4M3)))
    assert made.rowwise.scale_inv.item() == 4
    assert made.rowwise.data[65536, -1].item() == made.transposed.data[-1, 65536].item() == -448
    assert made.transposed.data[0, 0].item() == 0.25


@pytest.mark.parametrize("length", [1, 3, 700])
@pytest.mark.parametrize("most_recent", [False, True])
def test_scale_update_follows_each_history(device, length, most_recent):
    rng = random.Random(length)
    windows = [[rng.randint(1, 9999) for _ in range(length)] for _ in range(5)]
    history = torch.tensor(windows, dtype=torch.float32, device=device)
    expected, wanted = torch.zeros(5, device=device), [0.0] * 5
    for _ in range(12):
        amaxes = [
            rng.choice([0, math.inf, math.nan, *rng.sample(range(1, 20000), 4)]) for _ in wanted
        ]
        recorded = torch.tensor(amaxes, dtype=torch.float32, device=device)
        update_scales(recorded, history, expected, 2, most_recent)
        for slot, amax in enumerate(amaxes):
            if 0 < amax < math.inf:
                windows[slot] = [amax, *windows[slot][:-1]]
                wanted[slot] = 4 * (amax if most_recent else max(windows[slot]))
        assert (history.tolist(), expected.tolist()) == (windows, wanted)
        assert not recorded.any()


def test_sum_rows_writes_or_adds(device):
    partial, start = torch.randn(70, 45, device=device), torch.randn(45, device=device)
    total = partial.double().sum(0)
    assert error(sum_rows(partial, start.clone(), accumulate=True), total + start) < 1e-6
    assert error(sum_rows(partial, start.bfloat16(), accumulate=False), total) < 3e-3


def test_bad_tensors_are_refused(device):
    request = all_forms(Scaling(E4M3))
    x = torch.zeros(4, 6, device=device)
    with pytest.raises(TypeError, match=r"float64.*convert it"):
        cast(x.double(), request)
    with pytest.raises(ValueError, match="contiguous matrix"):
        cast(x.t(), request)
    with pytest.raises(ValueError, match=r"shape \(6,\)"):
        sum_rows(x, torch.zeros(5, device=device), accumulate=False)


@pytest.mark.parametrize("scaling", ["e4m3", "e5m2"])
@pytest.mark.parametrize("shape", [(1, 1), (133, 71), (256, 128), (7, 520), (0, 16)])
def test_a_transpose_of_the_bytes_is_the_transposing_cast(device, scaling, shape):
    both = cast(torch.randn(shape, device=device), all_forms(SCALINGS[scaling]))
    both.rowwise.data.view(torch.uint8)[shape[0] :] = 255  # A gather leaves anything there.
    assert_same_fp8(transpose(both.rowwise), both.transposed)


def test_blocks_cannot_be_transposed():
    with pytest.raises(ValueError, match="single scale"):
        transpose(cast(torch.randn(16, 128), all_forms(SCALINGS["1x128"])).rowwise)
