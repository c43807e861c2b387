"""A GEMM counts every term, sums precisely and rounds once, whichever algorithm it takes."""

import itertools

import pytest
import torch
from support.groups import spans
from support.numerics import error

from te_backend.ops import gemm as dense
from te_backend.ops import gemm_plan
from te_backend.ops.cast import cast, cast_stack
from te_backend.ops.extension import cublas_has_block_scales
from te_backend.ops.gemm import gemm
from te_backend.ops.gemm_plan import Plan
from te_backend.ops.groups import Groups
from te_backend.ops.matmul import matmul
from te_backend.ops.moe.grouped_gemm import BoundGroupedGemm, grouped_weight_grad
from te_backend.ops.operand import PLAIN, Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity

# The scalings of an input and of a weight.
FP8 = {
    "per-tensor": (Scaling(E4M3), Scaling(E4M3)),
    "blockwise": (Scaling(E4M3, Granularity.ROW_BLOCK), Scaling(E4M3, Granularity.TILE)),
}
OUTPUTS = [(8, 4096), (64, 64), (256, 256), (512, 512), (768, 768)]
ROUND_LENGTHS = [1024, 3072, 7680, 8192, 16384, 53760]


def forms(scaling):
    return Request(rowwise=True, transposed=True, scaling=scaling) if scaling else PLAIN


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each launch, in a process that has neither planned nor tuned."""
    seen, launch = [], Plan._launch
    monkeypatch.setattr(Plan, "_launch", lambda *args: seen.append(args) or launch(*args))
    gemm_plan.restart_tuning()
    dense._plan.cache_clear()
    return seen


def skip_unless_tuned(kind):
    if kind == "blockwise" and not cublas_has_block_scales():
        pytest.skip("needs a GPU with cuBLAS 12.9 or newer, since our own kernel is not tuned")


@pytest.fixture
def allow_tf32():
    before = torch.get_float32_matmul_precision()
    yield lambda allowed: setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
    torch.set_float32_matmul_precision(before)


def ones(kind, rows, k):
    """A [rows, k] operand, laid out as that kind of GEMM has it."""
    dtype = {"fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}
    x = torch.ones(k, rows, device="cuda", dtype=dtype.get(kind, torch.bfloat16))
    if kind == "fp8":
        unit_scale = Scaling(E4M3).repeated(torch.full((1,), 448.0, device="cuda"))
        return cast(x, forms(unit_scale)).transposed
    return x.t().contiguous() if kind == "bf16-forward" else x.t()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp16", "fp32", "tf32", "fp8", "bf16-forward"])
def test_every_candidate_counts_every_term(kind, launches, allow_tf32):
    allow_tf32(kind == "tf32")
    tails = {"fp8": (16, 32), "bf16-forward": (8, 16)}.get(kind, (1, 3))
    for (m, n), length, tail in itertools.product(OUTPUTS, ROUND_LENGTHS, tails):
        k, total = length + tail, torch.zeros(m, n, device="cuda")
        a, b = ones(kind, m, k), ones(kind, n, k)
        gemm(a, b, torch.float32, out=total, accumulate=True)
        assert (total == k).all(), (m, n, k)
        plan, stream, _, inputs, output = launches[-1]
        for algorithm in range(plan._gemm.algorithms):
            plan._launch(stream, algorithm, inputs, output.zero_())
            assert (output[:m, :n] == k).all(), (m, n, k, algorithm)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_last_terms_reach_an_output_of_any_dtype(device, dtype):
    a, b = torch.zeros(2, 8195, 512 if device == "cuda" else 8, device=device).bfloat16()
    a[-3:] = b[-3:] = 1
    for _ in range(4):  # past the tuning
        assert (gemm(a.t(), b.t(), dtype) == 3).all()


@pytest.mark.parametrize("tf32", [False, True])
def test_fp32_follows_torchs_setting(device, tf32, allow_tf32):
    allow_tf32(tf32)
    a, b = torch.randn(2, 512, 512, device=device)
    found = error(gemm(a, b, torch.float32, fast_accumulation=True), a.double() @ b.double().t())
    assert 1e-5 < found < 1e-3 if tf32 and device == "cuda" else found < 3e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["bf16", *FP8])
@pytest.mark.parametrize(("width", "k"), [(2048, 256), (128, 8192)])
def test_tuning_takes_no_memory_and_leaves_the_sum_alone(kind, dtype, width, k, launches):
    skip_unless_tuned(kind)
    scaling = FP8[kind][0] if kind in FP8 else None
    grad, x = (
        cast(torch.randn(k, width, device="cuda").bfloat16(), forms(scaling)).matrix_t()
        for _ in range(2)
    )
    total = torch.randn(width, width, device="cuda").to(dtype)
    for _ in range(gemm_plan.USES_BEFORE_TUNING - 1):
        gemm(grad, x, dtype, out=total, accumulate=True)
    expected = total.clone()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gemm(grad, x, dtype, out=total, accumulate=True)
    assert Plan.tunings == 1 and torch.cuda.max_memory_allocated() == before
    assert torch.equal(total, gemm(grad, x, dtype, out=expected, accumulate=True))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", *FP8])
def test_tuning_changes_no_bit_of_an_activation(kind, launches):
    skip_unless_tuned(kind)
    scalings = FP8.get(kind, (None, None))
    for m, n, k in itertools.product((24, 333, 2048), (256, 1000, 4096), (256, 1000, 8192)):
        a, b = (
            cast(torch.randn(rows, k, device="cuda").bfloat16(), forms(scaling)).matrix()
            for rows, scaling in zip((m, n), scalings, strict=True)
        )
        first = gemm(a, b, torch.bfloat16)
        plan, stream, _, inputs, output = launches[-1]
        expected = output.clone()
        for algorithm in filter(plan._gemm.splits_like_first, range(plan._gemm.algorithms)):
            plan._launch(stream, algorithm, inputs, output.zero_())
            assert torch.equal(output, expected), (m, n, k, algorithm)
        assert all(torch.equal(gemm(a, b, torch.bfloat16), first) for _ in range(3))
        assert plan.fastest is not None


@pytest.mark.gpu
def test_tuning_passes_over_a_candidate_that_cannot_be_loaded(launches, monkeypatch):
    def launch(plan, stream, algorithm, *others, real=Plan._launch):
        if algorithm % 2:
            raise RuntimeError("cuBLASLt: the resource allocation failed")
        real(plan, stream, algorithm, *others)

    monkeypatch.setattr(Plan, "_launch", launch)
    a, total = ones("bf16", 256, 1024), torch.zeros(256, 256, device="cuda")
    for _ in range(4):
        gemm(a, a, torch.float32, out=total, accumulate=True)
    assert (total == 4096).all() and launches[-1][0].fastest % 2 == 0


@pytest.mark.gpu
def test_changing_lengths_stop_being_tuned_but_a_steady_one_still_is(launches, monkeypatch):
    monkeypatch.setattr(Plan, "_time_algorithms", lambda *_: 0)
    x = torch.ones(600, 64, device="cuda").bfloat16()
    counts = []
    for tokens in range(1, 600):
        for _layer in range(8):
            gemm(x[:tokens], x[:64], x.dtype)
        counts.append(Plan.tunings)
    assert counts[-1] < gemm_plan.PROMPT_TUNINGS
    for _ in range(gemm_plan.USES_OF_A_CHANGING_LENGTH):
        gemm(x, x[:64], x.dtype)
    assert Plan.tunings == counts[-1] + 1


@pytest.mark.parametrize("k", [4096, 16384, 65536])
@pytest.mark.parametrize("kind", FP8)
def test_fp8_forward_sums_positive_terms_precisely(device, kind, k, record_property):
    rows = 2048 if device == "cuda" else 16  # enough that cuBLASLt does not split the sum
    x, weight = torch.rand(2, rows, k, device=device).bfloat16()
    of_input, of_weight = (Request(rowwise=True, scaling=scaling) for scaling in FP8[kind])
    a, b = cast(x, of_input).rowwise, cast(weight, of_weight).rowwise
    exact = a.dequantize().double() @ b.dequantize().double().t()
    groups = Groups([rows], rows, x)
    grouped = BoundGroupedGemm(
        cast_stack([weight], of_weight).rowwise, (rows, k), False, groups, torch.float32
    )
    errors = [error(gemm(a, b, torch.float32), exact) for _ in range(4)]  # past the tuning
    errors.append(error(grouped.of(cast(x, of_input.within(groups)).rowwise), exact))
    record_property("errors", errors)
    assert max(errors) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["bf16", *FP8])
@pytest.mark.parametrize(("tokens", "width"), [(256, 128), (1000, 1024)])
def test_a_dense_weight_gradient_is_rounded_once(device, kind, dtype, tokens, width, launches):
    scaling, plain = (FP8[kind][0], torch.bfloat16) if kind in FP8 else (None, dtype)
    x, grad = torch.randint(-7, 8, (2, tokens, width), device=device)
    x[::128] = grad[::128] = 7  # the same amax in every block makes the casts exact
    a, b = (cast(each.to(plain), forms(scaling)).matrix_t() for each in (grad, x))
    old = (torch.randn(width, width, device=device) * 2000).round().div(4).to(dtype)
    expected = (old.double() + grad.double().t() @ x.double()).to(dtype)
    for _ in range(4):  # past the tuning
        assert torch.equal(gemm(a, b, dtype, out=old.clone(), accumulate=True), expected)


@pytest.mark.gpu
def test_a_graph_holds_a_sum_into_16_bits(launches):
    a, total = ones("bf16", 128, 64), torch.zeros(128, 128, device="cuda").bfloat16()
    gemm(a, a, total.dtype, out=total, accumulate=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gemm(a, a, total.dtype, out=total, accumulate=True)
    graph.replay()
    graph.replay()
    assert (total == 3 * 64).all()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["bf16", *FP8])
@pytest.mark.parametrize(("n", "k"), [(136, 328), (8, 8), (40, 133), (1160, 1032)])
def test_a_grouped_weight_gradient_is_rounded_once(device, kind, dtype, tied, n, k):
    if device == "cpu" and n > 1000:
        pytest.skip("needs a GPU, since only the kernel has blocks that take several tiles")
    counts, scaling = [700, 0, 256, 1, 130, 512, 77], FP8[kind][0] if kind in FP8 else None
    # Small whole numbers with an amax of 7 make the casts and every sum exact.
    x, grad = (torch.randint(-7, 8, (sum(counts), cols), device=device) for cols in (k, n))
    x[:, 0] = grad[:, 0] = 7
    groups = Groups(counts, len(x), x)
    xs, grads = (cast(each.bfloat16(), forms(scaling).within(groups)) for each in (x, grad))
    totals = (torch.randn(len(counts), n, k, device=device) * 2000).round().div(4).to(dtype)
    owners, expected = [g % 2 if tied else g for g in range(len(counts))], totals.clone()
    outputs = [totals[owner] for owner in owners]
    grouped_weight_grad(grads.matrix_t(), xs.matrix_t(), groups, outputs, accumulate=True)
    for owner, rows in zip(owners, spans(counts), strict=True):
        expected[owner] = expected[owner].double() + grad[rows].double().t() @ x[rows].double()
    assert torch.equal(totals, expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:te-backend")
def test_emulated_block_scales_give_the_exact_product(launches, monkeypatch):
    monkeypatch.setattr(dense, "runs_hopper_kernels", lambda device: False)
    x, weight = torch.randn(2, 200, 8195, device="cuda") * 2 ** torch.randn(8195, device="cuda")
    a, b = (cast(m, forms(s)).rowwise for m, s in zip((x, weight), FP8["blockwise"], strict=True))
    found = gemm(a, b, torch.float32)
    dense._plan.cache_clear()
    assert launches and error(found, a.dequantize().double() @ b.dequantize().double().t()) < 2e-5


@pytest.mark.parametrize("compiled", [False, True])
def test_matmul_has_torchs_derivatives(device, compiled):
    def derivatives(function, order):
        inputs = [each.clone().requires_grad_() for each in given]
        found = [output := function(*inputs)]
        for _ in range(order):
            grads = torch.autograd.grad(output.square().sum(), inputs, create_graph=order > 1)
            found, output = [*found, *grads], torch.cat([grad.flatten() for grad in grads])
        return found

    def ours(a, b, bias):
        return matmul(a, b, torch.float32, bias)

    given = [torch.randn(shape, device=device) for shape in ((7, 33), (33, 5), (5,))]
    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    order = 1 if compiled else 2
    expected = derivatives(lambda a, b, bias: a.double() @ b.double() + bias, order)
    assert max(map(error, derivatives(function, order), expected)) < 1e-5
