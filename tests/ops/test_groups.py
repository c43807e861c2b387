"""Producers over grouped rows, against the same producers on each group alone."""

import pytest
import torch
from support.groups import COUNTS, grouped_rows, poison_free_memory, spans
from support.numerics import (
    DTYPES,
    ROUNDING,
    SCALINGS,
    all_forms,
    assert_same_fp8,
    error,
    with_grads,
)

from te_backend.layers.moe.permutation import permute_tokens, row_weights, unpermute_rows
from te_backend.ops.activation import Activation, Function, activation_backward, activation_forward
from te_backend.ops.cast import cast, cast_stack, sum_groups
from te_backend.ops.groups import MOST_GROUPS, Groups, raise_if_bad_counts, stack_vectors
from te_backend.ops.moe.biases import RowBiases, add_biases, biases_backward
from te_backend.ops.moe.grouped_gemm import cut
from te_backend.ops.moe.permute import permute, unpermute
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import PLAIN, Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity


def assert_cast_group_by_group(operand, plain, groups, scaling):
    cols = plain.shape[1]
    sums = [torch.ones(cols, device=plain.device) for _ in range(groups.count)]
    sum_groups(operand.column_sums, groups, sums, accumulate=False)
    used = {part.group for part in groups.parts()}
    assert not any(total.any() for group, total in enumerate(sums) if group not in used)
    for part in groups.parts():
        rows = plain[part.start : part.stop].cpu()
        alone = cast(rows, all_forms(scaling))
        assert_same_fp8(cut(operand.rowwise, part, cols, False), alone.rowwise)
        assert_same_fp8(cut(operand.transposed, part, cols, True), alone.transposed)
        assert error(sums[part.group], rows.double().sum(0)) < 1e-5
        padding = slice(part.first_tile * 128 + len(rows), None)
        assert not operand.transposed.data.view(torch.uint8)[:, padding][
            :, : -len(rows) % 128
        ].any()


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
@pytest.mark.parametrize(("counts", "spare"), COUNTS.values(), ids=COUNTS)
def test_no_scale_spans_two_groups(device, counts, spare, scaling):
    for cols, dtype in zip((264, 133, 16), DTYPES, strict=True):
        x = grouped_rows(counts, spare, cols, device, dtype)
        groups = Groups(torch.tensor(counts, device=device), len(x), x)
        poison_free_memory(device)
        assert_cast_group_by_group(cast(x, all_forms(scaling).within(groups)), x, groups, scaling)


def test_each_group_has_its_own_delayed_scale(device):
    x = grouped_rows([3, 0, 200, 9], 2, 40, device)
    expected = torch.tensor([7.0, 1.0, 0.0, 448.0], device=device)
    record = torch.tensor([0.0, 0.0, 0.0, 1e4], device=device)
    scaling = Scaling(E4M3, expected=expected, record=record)
    found = cast(x, Request(rowwise=True, scaling=scaling, groups=Groups([3, 0, 200, 9], 214, x)))
    amaxes = [x[:3].abs().max().item(), 0, x[3:203].abs().max().item(), 1e4]
    assert record.tolist() == amaxes
    scales = found.rowwise.scale_inv[[0, 2, 3]] * 448
    assert scales.tolist() == pytest.approx([7, amaxes[2], 448])


@pytest.mark.parametrize("granularity", [Granularity.TENSOR, Granularity.TILE])
@pytest.mark.parametrize("shape", [(256, 128), (133, 71), (7, 520)])
def test_a_stack_is_cast_as_its_members_are(device, granularity, shape):
    members = [grouped_rows([shape[0]], 0, shape[1], device) * 3**index for index in range(3)]
    members[1] = torch.cat([members[1].new_ones(1), members[1].flatten()])[1:].view(shape)
    scaling = Scaling(E4M3, granularity)
    poison_free_memory(device)
    found = cast_stack(members, all_forms(scaling))
    assert torch.equal(found.plain, torch.cat(members))
    assert_cast_group_by_group(found, found.plain, Groups.equal(3, shape[0], members[0]), scaling)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("cols", [256, 72, 133])
@pytest.mark.parametrize("scaling", ["e4m3", "1x128"])
def test_a_weighted_activation(device, gated, cols, scaling):
    counts, spare, used = [1, 0, 31, 130], 5, 162
    x = grouped_rows(counts, spare, cols * (1 + gated), device) / 4
    weights = grouped_rows(counts, spare, 1, device, torch.float32).flatten()
    grad, groups = grouped_rows(counts, spare, cols, device), Groups(counts, len(x), x)
    request, activation = (
        all_forms(SCALINGS[scaling]).within(groups),
        Activation(Function.SILU, gated),
    )

    def exact(x, weights):
        return (
            torch.nn.functional.silu(x[:, :cols]) * (x[:, cols:] if gated else 1) * weights[:, None]
        )

    wanted, grads, _ = with_grads(exact, [x[:used].double(), weights[:used].double()], grad[:used])
    poison_free_memory(device)
    output, kept = activation_forward(x, activation, request, weights)
    grad_weights = torch.full_like(weights, torch.nan)
    grad_x, again = activation_backward(
        grad, kept, activation, request, request, weights, grad_weights
    )
    assert torch.equal(again.plain, output.plain)
    results = zip((output.plain, grad_x.plain, grad_weights), (wanted, *grads), strict=True)
    for (found, truth), bound in zip(results, (3e-3, 3e-3, 1e-5), strict=True):
        assert error(found[:used], truth) < bound and not found[used:].any()
    for operand in (output, grad_x, again):
        assert_cast_group_by_group(operand, operand.plain, groups, SCALINGS[scaling])


