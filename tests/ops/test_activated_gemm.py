"""The grouped GEMM's gather and epilogues give the bits of the separate kernels, which have tests
against FP64 of their own."""

import pytest
import torch
from support.groups import COUNTS, grouped_rows, poison_free_memory
from support.numerics import assert_same_operand

from te_backend.ops.activation import Activation, Function, activation_backward, activation_forward
from te_backend.ops.cast import cast, cast_stack
from te_backend.ops.groups import Groups
from te_backend.ops.moe.activated_gemm import gemm_activation, gemm_activation_backward
from te_backend.ops.moe.grouped_gemm import BoundGroupedGemm
from te_backend.ops.operand import NOTHING, PLAIN, Request, Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity

pytestmark = pytest.mark.gpu

BLOCKS, TILES = Granularity.ROW_BLOCK, Granularity.TILE
# name: the scalings of input, weight and gradient
KINDS = {
    "bf16": (None, None, None),
    "per-tensor": (Scaling(E4M3), Scaling(E4M3), Scaling(E5M2)),
    "blockwise": (Scaling(E4M3, BLOCKS), Scaling(E4M3, TILES), Scaling(E4M3, BLOCKS)),
    "hybrid-blocks": (Scaling(E4M3, BLOCKS), Scaling(E4M3, TILES), Scaling(E5M2, BLOCKS)),
}
ROWS = {name: rows for name, rows in COUNTS.items() if name != "no-rows"}
ROWS["many-tiles"] = ([3000, 0, 5, 4100, 2049], 300)
SWIGLU = Activation(Function.SILU, gated=True)
CLAMPED = Activation(Function.QUICK_GELU, gated=True, limit=1.5, offset=1.0)
any_rows = pytest.mark.parametrize(("counts", "spare"), ROWS.values(), ids=ROWS)


def by_rows(scaling):
    return Request(rowwise=True, scaling=scaling) if scaling else PLAIN


def operands(kind, counts, spare, depth, cols, input_grad, gathers):
    """A product with its first operand, as it is to be tested and in the ordinary form."""
    x_scaling, w_scaling, grad_scaling = KINDS[kind]
    request, rows = by_rows(grad_scaling if input_grad else x_scaling), sum(counts) + spare
    tokens, token_of_row = grouped_rows([333], 0, depth, "cuda"), None
    if gathers:
        token_of_row = torch.randint(len(tokens), (rows,), device="cuda", dtype=torch.int32)
    x = tokens[token_of_row] if gathers else grouped_rows(counts, spare, depth, "cuda")
    shape = (depth, cols) if input_grad else (cols, depth)
    weights = [grouped_rows([shape[0]], 0, shape[1], "cuda") / 16 for _ in counts]
    if w_scaling:
        weights = cast_stack(weights, Request.one_layout(w_scaling, input_grad))[1 + input_grad]
    bias = None if input_grad else torch.randn(len(counts), cols, device="cuda").bfloat16()
    groups = Groups(torch.tensor(counts, device="cuda"), rows, x)
    product = BoundGroupedGemm(weights, shape, input_grad, groups, x.dtype, bias)
    a = cast(x, request.within(groups)).matrix()
    poison_free_memory("cuda")
    if not gathers:
        return (product, a), (product, a)
    return (product._replace(token_of_row=token_of_row), cast(tokens, request).matrix()), (
        product,
        a,
    )


def sizes(kind):
    """The GEMM's depth, the activation's features, and the activation."""
    odd = 128 if "block" in kind else 64
    return [(8, odd, SWIGLU), (712, 768, SWIGLU), (264, 256 + odd, CLAMPED)]


@any_rows
@pytest.mark.parametrize("kind", ["bf16", "blockwise"])
@pytest.mark.parametrize("input_grad", [False, True])
def test_gathers_rows_as_it_loads(kind, counts, spare, input_grad):
    for depth, cols in ((3, 1), (133, 767), (1160, 640)):
        tested, ordinary = operands(kind, counts, spare, depth, cols, input_grad, gathers=True)
        assert torch.equal(tested[0].of(tested[1]), ordinary[0].of(ordinary[1]))


@any_rows
@pytest.mark.parametrize("kind", ["bf16", "per-tensor", "blockwise"])
@pytest.mark.parametrize("weighted", [False, True])
def test_an_activation_in_the_epilogue(monkeypatch, kind, counts, spare, weighted):
    monkeypatch.setattr("te_backend.ops.activation.LARGE_INPUT", 0)
    gathers = weighted and kind != "per-tensor"
    for depth, cols, activation in sizes(kind):
        tested, (product, a) = operands(kind, counts, spare, depth, 2 * cols, False, gathers)
        groups = product.groups
        weights = torch.rand(groups.rows, device="cuda") if weighted else None
        how = activation, by_rows(KINDS[kind][0]).within(groups), weights
        output, kept = gemm_activation(*tested, *how)
        expected, expected_kept = activation_forward(product.of(a), *how)
        assert torch.equal(kept.x, expected_kept.x)
        assert_same_operand(output, expected, groups)
        assert (kept.tile_amax is None) == (kind != "per-tensor")


@any_rows
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weighted", [False, True])
def test_an_activations_gradient_in_the_epilogue(kind, counts, spare, weighted):
    def known(scaling):
        """As under delayed scaling."""
        if kind != "per-tensor":
            return scaling
        expected = 900 + 100 * torch.arange(len(counts), device="cuda").float()
        return scaling._replace(measure=False, expected=expected, record=torch.zeros_like(expected))

    x_scaling, _, grad_scaling = KINDS[kind]
    gathers = weighted and kind != "per-tensor"
    for depth, cols, activation in sizes(kind):
        tested, (product, a) = operands(kind, counts, spare, depth, cols, True, gathers)
        groups, results = product.groups, []
        weights = torch.rand(groups.rows, device="cuda") if weighted else None
        x = grouped_rows(counts, spare, 2 * cols, "cuda")
        _, kept = activation_forward(x, activation, PLAIN.within(groups), weights)
        for backward, *given in (
            (gemm_activation_backward, *tested),
            (activation_backward, product.of(a)),
        ):
            fp8 = bool(x_scaling)
            of_grad = Request(not fp8, fp8, fp8, weighted, known(grad_scaling), groups)
            again = Request(not fp8, False, fp8, False, known(x_scaling)) if cols > 128 else NOTHING
            grad_weights = weights if weights is None else torch.empty_like(weights)
            requests = of_grad, again.within(groups)
            forms = backward(*given, kept, activation, *requests, weights, grad_weights)
            results.append((forms, [grad_weights, of_grad.scaling and of_grad.scaling.record]))
        (forms, vectors), (expected_forms, expected_vectors) = results
        for actual, expected in zip(forms, expected_forms, strict=True):
            assert_same_operand(actual, expected, groups)
        torch.testing.assert_close(vectors, expected_vectors, rtol=0, atol=0)


def test_what_no_epilogue_takes_is_refused():
    (product, a), _ = operands("per-tensor", [5, 9], 0, 16, 128, False, gathers=False)
    request = by_rows(Scaling(E4M3)).within(product.groups)
    with pytest.raises(ValueError, match="no epilogue has"):
        gemm_activation(product, a, Activation(Function.SILU), request)
    with pytest.raises(ValueError, match="writes only rows"):
        gemm_activation(product, a, SWIGLU, request._replace(transposed=True))
    token_of_row = torch.zeros(14, dtype=torch.int32, device="cuda")
    with pytest.raises(ValueError, match="1 x 128 blocks"):
        product._replace(token_of_row=token_of_row).of(a)
