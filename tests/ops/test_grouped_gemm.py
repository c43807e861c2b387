"""Each grouped GEMM against FP64 products of the very operands that it read."""

import random

import pytest
import torch
from support.groups import COUNTS, grouped_rows, poison_free_memory, spans
from support.numerics import ROUNDING, error

from te_backend.ops.cast import cast, cast_stack
from te_backend.ops.groups import Groups
from te_backend.ops.moe import grouped_gemm
from te_backend.ops.moe.grouped_gemm import BoundGroupedGemm, grouped_weight_grad
from te_backend.ops.operand import PLAIN, Operand, Request, Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity

BLOCKS, TILES = Granularity.ROW_BLOCK, Granularity.TILE
# name: the dtype, and the scalings of input, weight and gradient
KINDS = {
    "bf16": (torch.bfloat16, None, None, None),
    "fp16": (torch.float16, None, None, None),
    "fp32": (torch.float32, None, None, None),
    "hybrid": (torch.bfloat16, Scaling(E4M3), Scaling(E4M3), Scaling(E5M2)),
    "e4m3": (torch.float32, Scaling(E4M3), Scaling(E4M3), Scaling(E4M3)),
    "blockwise": (
        torch.bfloat16,
        Scaling(E4M3, BLOCKS),
        Scaling(E4M3, TILES),
        Scaling(E4M3, BLOCKS),
    ),
    "hybrid-blocks": (
        torch.float16,
        Scaling(E4M3, BLOCKS),
        Scaling(E4M3, TILES),
        Scaling(E5M2, BLOCKS),
    ),
}
FP8_SUM = 5e-4  # Hopper's tensor cores keep about 14 bits between promotions to FP32


def request(scaling):
    return Request(rowwise=True, transposed=True, scaling=scaling) if scaling else PLAIN


def as_read(matrix, scaling, transposed=False):
    """What a GEMM sees of one group's matrix, by the ungrouped cast."""
    forms = cast(matrix.contiguous(), request(scaling))
    form = forms.matrix_t() if transposed else forms.matrix()
    return (form.dequantize() if scaling else form).double()


def check_all_three(device, kind, counts, spare, n, k):
    dtype, x_scaling, w_scaling, grad_scaling = KINDS[kind]
    x, grad = (grouped_rows(counts, spare, cols, device, dtype) for cols in (k, n))
    weights = [
        grouped_rows([n], 0, k, device, dtype) * (1 + g % 3) / 64 for g in range(len(counts))
    ]
    bias = torch.randn(len(counts), n, device=device).to(dtype)
    start = [torch.randn(n, k, device=device) for _ in counts]
    added, written = [t.clone() for t in start], [t.to(dtype, copy=True) for t in start]

    poison_free_memory(device)
    groups = Groups(torch.tensor(counts, device=device), len(x), x)
    xs = cast(x, request(x_scaling).within(groups))
    grads = cast(grad, request(grad_scaling).within(groups))
    stack = cast_stack(weights, request(w_scaling)) if w_scaling else Operand()
    output = BoundGroupedGemm(stack.rowwise or weights, (n, k), False, groups, dtype, bias).of(
        xs.matrix()
    )
    grad_x = BoundGroupedGemm(stack.transposed or weights, (n, k), True, groups, dtype).of(
        grads.matrix()
    )
    grouped_weight_grad(grads.matrix_t(), xs.matrix_t(), groups, added, accumulate=True)
    grouped_weight_grad(grads.matrix_t(), xs.matrix_t(), groups, written, accumulate=False)

    summing = FP8_SUM if x_scaling else 1e-5
    bound = 1.5 * ROUNDING[dtype] + summing
    for g, rows in enumerate(spans(counts)):
        exact = as_read(x[rows], x_scaling) @ as_read(weights[g], w_scaling).t() + bias[g]
        assert error(output[rows], exact) < bound, ("forward", g)
        exact = as_read(grad[rows], grad_scaling) @ as_read(weights[g], w_scaling, True).t()
        assert error(grad_x[rows], exact) < bound, ("input gradient", g)
        exact = as_read(grad[rows], grad_scaling, True) @ as_read(x[rows], x_scaling, True).t()
        assert error(added[g], exact + start[g]) < summing, ("added weight gradient", g)
        assert error(written[g], exact) < bound, ("weight gradient", g)
    assert not output[sum(counts) :].any() and not grad_x[sum(counts) :].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("counts", "spare"), COUNTS.values(), ids=COUNTS)
def test_any_counts(device, kind, counts, spare):
    check_all_three(device, kind, counts, spare, 136, 264)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "k"), [(8, 8), (767, 133), (1, 3), (640, 712)])
def test_any_widths(device, kind, n, k):
    check_all_three(device, kind, [70, 0, 259], 1, n, k)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "hybrid", "blockwise"])
def test_many_tiles_for_each_block(kind):
    generator = random.Random(0)
    for groups, longest in ((9, 3000), (300, 150)):
        counts = [generator.randrange(longest) * (g % 7 != 3) for g in range(groups)]
        check_all_three("cuda", kind, counts, 300, 1160 if groups < 10 else 136, 648)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "hybrid", "blockwise"])
def test_blocks_that_start_late_change_no_bit(kind):
    dtype, x_scaling, w_scaling, _ = KINDS[kind]
    counts, n, k = [3000, 0, 5, 4100], 2056, 1024
    x = grouped_rows(counts, 200, k, "cuda", dtype)
    weights = [grouped_rows([n], 0, k, "cuda", dtype) for _ in counts]
    groups = Groups(torch.tensor(counts, device="cuda"), len(x), x)
    xs = cast(x, request(x_scaling).within(groups))
    stack = cast_stack(weights, request(w_scaling)).rowwise if w_scaling else weights

    def products():
        poison_free_memory("cuda")
        sums = torch.ones(len(counts), k, k, device="cuda")
        grouped_weight_grad(xs.matrix_t(), xs.matrix_t(), groups, sums.unbind(), accumulate=True)
        return BoundGroupedGemm(stack, (n, k), False, groups, dtype).of(xs.matrix()), sums

    alone = products()
    for holders in (1, 5):
        torch.cuda.synchronize()
        for _ in range(holders):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(50_000_000)
        assert all(map(torch.equal, products(), alone))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "hybrid", "blockwise"])