@pytest.mark.parametrize(("tokens", "experts", "cols"), [(1, 1, 8), (77, 5, 133), (300, 70, 2056)])
def test_permute_and_unpermute(device, tokens, experts, cols):
    chosen = (torch.rand(tokens, experts) < 2 / experts).to(device)
    expert, token = chosen.t().nonzero().t()
    used, x = len(token), torch.randn(tokens, cols, device=device).bfloat16()
    routing, groups = (
        TokenPermutation.of_choices(chosen, used + 3),
        Groups(chosen.sum(0), used + 3, x),
    )
    for scaling in SCALINGS.values():
        rows = permute(x, routing, all_forms(scaling).within(groups))
        assert torch.equal(rows.plain[:used], x[token]) and not rows.plain[used:].any()
        assert_cast_group_by_group(rows, rows.plain, groups, scaling)

    def ours(x, probs, scale):
        weights = row_weights(probs, routing)
        return unpermute_rows(permute_tokens(x, routing) * scale, routing, weights)

    def exact(x, probs, scale):
        rows = x[token] * probs[token, expert, None] * scale[:used]
        return torch.zeros_like(x).index_add(0, token, rows)

    inputs = [x.float(), torch.rand(chosen.shape).to(device), torch.randn(used + 3, 1).to(device)]
    found, grads, grad = with_grads(ours, inputs)
    wanted, wanted_grads, _ = with_grads(exact, [t.double() for t in inputs], grad)
    grads = [*grads[:2], grads[2][:used]]
    wanted_grads = [*wanted_grads[:2], wanted_grads[2][:used]]
    assert max(map(error, (found, *grads), (wanted, *wanted_grads))) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "size"), [(1, 1), (3, 0), (5, 2881), (1024, 7)])
def test_vectors_are_stacked(device, count, size, dtype):
    vectors = torch.randn(count, size + 1, device=device).to(dtype)[:, 1:]
    poison_free_memory(device)
    assert torch.equal(stack_vectors(vectors.unbind()), vectors)
    with pytest.raises(ValueError, match="parameter 1 is"):
        stack_vectors([vectors[0], vectors[0].double()])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "experts", "cols"), [(1, 1, 8), (77, 5, 133), (30, 70, 2056)])
def test_addends_join_the_sum_with_torchs_bits(device, tokens, experts, cols, dtype):
    chosen = (torch.rand(tokens, experts) < 2 / experts).to(device)
    rows = int(chosen.sum()) + 3
    routing = TokenPermutation.of_choices(chosen, rows)
    x, values = (torch.randn(n, cols, device=device).to(dtype) for n in (rows, experts))
    memory = torch.randn(3, tokens * cols + 8, device=device).to(dtype)
    biases = RowBiases(values, torch.rand(rows, device=device), Groups(routing.counts, rows, x))
    for start, given in ((0, None), (1, None), (0, biases)):  # The second is not aligned.
        total, addends = unpermute(x, routing, biases=given), []
        for part in memory:
            addends.append(part[start : start + tokens * cols].view(tokens, cols))
            total = total + addends[-1]
            assert torch.equal(unpermute(x, routing, biases=given, addends=addends), total)
    with pytest.raises(ValueError, match="what is added to the tokens"):
        unpermute(x, routing, addends=[total[:, 1:]])


@pytest.mark.parametrize(("cols", "dtype"), list(zip((264, 133, 16), DTYPES, strict=True)))
@pytest.mark.parametrize(("counts", "spare"), COUNTS.values(), ids=COUNTS)
def test_weighted_biases(device, counts, spare, cols, dtype):
    x, grad = (grouped_rows(counts, spare, cols, device, dtype) for _ in range(2))
    weights = grouped_rows(counts, spare, 1, device, torch.float32).flatten()
    values, used = torch.randn(len(counts), cols).to(x), sum(counts)
    biases = RowBiases(values, weights, Groups(counts, len(x), x))

    def exact(values, weights):
        spread = values.repeat_interleave(torch.tensor(counts, device=device), 0)
        return x[:used] + spread * weights[:, None]

    wanted, grads, _ = with_grads(exact, [values.double(), weights[:used].double()], grad[:used])
    poison_free_memory(device)
    output = add_biases(x, biases)
    found = biases_backward(grad, biases, all_forms(SCALINGS["e5m2"]))
    grad_values = torch.full_like(values, torch.nan, dtype=torch.float32)
    sum_groups(found.bias_sums, biases.groups, grad_values.unbind(), accumulate=False)
    assert error(output[:used], wanted) < ROUNDING[dtype] and not output[used:].any()
    assert error(grad_values, grads[0]) < ROUNDING[dtype]
    assert error(found.weights[:used], grads[1]) < 1e-5 and not found.weights[used:].any()
    assert_cast_group_by_group(found.rows, grad, biases.groups, SCALINGS["e5m2"])


