"""FP8 attention against FP64, and its kernels against the reference."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.attention import exact, exact_by_sequence, packed, poison, share
from support.models import DEVICE
from support.numerics import error, with_grads
from support.ranks import run_ranks

from te_backend import Attention
from te_backend.attention import fp8
from te_backend.attention.fp8_hopper import ranges_of
from te_backend.attention.packing import Spans
from te_backend.attention.problem import Problem

BF16 = torch.bfloat16
# E4M3 rounds with a relative error near 2.7%, and E5M2 near 5.3%. The output has four of the first.
# A gradient has up to five of the first, and one of the second.
BOUNDS = (0.06, 0.1, 0.1, 0.1)
# The kernels' sums differ from the reference's in the 14th bit, which tips a few roundings.
FROM_REFERENCE = 0.02
LENGTHS, SLOTS = [9, 1, 0, 200, 47, 0, 150], [12, 12, 12, 204, 192, 0, 156]

CASES = {  # the layer's settings, and the inputs'
    "causal": ({}, {}),
    "whole tiles": ({}, dict(queries=256, widths=(128, 128), batch=1)),
    "narrow": ({}, dict(widths=(16, 8))),
    "padded widths": (dict(scale=0.1), dict(widths=(96, 40), dtype=torch.float16)),
    "no groups": ({}, dict(widths=(64, 128), groups=4, dtype=torch.float32)),
    "full": (dict(causal=False), dict(keys=77)),
    "window": (dict(window=(40, 0)), dict(queries=400)),
    "both sides": (dict(causal=False, window=(140, 3)), dict(widths=(128, 128))),
    "more keys": ({}, dict(queries=70, keys=300)),
    "more keys, bottom right": (dict(bottom_right=True), dict(queries=70, keys=300)),
    "blind queries": (dict(bottom_right=True), dict(keys=70)),
    "past the last key": (dict(window=(9, 0)), dict(keys=70)),
}
LARGE_CASES = {  # with more work than blocks, and sums of many runs
    "long": ({}, dict(queries=2200, widths=(128, 128), batch=1)),
    "many heads": ({}, dict(queries=700, heads=24, groups=12, batch=3)),
    "split groups": (dict(causal=False), dict(queries=1100, keys=1700, heads=16, groups=4)),
}


@pytest.fixture(autouse=True)
def hopper_or_no_gpu():
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a GPU of the Hopper generation, or none")


def draw(device, queries=300, keys=None, batch=2, heads=4, groups=2, widths=(64, 64), dtype=BF16):
    """Queries, keys and values, which are strided as Megatron's are, and the output's gradient."""
    sizes = (queries, heads, widths[0]), *((keys or queries, groups, width) for width in widths)
    inputs = [torch.randn(n, batch, h, 2 * w).to(device, dtype)[..., w:] for n, h, w in sizes]
    return inputs, torch.randn(queries, batch, heads * widths[1]).to(device, dtype)


def results(function, inputs, grad):
    output, grads, _ = with_grads(function, inputs, grad)
    return output, *grads


def in_fp64(function, inputs, grad):
    return results(function, [x.double() for x in inputs], grad)


def errors(found, expected):
    return [error(*pair) for pair in zip(found, expected, strict=True)]


def assert_within(bounds, found, expected):
    gaps = errors(found, expected)
    assert all(gap < bound for gap, bound in zip(gaps, bounds, strict=True)), gaps


@pytest.mark.parametrize("case", CASES)
def test_it_rounds_as_fp8_does_and_no_worse(device, case):
    settings, shapes = CASES[case]
    layer, (inputs, grad) = Attention(fp8=True, **settings), draw(device, **shapes)
    found = results(layer, inputs, grad)
    expected = in_fp64(functools.partial(exact, **settings), inputs, grad)
    assert layer.kernel == "fp8"
    assert_within(BOUNDS, found, expected)
    assert min(errors(found, expected)) > 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, *LARGE_CASES])
def test_the_kernels_match_the_reference_and_repeat_every_bit(case):
    settings, shapes = (CASES | LARGE_CASES)[case]
    layer, (inputs, grad) = Attention(fp8=True, **settings), draw("cuda", **shapes)
    found = results(layer, inputs, grad)
    assert_within([FROM_REFERENCE] * 4, found, results(layer, [x.cpu() for x in inputs], grad))
    assert all(map(torch.equal, found, results(layer, inputs, grad)))


@pytest.mark.gpu
def test_long_sums_of_like_terms_lose_little():
    """The tensor cores alone would drop each term once the sum is 2^14 times as large."""
    (q, k, v), grad = draw("cuda", queries=2**15, batch=1, heads=1, groups=1)
    layer, ones = Attention(fp8=True, causal=False), torch.ones_like
    output, _, _, dv = results(layer, [0 * q, k, 1.75 * ones(v)], 1.75 * ones(grad))
    assert error(output, 1.75 * ones(output)) < 0.01
    assert error(dv, 1.75 * ones(dv)) < 0.02


@pytest.mark.parametrize("settings", [{}, dict(causal=False), dict(window=(30, 0))], ids=str)
def test_packed_sequences_with_sinks_and_nan_in_their_gaps(device, settings):
    packing, sequences = packed(LENGTHS, SLOTS, device)
    inputs, grad = draw(device, queries=sum(SLOTS), batch=1)
    layer, sinks = Attention(fp8=True, **settings), torch.randn(4, device=device)
    found = results(
        lambda q, k, v, s: layer(q, k, v, packing=packing, sinks=s),
        [*(poison(x, sequences) for x in inputs), sinks],
        poison(grad, sequences),
    )
    expected = in_fp64(
        lambda q, k, v, s: exact_by_sequence(q, k, v, sequences, sequences, sinks=s, **settings),
        [*inputs, sinks],
        grad,
    )
    assert layer.kernel == "fp8"
    assert_within((*BOUNDS, BOUNDS[1]), found, expected)
    assert not any(x[9:12].any() for x in found[:4])


def test_padding(device):
    inputs, grad = draw(device, queries=150)
    padding, layer = torch.rand(2, 150, device=device) < 0.3, Attention(fp8=True)
    sequences = [(row, (~padding[row]).nonzero()[:, 0].tolist()) for row in range(2)]
    poisoned = [poison(x, sequences) for x in inputs]
    found = results(functools.partial(layer, padding=padding), poisoned, grad)
    expected = in_fp64(lambda *qkv: exact_by_sequence(*qkv, sequences, sequences), inputs, grad)
    assert layer.kernel == "fp8"
    assert_within(BOUNDS, found, expected)


@pytest.mark.parametrize("bottom_right", [False, True])
@pytest.mark.parametrize("band", [(None, None), (None, 0), (2, 0), (1, 3), (99, 0)], ids=str)
@pytest.mark.parametrize("is_cross", [False, True])
def test_the_kernels_ranges_say_who_sees_whom_and_never_decrease(band, bottom_right, is_cross):
    queries = Spans(torch.tensor([1, 9, 9, 12, 20]), torch.tensor([7, 0, 3, 4, 2]), 7, 24)
    others = Spans(torch.tensor([0, 3, 6, 15, 15]), torch.tensor([2, 3, 8, 0, 2]), 8, 19)
    keys = others if is_cross else queries
    problem = Problem(1, *band, bottom_right, (queries, keys))
    q, k = torch.empty(queries.tokens), torch.empty(keys.tokens)

    def as_mask(low, high, others):
        return (torch.arange(others) >= low[:, None]) & (torch.arange(others) < high[:, None])

    of_queries, of_keys = ranges_of(q, k, problem)
    sees = as_mask(*problem.key_range(q, k), len(k))
    assert torch.equal(as_mask(*of_queries.T, len(k)), sees)
    assert torch.equal(as_mask(*of_keys.T, len(q)), sees.T)
    for ranges, most in ((of_queries, len(k)), (of_keys, len(q))):
        assert (ranges.diff(dim=0) >= 0).all() and ranges.min() >= 0 and ranges.max() <= most
        assert ranges.dtype == torch.int32 and ranges.is_contiguous()


@pytest.mark.parametrize("exponents", [(40, -40, 0, 0), (0, 0, 70, -70), (0, 0, 0, -80)], ids=str)
def test_each_group_and_sequence_has_scales_of_its_own(device, exponents):
    layer, (inputs, grad) = Attention(fp8=True), draw(device, queries=140, groups=4)
    plain = results(layer, inputs, grad)
    for x, exponent in zip((*inputs, grad.view(inputs[0].shape)), exponents, strict=True):
        x[:, 1, 2] *= 2.0**exponent
    q, k, v, g = exponents
    changes = (v, g + v + k, g + v + q, g)
    for found, before, change in zip(results(layer, inputs, grad), plain, changes, strict=True):
        expected = before.detach().view(inputs[0].shape).clone()
        expected[:, 1, 2] *= 2.0**change
        assert torch.equal(found.view_as(expected), expected)


def test_the_largest_gradient_of_a_score_does_not_saturate(device):
    """Two keys share the attention, and their values are the gradient and its opposite."""
    row = torch.full((1, 1, 1, 64), 1.75, device=device, dtype=BF16)  # Its norm scales to 448.
    inputs = [0 * row, torch.cat([row, 0 * row]), torch.cat([row, -row])]
    dq = results(Attention(fp8=True, causal=False), inputs, row.flatten(2))[1]
    expected = in_fp64(functools.partial(exact, causal=False), inputs, row.flatten(2))[1]
    assert error(dq, expected) < 0.03


def test_over_very_many_keys_the_values_gradient_takes_e5m2(device, monkeypatch):
    layer, (inputs, grad) = Attention(fp8=True), draw(device)
    expected, before = in_fp64(exact, inputs, grad), results(layer, inputs, grad)
    monkeypatch.setattr(fp8, "MOST_KEYS_FOR_E4M3", 299)
    found = results(layer, inputs, grad)
    assert_within(BOUNDS, found, expected)
    assert errors(found, expected)[3] > errors(before, expected)[3]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("which", range(4))
def test_an_overflow_is_not_hidden(device, which, value):
    inputs, grad = draw(device, queries=20)
    (*inputs, grad)[which][7, 1, 0, ...] = value
    output, dq, *_ = results(Attention(fp8=True), inputs, grad)
    assert dq[:, 1].isnan().any() and output[:, 1].isnan().any() == (which < 3)
    assert dq[:, 0].isfinite().all() and output[:, 0].isfinite().all()


def test_zeros_give_zeros(device):
    inputs, grad = draw(device, queries=20)
    assert not any(x.any() for x in results(Attention(fp8=True), [0 * x for x in inputs], 0 * grad))


def test_backward_can_run_twice(device):
    inputs, grad = draw(device, queries=140)
    inputs = [x.requires_grad_() for x in inputs]
    output = Attention(fp8=True)(*inputs)
    first, second = (torch.autograd.grad(output, inputs, grad, retain_graph=True) for _ in "12")
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("settings", "shapes", "reason"),
    [
        (dict(dropout=0.1), {}, "takes no dropout"),
        (dict(softcap=30.0), {}, "takes no soft cap"),
        (dict(scale=-0.1), {}, "needs a positive softmax scale"),
        ({}, dict(widths=(192, 128)), "takes head dimensions up to 128 that divide by 8"),
        ({}, dict(widths=(12, 12)), "takes head dimensions up to 128 that divide by 8"),
        (dict(bottom_right=True), dict(keys=40), "would cast a whole KV cache in each step"),
    ],
)
def test_other_cases_keep_their_dtype_and_say_so_once(device, logged, settings, shapes, reason):
    inputs, _ = draw(device, queries=20, **shapes)
    outputs = []
    for asks in (True, True, False):
        torch.manual_seed(1)
        with torch.no_grad():
            outputs.append(Attention(fp8=asks, **settings).train("dropout" in settings)(*inputs))
    assert torch.equal(outputs[0], outputs[2])
    text = f"some attention computes in bfloat16, because the FP8 kernel {reason}"
    assert logged.count(text) == 1


def test_compiling_keeps_it_in_fp8(device):
    layer, (inputs, grad) = Attention(fp8=True), draw(device, queries=20)
    compiled = results(torch.compile(layer, backend="eager"), inputs, grad)
    assert all(map(torch.equal, compiled, results(layer, inputs, grad)))


def across_ranks():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for is_packed in (False, True):
        torch.manual_seed(0)
        packing, sequences = packed(LENGTHS, SLOTS, DEVICE)
        slots = SLOTS if is_packed else [sum(SLOTS)]
        sequences = sequences if is_packed else [(0, range(sum(SLOTS)))]
        inputs, grad = draw(DEVICE, queries=sum(SLOTS), batch=1, widths=(32, 32))
        if not is_packed:  # The second rank's values are far smaller than its outputs.
            inputs[2][sum(SLOTS) // 4 : -sum(SLOTS) // 4] *= 2**-10
        whole = functools.partial(exact_by_sequence, queries=sequences, keys=sequences)
        expected = [share(x, slots, ranks, rank) for x in in_fp64(whole, inputs, grad)]
        *inputs, grad = (share(poison(x, sequences), slots, ranks, rank) for x in (*inputs, grad))
        for exchange in ("p2p", "all_gather", "a2a"):
            layer = Attention(fp8=True, group=dist.group.WORLD, exchange=exchange)
            attend = functools.partial(layer, packing=packing if is_packed else None)
            assert_within(BOUNDS, results(attend, inputs, grad), expected)
            assert layer.kernel == "fp8"
    weights_below_e4m3_across_ranks()


def weights_below_e4m3_across_ranks():
    """All ranks' keys count towards E5M2. One key takes nearly all the attention here, which makes
    the other weights as small as a very long sequence would."""
    rank, ranks, tokens = dist.get_rank(), dist.get_world_size(), 64
    (q, k, v), grad = draw(DEVICE, queries=tokens, batch=1, widths=(16, 16))
    q, k = torch.ones_like(q), torch.zeros_like(k)
    k[0] = 3.5
    expected = in_fp64(functools.partial(exact, causal=False), [q, k, v], grad)[3]
    expected, *inputs, grad = (share(x, [tokens], ranks, rank) for x in (expected, q, k, v, grad))
    fp8.MOST_KEYS_FOR_E4M3 = tokens - 1
    for packing in (None, packed([tokens], [tokens], DEVICE)[0]):
        for exchange in ("p2p", "all_gather", "a2a"):
            layer = Attention(fp8=True, causal=False, group=dist.group.WORLD, exchange=exchange)
            dv = results(functools.partial(layer, packing=packing), inputs, grad)[3]
            assert error(dv[1:], expected[1:]) < 0.15, exchange


def test_context_parallelism():
    run_ranks(2, across_ranks)
