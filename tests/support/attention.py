"""Attention in FP64, one sequence at a time, written without any of the product's code."""

import itertools

import torch

from te_backend import Packing


def exact(
    q, k, v, causal=True, scale=None, window=(-1, -1), bottom_right=False, mask=None, bias=None,
    sinks=None, softcap=None,
):  # fmt: skip
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("sbhd,tbhd->bhst", q, k) * (scale or q.shape[3] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k))[None] - torch.arange(len(q))[:, None]
    ahead -= len(k) - len(q) if bottom_right else 0
    left, right = (side if side >= 0 else 10**9 for side in window)
    hidden = ((ahead > (0 if causal else right)) | (ahead < -left)).to(q.device)
    hidden = hidden if mask is None else hidden | mask
    weights = (scores if bias is None else scores + bias).exp() * ~hidden
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhst,tbhd->sbhd", weights / (total + (total == 0)), v).flatten(2)


def exact_by_sequence(q, k, v, queries, keys, **settings):
    """Each sequence is a (row of the batch, positions) among the queries, and among the keys."""
    output = q.new_zeros(*q.shape[:2], q.shape[2] * v.shape[3])
    for (row, own), (_, theirs) in zip(queries, keys, strict=True):
        parts = (x[at, row][:, None] for x, at in ((q, own), (k, theirs), (v, theirs)))
        output[own, row] = exact(*parts, **settings)[:, 0]
    return output


def sums(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def packed(lengths, slots, device):
    """The `Packing`, and its sequences for `exact_by_sequence`."""
    starts = [0, *itertools.accumulate(slots)]
    sequences = [(0, list(range(at, at + n))) for at, n in zip(starts, lengths, strict=False)]
    return Packing(sums(lengths, device), max(lengths), sums(slots, device)), sequences


def poison(x, sequences):
    """A copy of `x` with NaN outside the sequences."""
    copy = torch.full_like(x, torch.nan)
    for row, positions in sequences:
        copy[positions, row] = x[positions, row]
    return copy


def share(x, slots, ranks, rank):
    """A rank's tokens in Megatron's load-balanced layout."""
    chunks = [slot.tensor_split(2 * ranks) for slot in x.split(slots)]
    return torch.cat([part for slot in chunks for part in (slot[rank], slot[-1 - rank])])