@pytest.mark.parametrize(("tokens", "experts", "cols"), [(1, 1, 8), (77, 5, 133), (300, 70, 648)])
def test_biases_join_the_permutation_with_the_same_bits(device, tokens, experts, cols):
    chosen = (torch.rand(tokens, experts) < 2 / experts).to(device)
    chosen[:, 2:4] = False
    rows = int(chosen.sum()) + 3
    routing = TokenPermutation.of_choices(chosen, rows)
    x, grad, values = (
        torch.randn(n, cols, device=device).bfloat16() for n in (rows, tokens, experts)
    )
    biases = RowBiases(values, torch.rand(rows, device=device), Groups(routing.counts, rows, x))
    apart = unpermute(add_biases(x, biases), routing)
    assert torch.equal(unpermute(x, routing, biases=biases), apart)
    results = []
    for given, order in ((grad, routing), (permute(grad, routing, PLAIN).plain, None)):
        found, sums = biases_backward(given, biases, PLAIN, order), torch.empty_like(values)
        sum_groups(found.bias_sums, biases.groups, sums.unbind(), accumulate=False)
        results.append((found.rows.plain, found.weights, sums))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (2500, 7), (1024, 33), (9, MOST_GROUPS)])
@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("spare", [-5, 0, 3000])
def test_rows_go_by_expert_and_then_by_token(device, tokens, experts, share, spare):
    chosen = (torch.rand(experts, tokens) < share).t()
    rows = max(int(chosen.sum()) + spare, 0)
    expert, token = chosen.t().nonzero()[:rows].t()
    used, probs = len(token), torch.rand(tokens, experts)
    poison_free_memory(device)
    routing = TokenPermutation.of_choices(chosen.to(device), rows)
    assert routing.counts.tolist() == chosen.sum(0).tolist()
    assert routing.token_of_row.tolist() == token.tolist() + [tokens - 1] * (rows - used)
    places = torch.full((tokens, experts), -1).index_put_((token, expert), torch.arange(used))
    assert routing.row_of_choice.tolist() == places.tolist()
    per_row = routing.per_row(probs.to(device))
    assert torch.equal(per_row[:used].cpu(), probs[token, expert])
    assert torch.equal(routing.per_choice(per_row).cpu(), probs * (places >= 0))


def test_choices_past_the_buffer_are_left_out(device):
    routing = TokenPermutation.of_choices(torch.ones(4, 2, dtype=torch.bool, device=device), 5)
    x = torch.ones(4, 8, device=device)
    assert unpermute(permute(x, routing, PLAIN).plain, routing)[:, 0].tolist() == [2, 1, 1, 1]


def test_chunks_change_places(device):
    sizes, order = [3, 0, 5, 1, 0, 4], [4, 2, 0, 5, 1, 3]
    x = torch.randn(13, 24, device=device)
    routing = TokenPermutation.of_chunks(
        *(torch.tensor(v, device=device) for v in (sizes, order)), 13
    )
    moved = permute(x, routing, PLAIN).plain
    assert torch.equal(moved, torch.cat([x[spans(sizes)[index]] for index in order]))
    assert torch.equal(unpermute(moved, routing), x)


@pytest.mark.parametrize(("chunks", "longest", "spare"), [(2500, 5, 0), (3, 3000, 7), (4, 1, 0)])
def test_many_long_or_empty_chunks_and_spare_rows(device, chunks, longest, spare):
    sizes, order = torch.randint(longest, (chunks,)), torch.randperm(chunks)
    rows = int(sizes.sum()) + spare
    *parts, rest = torch.arange(rows).split([*sizes.tolist(), spare])
    wanted = torch.cat([*(parts[index] for index in order), rest])
    routing = TokenPermutation.of_chunks(sizes.to(device), order.to(device), rows)
    assert routing.token_of_row.tolist() == routing.choice_of_row.tolist() == wanted.tolist()
    assert routing.row_of_choice[:, 0].tolist() == wanted.argsort().tolist()
    assert routing.counts.tolist() == sizes[order].tolist()


def test_chunks_that_claim_too_many_rows_name_no_missing_token(device):
    sizes, order = (torch.tensor(v, device=device) for v in ([5, 900, 2], [2, 0, 1]))
    assert set(TokenPermutation.of_chunks(sizes, order, 9).token_of_row.tolist()) <= set(range(9))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([2, -1], "group 1 is given -1 rows"),
        ([2, 9], "group 1 is given 9 rows, where 8 are left"),
        ([], "give one for each group"),
        ([0] * (MOST_GROUPS + 1), "1 to 1024"),
        ([[1, 2]], "give one for each group"),
        ([1.0, 2.0], "convert them to int32 or int64"),
    ],
)
def test_bad_counts_on_the_host_are_refused_at_once(device, counts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Groups(counts, 10, torch.empty(0, device=device))
    raise_if_bad_counts()
