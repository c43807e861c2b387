"""Attention in plain torch and FP32, a few queries at a time. It takes every problem."""

from collections.abc import Iterator

import torch
from torch import Tensor

from te_backend.attention.problem import Attended, Grads, Kernel, Problem
from te_backend.ops import batch_invariance

SCORES_AT_ONCE = 2**24


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    # The order of a sum in FP64 all but never shows in the result.
    dtype = torch.float64 if batch_invariance.enabled else torch.float32
    queries, keys, values = (x.to(dtype) for x in by_group(k, problem, [q], [k, v]))
    output = queries.new_zeros(*queries.shape[:-1], v.shape[3])
    lse, kept = queries.new_full((*queries.shape[:-1], 1), -torch.inf), []
    with torch.autocast(q.device.type, enabled=False):
        for rows, cols, scores in score_tiles(q, k, queries, keys, problem):
            lse[..., rows, :] = scores.logsumexp(-1, keepdim=True)
            weights = weights_of(scores, lse[..., rows, :])
            if problem.dropout:
                kept.append(torch.rand_like(weights) >= problem.dropout)
                weights *= kept[-1] / (1 - problem.dropout)
            output[..., rows, :] = weights @ values[..., cols, :]
    return Attended(by_token(output, q), by_token(lse, lse).squeeze(3).float(), kept)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
) -> Grads:
    by_query = [q, grad, result.output, result.lse.unsqueeze(3)]
    queries, grads, output, lse, keys, values = by_group(k, problem, by_query, [k, v])
    offsets, kept, bias = (grads * output).sum(-1, keepdim=True), iter(result.state), problem.bias
    dq, dk, dv = (torch.zeros_like(x) for x in (queries, keys, values))
    dbias = None
    if bias is not None and bias.requires_grad:
        dbias = torch.zeros_like(bias, dtype=torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        for rows, cols, scores in score_tiles(q, k, queries, keys, problem):
            weights, own_grads = weights_of(scores, lse[..., rows, :]), grads[..., rows, :]
            dropped, dweights = weights, own_grads @ values[..., cols, :].mT
            if problem.dropout:
                factors = next(kept) / (1 - problem.dropout)
                dropped, dweights = weights * factors, dweights * factors
            dscores = weights * (dweights - offsets[..., rows, :])
            if dbias is not None:
                share = _tile(dbias, rows, cols)
                share += dscores.flatten(1, 2).sum_to_size(share.shape)
            if problem.softcap:
                capped = _capped(queries[..., rows, :], keys[..., cols, :], problem)
                dscores *= 1 - capped.div_(problem.softcap).square_()
            dv[..., cols, :] += (dropped.mT @ own_grads).sum(2, keepdim=True)
            dk[..., cols, :] += (dscores.mT @ queries[..., rows, :]).sum(2, keepdim=True)
            dq[..., rows, :] = dscores @ keys[..., cols, :]
    dq, dk = dq * problem.scale, dk * problem.scale
    return by_token(dq, q), by_token(dk, k), by_token(dv, v), dbias


def raise_max_logits(q: Tensor, k: Tensor, problem: Problem, highest: Tensor) -> None:
    """A pass of its own, for the kernels that keep their scores to themselves."""
    queries, keys = by_group(k, problem, [q], [k])
    with torch.autocast(q.device.type, enabled=False):
        for _, _, scores in score_tiles(q, k, queries, keys, problem):
            if scores.numel():
                highest.clamp_(min=scores.amax((0, 3, 4)).flatten())


def _capped(queries: Tensor, keys: Tensor, problem: Problem) -> Tensor:
    scores = (queries @ keys.mT).mul_(problem.scale)
    return scores.div_(cap).tanh_().mul_(cap) if (cap := problem.softcap) else scores


def score_tiles(
    q: Tensor, k: Tensor, queries: Tensor, keys: Tensor, problem: Problem
) -> Iterator[tuple[slice, slice, Tensor]]:
    low, high = problem.key_range(q, k)
    columns = torch.arange(len(k), device=q.device)
    step = max(SCORES_AT_ONCE // max(q.shape[1] * q.shape[2] * len(k), 1), 1)
    for start in range(0, len(q), step):
        rows = slice(start, start + step)
        cols = _reach(problem, rows, q, k)
        if cols.start >= cols.stop:
            continue
        scores = _capped(queries[..., rows, :], keys[..., cols, :], problem)
        by_head = scores.flatten(1, 2)
        if problem.bias is not None:
            by_head += _tile(problem.bias, rows, cols)
        if problem.mask is not None:
            by_head.masked_fill_(_tile(problem.mask, rows, cols), -torch.inf)
        hidden = (columns[cols] < low[rows, None]) | (columns[cols] >= high[rows, None])
        yield rows, cols, scores.masked_fill_(hidden, -torch.inf)


def _reach(problem: Problem, rows: slice, q: Tensor, k: Tensor) -> slice:
    """The keys that these queries might see, from what the host knows."""
    if problem.spans and not problem.is_square(q, k):
        return slice(0, len(k))
    anywhere = problem.spans[0].longest if problem.spans else len(q) + len(k)
    left, right = (anywhere if side is None else side for side in (problem.left, problem.right))
    shift = len(k) - len(q) if problem.bottom_right else 0
    return slice(max(rows.start + shift - left, 0), min(rows.stop + shift + right, len(k)))


def weights_of(scores: Tensor, lse: Tensor) -> Tensor:
    return scores.sub_(lse.masked_fill(lse == -torch.inf, 0)).exp_()


def _tile(matrix: Tensor, rows: slice, cols: slice) -> Tensor:
    matrix = matrix if matrix.shape[2] == 1 else matrix[:, :, rows]
    return matrix if matrix.shape[3] == 1 else matrix[..., cols]


def by_group(k: Tensor, problem: Problem, *sides: list[Tensor]) -> Iterator[Tensor]:
    """As FP32 [batch, group, head, sequence, head_dim], with zeros for padding."""
    for tensors, spans in zip(sides, problem.spans or (None, None), strict=True):
        for x in tensors:
            x = x.masked_fill(spans.locate()[2].view(-1, 1, 1, 1), 0) if spans else x
            yield x.permute(1, 2, 0, 3).float().contiguous().unflatten(1, (k.shape[2], -1))


def by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.flatten(1, 2).permute(2, 0, 1, 3).to(like.dtype).contiguous()


KERNEL = Kernel(lambda *_: None, forward, backward)
