"""Launches FP8 attention's kernels. `csrc/kernels/attention_sm90/attention.h` has their contract.

Backward needs other layouts, and so casts the inputs again. Autograd saves the same as in BF16.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.attention.packing import Spans
from te_backend.attention.problem import Attended, Grads, Problem, readable
from te_backend.ops.extension import (
    DTYPE_CODES,
    address,
    device_stream,
    kernels,
    multiprocessor_count,
)
from te_backend.ops.quantized import padded

TILE = 128  # tokens
QUERY, KEY, VALUE, GRAD, SLOTS = range(5)  # the rows of `norms`
PASSES = 3  # Each has a counter that hands out its work.


class AttentionInput(NamedTuple):
    values: int
    token_stride: int
    batch_stride: int
    head_stride: int
    tokens: int
    heads: int
    width: int
    ranges: int
    norms: int
    rows: int
    columns: int


class Fp8Attention(NamedTuple):
    dtype: int
    batch: int
    queries: int
    keys: int
    heads: int
    groups: int
    qk_width: int
    v_width: int
    tile_width: int
    scale: float
    before: int
    after: int
    query_ranges: int
    key_ranges: int
    norms: int
    counters: int
    output: int
    lse: int
    statistics: int
    e5m2_weights: bool


class AttentionTiles(NamedTuple):
    q: int = 0
    q_columns: int = 0
    k: int = 0
    k_columns: int = 0
    v: int = 0
    v_columns: int = 0
    grad: int = 0
    grad_columns: int = 0


class AttentionGrads(NamedTuple):
    dq: int
    dk: int
    dv: int
    parts: int
    sums: int


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    """The result's state is the norms that the scales follow from."""
    q, k, v = readable(q), readable(k), readable(v)
    queries, batch, heads, _ = q.shape
    output = q.new_empty(queries, batch, heads, v.shape[3])
    lse = q.new_empty(batch, heads, queries, dtype=torch.float32)
    norms = lse.new_zeros(SLOTS * batch * k.shape[2] + PASSES)
    call = _describe(q, k, v, problem, norms, output, lse)
    of_queries, of_keys = (_padded_rows(x) * call.tile_width for x in (q, k))
    _memory, (q8, k8, v8) = _scratch(q, of_queries, of_keys, of_keys)
    inputs = [
        _input(call, q, QUERY, call.query_ranges, rows=q8),
        _input(call, k, KEY, call.key_ranges, rows=k8),
        _input(call, v, VALUE, call.key_ranges, columns=v8),
    ]
    extension, stream = kernels(), device_stream(q)
    extension.measure_heads(stream, call, inputs)
    extension.cast_heads(stream, call, inputs)
    extension.fp8_attention_forward(stream, call, AttentionTiles(q=q8, k=k8, v_columns=v8))
    return Attended(output, lse.permute(2, 0, 1), norms)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Attended,
    problem: Problem,
    *,
    e5m2_weights: bool,
) -> Grads:
    grad, q, k, v = readable(grad), readable(q), readable(k), readable(v)
    output, lse = readable(result.output.contiguous()), result.lse.permute(1, 2, 0).contiguous()
    norms = result.state.clone()  # Backward may run again, and needs the zeros then too.
    call = _describe(q, k, v, problem, norms, output, lse)
    of_queries, of_keys = (_padded_rows(x) * call.tile_width for x in (q, k))
    multiprocessors = multiprocessor_count(q.get_device())
    parts = _parts(call.heads // call.groups, _padded_rows(k) // TILE, multiprocessors)
    blocks = min(multiprocessors, _padded_rows(k) // TILE * parts)
    sizes = (2 * 4 * _padded_rows(q), 2 * 4 * blocks * TILE * call.tile_width)
    _memory, (statistics, sums, q8, q_columns, grad8, grad_columns, k8, k_columns, v8) = _scratch(
        q, *sizes, *[of_queries] * 4, *[of_keys] * 3
    )
    call = call._replace(statistics=statistics, e5m2_weights=e5m2_weights)
    inputs = [
        _input(call, grad, GRAD, call.query_ranges, grad8, grad_columns),
        _input(call, q, QUERY, call.query_ranges, q8, q_columns),
        _input(call, k, KEY, call.key_ranges, k8, k_columns),
        _input(call, v, VALUE, call.key_ranges, v8),
    ]
    measured = inputs[:1]
    if problem.is_partial:  # The scores' gradient is bounded only if the output is, like a value.
        measured.append(_input(call, output, VALUE, call.query_ranges))
    dq = q.new_empty(q.shape)
    dk, dv = (x.new_empty(*x.shape[:3], parts, x.shape[3]) for x in (k, v))
    tiles = AttentionTiles(q8, q_columns, k8, k_columns, v8, 0, grad8, grad_columns)
    grads = AttentionGrads(dq.data_ptr(), dk.data_ptr(), dv.data_ptr(), parts, sums)
    extension, stream = kernels(), device_stream(q)
    extension.measure_heads(stream, call, measured)
    extension.cast_heads(stream, call, inputs)
    extension.fp8_attention_backward(stream, call, tiles, grads)
    dk, dv = (x.squeeze(3) if parts == 1 else x.sum(3, dtype=x.dtype) for x in (dk, dv))
    return dq, dk, dv, None


def ranges_of(q: Tensor, k: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
    """For each query the keys that it sees, and for each key the queries that see it, as int32
    [tokens, 2]. An empty range lies where the last one ended, so that no bound decreases."""
    if problem.spans and problem.is_square(q, k):
        return _ranges_within(problem.spans[0], problem.left, problem.right)
    low, high = problem.key_range(q, k)
    is_empty = low >= high
    high = high.masked_fill(is_empty, 0).cummax(0).values
    low = torch.where(is_empty, high, low)
    keys = torch.arange(len(k), device=k.device)
    seen_by = [torch.searchsorted(bound, keys, right=True) for bound in (high, low)]
    return torch.stack([low, high], 1).int(), torch.stack(seen_by, 1).int()


def _ranges_within(spans: Spans, left: int | None, right: int | None) -> tuple[Tensor, Tensor]:
    """The same for self-attention, in a third of the launches: each token's band, cut to its span.

    Padding gets the start of the next span and the end of the last. `clamp` then gives that end.
    """
    tokens, starts, ends = spans.tokens, spans.starts, spans.starts + spans.lengths
    before, after = (tokens if side is None else min(side, tokens) for side in (left, right))
    places = torch.arange(-tokens, 2 * tokens + 1, device=spans.device)
    offsets = 0, -before, after + 1, -after, before + 1
    rows, *bands = (places.narrow(0, tokens + offset, tokens) for offset in offsets)
    first = torch.cat([starts, ends[-1:]])[torch.searchsorted(ends, rows, right=True)]
    end = torch.cat([starts[:1], ends])[torch.searchsorted(starts, rows, right=True)]
    ranges = torch.stack(bands).clamp_(first, end).view(2, 2, tokens).mT
    of_queries, of_keys = ranges.to(torch.int32, memory_format=torch.contiguous_format)
    return of_queries, of_keys


def _describe(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, norms: Tensor, output: Tensor, lse: Tensor
) -> Fp8Attention:
    (queries, batch, heads, qk_width), (keys, _, groups, v_width) = q.shape, v.shape
    ranges: tuple[Tensor | None, Tensor | None] = (None, None)
    if spans := problem.spans:
        other = None if spans[1] is spans[0] else spans[1]
        name = ("ranges", other, problem.left, problem.right, problem.bottom_right)
        ranges = spans[0].memoize(name, lambda: ranges_of(q, k, problem))
    shift, anywhere = keys - queries if problem.bottom_right else 0, queries + keys
    return Fp8Attention(
        dtype=DTYPE_CODES[q.dtype],
        batch=batch,
        queries=queries,
        keys=keys,
        heads=heads,
        groups=groups,
        qk_width=qk_width,
        v_width=v_width,
        tile_width=64 if max(qk_width, v_width) <= 64 else 128,
        scale=problem.scale,
        before=anywhere if problem.left is None else min(problem.left - shift, anywhere),
        after=anywhere if problem.right is None else min(problem.right + shift, anywhere),
        query_ranges=address(ranges[0]),
        key_ranges=address(ranges[1]),
        norms=norms.data_ptr(),
        counters=norms.data_ptr() + 4 * SLOTS * batch * groups,
        output=output.data_ptr(),
        lse=lse.data_ptr(),
        statistics=0,
        e5m2_weights=False,
    )


def _input(
    call: Fp8Attention, x: Tensor, slot: int, ranges: int, rows: int = 0, columns: int = 0
) -> AttentionInput:
    (tokens, _, heads, width), (of_token, of_batch, of_head, _) = x.shape, x.stride()
    norms = call.norms + 4 * slot * call.batch * call.groups
    strides = of_token, of_batch, of_head
    return AttentionInput(
        x.data_ptr(), *strides, tokens, heads, width, ranges, norms, rows, columns
    )


def _padded_rows(x: Tensor) -> int:
    tokens, batch, heads, _ = x.shape
    return padded(tokens, TILE) * batch * heads


def _scratch(like: Tensor, *sizes: int) -> tuple[Tensor, list[int]]:
    """One allocation, and where each part of so many bytes begins."""
    memory = like.new_empty(sum(sizes), dtype=torch.uint8)
    return memory, list(itertools.accumulate(sizes[:-1], initial=memory.data_ptr()))


def _parts(heads_each: int, tiles: int, multiprocessors: int) -> int:
    """With few key heads, as under tensor parallelism, blocks split a group's query heads."""
    divisors = (parts for parts in range(1, heads_each) if heads_each % parts == 0)
    return next((n for n in divisors if 2 * n * tiles >= 3 * multiprocessors), heads_each)
