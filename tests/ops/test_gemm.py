import pytest
import torch
from support.groups import poison_free_memory
from support.numerics import DTYPES, ROUNDING, error

from te_backend.ops import gemm as gemms
from te_backend.ops.cast import cast
from te_backend.ops.gemm import LONGEST_FAST_SUM, gemm, row_pieces, rows_of
from te_backend.ops.gemm_plan import TUNING, Plan, restart_tuning
from te_backend.ops.one_group_plan import OWN_KERNEL
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity

SHAPES = [(1, 16, 16), (7, 767, 712), (144, 272, 400), (256, 384, 640)]
BLOCKS, TILES = Scaling(E4M3, Granularity.ROW_BLOCK), Scaling(E4M3, Granularity.TILE)
PAIRS = {
    "e4m3": (Scaling(E4M3), Scaling(E4M3)),
    "e5m2": (Scaling(E5M2), Scaling(E4M3)),
    "blocks-tiles": (BLOCKS, TILES),
    "e5m2-blocks-tiles": (Scaling(E5M2, Granularity.ROW_BLOCK), TILES),
    "blocks-blocks": (BLOCKS, BLOCKS),
}
FP8_SUM = 5e-4  # Hopper's tensor cores keep about 14 bits between promotions to FP32


def fp8(x, scaling):
    return cast(x, Request(rowwise=True, scaling=scaling)).rowwise


