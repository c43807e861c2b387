"""Brings packed, padded and shared sequences into the form that the kernels take."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.attention.choice import Choice
from te_backend.attention.packing import PackingSnapshot, Reorder, inverse, without_padding
from te_backend.attention.problem import Problem
from te_backend.layers.attention.function import attention
from te_backend.parallel.context import strategies
from te_backend.parallel.context.zigzag import Zigzag

Packings = tuple[PackingSnapshot, PackingSnapshot]  # of queries, and of keys
Paddings = tuple[Tensor | None, Tensor | None]
CpCommType = Literal["p2p", "all_gather", "a2a", "a2a+p2p"]
Subgroups = tuple[dist.ProcessGroup, dist.ProcessGroup]  # for "a2a", and for "p2p"

LOCAL = strategies.Local()


def here(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    packings: Packings | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Choice]:
    if packings:
        queries = packings[0].spans(len(q))[0]
        keys = queries if _is_one(packings, q, k) else packings[1].spans(len(k))[0]
        problem = problem._replace(spans=(queries, keys))
    return attention(q, k, v, problem, sinks, LOCAL)


def padded(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, paddings: Paddings, sinks: Tensor | None
) -> tuple[Tensor, Choice]:
    """The real tokens are packed, wherever the padding lies. Beside a mask or a bias, which have
    every position, padding is one more mask. So it is where packing would part a query from its
    own key: under a band from the top left, with paddings that may differ."""
    of_queries, of_keys = (
        x.new_zeros(x.shape[1], len(x), dtype=torch.bool) if padding is None else padding
        for x, padding in zip((q, k), paddings, strict=True)
    )
    is_shared = of_keys is of_queries
    by_position = problem.is_banded and not (problem.bottom_right or is_shared)
    if by_position or problem.mask is not None or problem.bias is not None:
        mask = of_queries[:, None, :, None] | of_keys[:, None, None]
        only_causal = is_shared and (problem.left, problem.right) == (None, 0)
        if problem.is_banded and not (by_position or only_causal):
            mask |= _outside_band(of_queries, of_keys, problem)
            problem = problem._replace(left=None, right=None)
        mask = mask if problem.mask is None else mask | problem.mask
        q, k, v = (
            x.masked_fill(padding.t()[..., None, None], 0)
            for x, padding in ((q, of_queries), (k, of_keys), (v, of_keys))
        )
        return attention(q, k, v, problem._replace(mask=mask), sinks, LOCAL)

    order, queries = without_padding(of_queries)
    key_order, keys = (order, queries) if is_shared else without_padding(of_keys)
    back = inverse(order)
    key_back = back if key_order is order else inverse(key_order)
    packed_q = Reorder.apply(q.flatten(0, 1)[:, None], order, back)
    k, v = (Reorder.apply(x.flatten(0, 1)[:, None], key_order, key_back) for x in (k, v))
    problem = problem._replace(spans=(queries, keys))
    output, choice = attention(packed_q, k, v, problem, sinks, LOCAL)
    return Reorder.apply(output, back, order).view(*q.shape[:3], v.shape[3]), choice


def across(
    group: dist.ProcessGroup,
    exchange: CpCommType,
    subgroups: Subgroups | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    packings: Packings | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Choice]:
    ranks, (of_queries, of_keys) = group.size(), packings or (None, None)
    problem = problem._replace(differentiated=True)  # Or evaluation would take pieces for a cache.
    queries = Zigzag.of(q, ranks, of_queries)
    keys = queries if _is_one(packings, q, k) else Zigzag.of(k, ranks, of_keys)
    if exchange.endswith("p2p"):
        problem = problem._replace(all_keys=keys.spans.longest if keys.spans else len(k) * ranks)
    if problem.is_banded and keys is not queries:
        raise ValueError("across ranks, a causal mask or a window needs the queries' own keys")
    if problem.mask is not None and problem.is_banded:  # The band goes by the true positions.
        own = queries.positions(group.rank())[0][:, None]
        band = _outside(own, torch.arange(len(k) * ranks, device=k.device), problem)
        problem = problem._replace(mask=problem.mask | band, left=None, right=None)
    if exchange in ("p2p", "all_gather"):
        kind = strategies.Ring if exchange == "p2p" else strategies.AllGather
        return attention(q, k, v, problem, sinks, kind(group, queries, keys))

    strategy: strategies.Local = LOCAL
    if exchange == "a2a+p2p":  # After the trade, each run of ranks is one rank of a smaller ring.
        group, ring = _checked(subgroups, group)
        outer = queries.merged(group.size())
        outer_keys = outer if keys is queries else keys.merged(group.size())
        strategy = strategies.Ring(ring, outer, outer_keys) if ring.size() > 1 else LOCAL
        queries, keys = (side.within_run(group.size()) for side in (queries, keys))
    ranks = group.size()
    if q.shape[2] % ranks:
        raise ValueError(
            f"the a2a exchange, which a window that is not causal needs too, cannot divide "
            f"{q.shape[2]} heads among {ranks} ranks"
        )
    k, v = (strategies.to_heads(strategies.enough_heads(x, ranks), keys, group) for x in (k, v))
    if strategy is LOCAL and queries.spans and keys.spans:
        problem = problem._replace(spans=(queries.spans, keys.spans))
    sinks, max_logits = (
        None if x is None else x.chunk(ranks)[group.rank()] for x in (sinks, problem.max_logits)
    )
    q, problem = strategies.to_heads(q, queries, group), problem._replace(max_logits=max_logits)
    output, choice = attention(q, k, v, problem, sinks, strategy)
    return strategies.to_tokens(output, queries, group), choice


def _checked(subgroups: Subgroups | None, group: dist.ProcessGroup) -> Subgroups:
    if subgroups is not None and len(subgroups) == 2:
        whole, run, ring = map(dist.get_process_group_ranks, (group, *subgroups))
        place = group.rank() % len(run)
        if run == whole[group.rank() - place :][: len(run)] and ring == whole[place :: len(run)]:
            return subgroups
    raise ValueError(
        "the a2a+p2p exchange needs two subgroups: consecutive ranks of the group, and those that "
        "have this rank's place in each such run"
    )


def _outside_band(of_queries: Tensor, of_keys: Tensor, problem: Problem) -> Tensor:
    """The band as a mask. It counts real tokens, from the last."""
    queries, keys = ((~p).cumsum(1) - (~p).sum(1, keepdim=True) for p in (of_queries, of_keys))
    return _outside(queries[:, None, :, None], keys[:, None, None], problem)


def _outside(own: Tensor, keys: Tensor, problem: Problem) -> Tensor:
    left, right = (torch.inf if side is None else side for side in (problem.left, problem.right))
    return (keys < own - left) | (keys > own + right)


def _is_one(packings: Packings | None, q: Tensor, k: Tensor) -> bool:
    return len(q) == len(k) and (packings is None or packings[0] is packings[1])