def test_the_loop_that_other_gpus_take(monkeypatch, kind):
    monkeypatch.setattr(grouped_gemm, "runs_hopper_kernels", lambda device: False)
    check_all_three("cuda", kind, *COUNTS["whole-tiles"], 136, 264)


@pytest.mark.parametrize("kind", ["bf16", "hybrid", "blockwise"])
@pytest.mark.parametrize("tied", [False, True])
def test_old_gradients_count_once_in_sums_of_any_length(device, kind, tied):
    dtype, x_scaling, _, grad_scaling = KINDS[kind]
    counts, n, k = [128 * steps - 5 for steps in (*range(1, 14), 37)], 136, 328
    x, grad = (torch.randn(sum(counts), cols, device=device).to(dtype) for cols in (k, n))
    groups = Groups(counts, len(x), x)
    xs = cast(x, request(x_scaling).within(groups))
    grads = cast(grad, request(grad_scaling).within(groups))
    totals = 100 * torch.randn(len(counts), n, k, device=device)
    owners, exact = [g % 2 if tied else g for g in range(len(counts))], totals.double()
    outputs = [totals[owner] for owner in owners]
    grouped_weight_grad(grads.matrix_t(), xs.matrix_t(), groups, outputs, accumulate=True)
    for owner, rows in zip(owners, spans(counts), strict=True):
        a, b = as_read(grad[rows], grad_scaling, True), as_read(x[rows], x_scaling, True)
        exact[owner] += a @ b.t()
    assert max(map(error, totals, exact)) < (FP8_SUM if x_scaling else 1e-5)


def test_tied_gradients_are_added_in_order_in_deterministic_mode(device):
    """The first group's long sum ends last, and its terms are the ones that absorb the others."""
    counts, width = [8192, 8, 8, 8], 64
    x = torch.ones(sum(counts), width, device=device, dtype=torch.bfloat16)
    grad, total = x / 8, torch.zeros(width, width, device=device)
    grad[: counts[0]] = 2**12
    groups = Groups(counts, len(x), x)
    grouped_weight_grad(grad.t(), x.t(), groups, [total] * 4, accumulate=True, deterministic=True)
    assert (total == 2**25).all()  # Added first, the three ones would have rounded it up by 4.


def test_unaligned_weights_and_gradients(device):
    def unaligned(dtype):
        return list(torch.randn(1 + 2 * 16 * 24, device=device).to(dtype)[1:].view(2, 16, 24))

    x, weights = torch.randn(9, 24, device=device).bfloat16(), unaligned(torch.bfloat16)
    groups, totals = Groups([4, 5], 9, x), unaligned(torch.float32)
    y = BoundGroupedGemm(weights, (16, 24), False, groups, x.dtype).of(x)
    assert error(y[4:], x[4:].double() @ weights[1].double().t()) < ROUNDING[x.dtype]
    exact = totals[1] + y[4:].double().t() @ x[4:].double()
    grouped_weight_grad(y.t(), x.t(), groups, totals, accumulate=True)
    assert error(totals[1], exact) < 1e-5


def test_a_long_sum_of_positive_terms_is_promoted(device):
    x = torch.rand(65536, 16, device=device).bfloat16()
    groups, total = Groups([65536], 65536, x), torch.empty(16, 16, device=device)
    forms = cast(x, request(Scaling(E4M3)).within(groups))
    grouped_weight_grad(forms.transposed, forms.transposed, groups, [total], accumulate=False)
    exact = as_read(x, Scaling(E4M3))
    assert error(total, exact.t() @ exact) < 2 * FP8_SUM  # as for the dense GEMM


@pytest.mark.gpu
@pytest.mark.big
def test_offsets_past_two_billion_elements():
    rows, cols = 2**16 + 3, 2**15
    x, weights = torch.ones(rows, 16, device="cuda").bfloat16(), torch.ones(2, cols, 16).cuda()
    weights[1] *= 2
    groups = Groups([rows - 2, 2], rows, x)
    y = BoundGroupedGemm(list(weights.bfloat16()), (cols, 16), False, groups, x.dtype).of(x)
    assert y[-3:].float().mean(1).tolist() == [16, 32, 32]
    totals = list(torch.empty_like(weights))
    grouped_weight_grad(y.t(), x.t(), groups, totals, accumulate=False)
    assert [total.mean().item() for total in totals] == pytest.approx([16 * (rows - 2), 64])


def test_operands_that_do_not_fit_are_refused(device):
    x, weights = torch.ones(9, 24, device=device), list(torch.ones(2, 16, 24, device=device))
    groups, fp8 = Groups([4, 5], 9, x), request(Scaling(E4M3))
    stack = cast_stack(weights, fp8)
    for b, a, message in [
        (weights, x[:8], r"shape \(9, 24\)"),
        (weights[:1], x, "2 counts for 1 weights"),
        ([weights[0], weights[1][:8]], x, "weight 1 is"),
        (stack.rowwise, x, "both operands"),
        (stack.rowwise, cast(x, fp8).rowwise, "not cast for these groups"),
        (stack.transposed, cast(x, fp8.within(groups)).rowwise, "another shape or recipe"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            BoundGroupedGemm(b, (16, 24), False, groups, x.dtype).of(a)