def varied(rows, cols, device):
    """Every block gets a scale of its own, so that a wrong scale layout shows."""
    by_row = 2 ** (torch.arange(rows) // 50 % 3)
    return (torch.randn(rows, cols) * by_row[:, None] * 2 ** (torch.arange(cols) // 128 % 4)).to(
        device
    )


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_fp8(device, pair, m, n, k):
    a, b = fp8(varied(m, k, device), PAIRS[pair][0]), fp8(varied(n, k, device) / 64, PAIRS[pair][1])
    exact = a.dequantize().double() @ b.dequantize().double().t()
    for dtype in DTYPES:
        bias = torch.randn(n, device=device).to(dtype)
        assert error(gemm(a, b, dtype, bias=bias), exact + bias) < ROUNDING[dtype] + FP8_SUM
    for dtype in (torch.float32, torch.bfloat16):
        start = torch.randn(m, n, device=device).to(dtype)
        total = start.clone()
        assert gemm(a, b, dtype, out=total, accumulate=True) is total
        assert error(total, exact + start) < ROUNDING[dtype] + FP8_SUM


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_plain_in_every_layout(device, dtype, m, n, k):
    a, b, bias = (torch.randn(s, device=device).to(dtype) for s in ((m, k), (n, k), (n,)))
    exact = a.double() @ b.double().t()
    for left in (a, a.t().contiguous().t(), a.repeat(1, 2)[:, :k]):
        for right in (b, b.t().contiguous().t()):
            assert error(gemm(left, right, dtype, bias=bias), exact + bias) < ROUNDING[dtype] * 1.5
    for offset in (0, 1):  # a gradient buffer need not be aligned
        total = torch.ones(m * n + offset, device=device)[offset:].view(m, n)
        assert error(gemm(a, b, torch.float32, out=total, accumulate=True), exact + 1) < 1e-5


def test_an_empty_sum_is_zero(device):
    a, b = torch.empty(3, 0, device=device), torch.empty(5, 0, device=device)
    for operands in ((a, b), (fp8(a, BLOCKS), fp8(b, BLOCKS))):
        assert torch.equal(gemm(*operands, torch.float32), torch.zeros(3, 5, device=device))


@pytest.mark.parametrize("k", [1024, 4096, LONGEST_FAST_SUM, 65536])
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("draw", [torch.rand, torch.randn], ids=["positive", "signed"])
def test_long_sums_stay_within_the_documented_bound(device, k, fast, draw, record_property):
    rows = 2048 if device == "cuda" else 16  # enough that cuBLASLt does not split the sum
    a, b = (fp8(draw(rows, k, device=device), Scaling(E4M3)) for _ in range(2))
    exact = a.dequantize().double() @ b.dequantize().double().t()
    found = error(gemm(a, b, torch.float32, fast_accumulation=fast, deterministic=True), exact)
    record_property("error", found)
    if not (fast and k <= LONGEST_FAST_SUM):
        assert found < 1e-3
    else:  # each addend is cut at 2^-14 of the running sum, so positive ones all err one way
        assert found < (k * 2**-15 if draw is torch.rand else 1e-2)


@pytest.mark.gpu
def test_tuning_changes_neither_the_sum_nor_a_deterministic_result(monkeypatch, logged):
    a, b = (torch.randn(n, 4096, device="cuda").bfloat16() for n in (72, 88))
    fixed = gemm(a, b, torch.float32, deterministic=True)
    tuned, time_algorithms = [], Plan._time_algorithms
    restart_tuning()
    monkeypatch.setattr(
        Plan, "_time_algorithms", lambda *a: tuned.append(a[0]) or time_algorithms(*a)
    )
    total = torch.zeros(72, 88, device="cuda")
    for _ in range(5):
        gemm(a, b, torch.float32, out=total, accumulate=True)
        gemm(a, b, torch.float32)
    assert len(tuned) == 2 and logged == [TUNING]
    assert error(total, 5 * a.double() @ b.double().t()) < 1e-5
    for plan in tuned:
        plan.fastest = plan._gemm.algorithms - 1
    assert torch.equal(gemm(a, b, torch.float32, deterministic=True), fixed)


def test_mismatched_operands_are_refused(device):
    x = torch.randn(16, 32, device=device)
    with pytest.raises(ValueError, match="cannot multiply"):
        gemm(x, x.t(), torch.float32)
    with pytest.raises(TypeError, match="both operands"):
        gemm(x, fp8(x, BLOCKS), torch.float32)
    with pytest.raises(TypeError, match="E4M3"):
        gemm(fp8(x, Scaling(E5M2)), fp8(x, Scaling(E5M2)), torch.float32)
    with pytest.raises(ValueError, match="scale both"):
        gemm(fp8(x, TILES), fp8(x, TILES), torch.float32)
    with pytest.raises(ValueError, match="accumulated gradient"):
        gemm(x, x, torch.float32, out=x, accumulate=True)
    with pytest.raises(ValueError, match="first operand"):
        gemm(fp8(x, BLOCKS)._replace(buffer=x.byte()), fp8(x, BLOCKS), torch.float32)


@pytest.mark.parametrize("pair", ["e4m3", "blocks-tiles"])
@pytest.mark.parametrize(("start", "stop"), [(0, 64), (37, 74), (111, 148), (147, 148)])
def test_rows_of_both_operands_into_part_of_an_output(device, pair, start, stop):
    a, b = (
        fp8(varied(rows, 272, device), s) for rows, s in zip((148, 400), PAIRS[pair], strict=True)
    )
    exact = a.dequantize().double() @ b.dequantize().double().t()
    for first, last in ((0, 400), (128, 256), (384, 400)):
        output = torch.full((148, last - first), torch.nan, device=device)
        gemm(
            rows_of(a, start, stop), rows_of(b, first, last), torch.float32, out=output[start:stop]
        )
        assert error(output[start:stop], exact[start:stop, first:last]) < FP8_SUM
        assert output[:start].isnan().all() and output[stop:].isnan().all()


def test_pieces_of_any_length_keep_their_own_block_scales(device):
    a, b = fp8(varied(192, 272, device), BLOCKS), fp8(varied(400, 272, device), TILES)
    exact = a.dequantize().double() @ b.dequantize().double().t()
    pieces = [slice(*ends) for ends in ((96, 192), (32, 64), (0, 32), (16, 48), (24, 48), (0, 80))]
    for piece, rows in zip(pieces, row_pieces(a, pieces), strict=True):
        assert error(gemm(rows, b, torch.float32), exact[piece]) < FP8_SUM


@pytest.fixture
def as_under_cublas_12_8(monkeypatch, logged):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a GPU of the Hopper generation")
    monkeypatch.setattr(gemms, "cublas_has_block_scales", lambda: False)
    gemms._plan.cache_clear()
    poison_free_memory("cuda")
    yield
    gemms._plan.cache_clear()
    assert OWN_KERNEL in logged


@pytest.mark.gpu
@pytest.mark.usefixtures("as_under_cublas_12_8")
class TestOurOwnBlockwiseKernel:
    @pytest.mark.parametrize("pair", ["blocks-tiles", "e5m2-blocks-tiles", "blocks-blocks"])
    @pytest.mark.parametrize("shape", [*SHAPES, (2100, 2312, 1160)], ids=str)
    def test_products(self, pair, shape):
        test_fp8("cuda", pair, *shape)

    @pytest.mark.parametrize(("start", "stop"), [(0, 64), (37, 74), (111, 148), (147, 148)])
    def test_rows(self, start, stop):
        test_rows_of_both_operands_into_part_of_an_output("cuda", "blocks-tiles", start, stop)

    @pytest.mark.parametrize("scaling", [BLOCKS, TILES], ids=["blocks", "tiles"])
    def test_a_graph_replays_it(self, scaling):
        a, b = fp8(varied(300, 400, "cuda"), BLOCKS), fp8(varied(264, 400, "cuda"), scaling)
        eager, graph = gemm(a, b, torch.bfloat16), torch.cuda.CUDAGraph()
        assert error(eager, a.dequantize().double() @ b.dequantize().double().t()) < (
            ROUNDING[torch.bfloat16] + FP8_SUM
        )
        with torch.cuda.graph(graph):
            replayed = gemm(a, b, torch.bfloat16)
        for _ in range(2):
            replayed.zero_()
            graph.replay()
            assert torch.equal(replayed, eager)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(12, 48), (48, 12), (256, 64)])
def test_a_short_sum_in_fp32_is_the_same_among_any_number_of_rows(n, k):
    a, b = (torch.randn(rows, k, device="cuda") for rows in (1024, n))
    whole = gemm(a, b, torch.float32)
    assert error(whole, a.double() @ b.double().t()) < ROUNDING[torch.float32]
    for rows in (1, 3, 16, 64, 200):
        assert torch.equal(gemm(a[:rows], b, torch.float32), whole[:rows]), rows
