"""What attention's inputs must be, before any kernel sees them."""

import torch
from torch import Tensor

from te_backend.attention.packing import Packing, PackingSnapshot
from te_backend.attention.problem import Problem
from te_backend.ops.checks import check_beside, check_float


def check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_float("the query", query)
    check_beside("the key", key, query)
    check_beside("the value", value, query)
    if not (
        query.dim() == key.dim() == value.dim() == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[1], query.shape[3]) == (key.shape[1], key.shape[3])
        and key.shape[2] > 0
        and query.shape[2] % key.shape[2] == 0
    ):
        raise ValueError(
            f"attention got a query {tuple(query.shape)}, a key {tuple(key.shape)} and a value "
            f"{tuple(value.shape)}; pass [sequence, batch, heads, head_dim] tensors, with a whole "
            "number of query heads for each key and value head"
        )


def checked_packings(
    q: Tensor, packings: tuple[Packing, Packing], paddings: object
) -> tuple[PackingSnapshot, PackingSnapshot]:
    """The packings of the queries and of the keys, as they are now."""
    if paddings or q.shape[1] != 1:
        raise ValueError("packed sequences come in a batch of one, and without `padding`")
    for packing in packings:
        if not isinstance(packing, Packing):
            raise TypeError(f"the packing is a {type(packing).__name__}; pass Packing(cu_seqlens)")
    queries = packings[0]._snapshot()
    keys = queries if packings[1] is packings[0] else packings[1]._snapshot()
    for device in (queries.device, keys.device):
        if device != q.device:
            raise ValueError(f"cu_seqlens is on {device}, but the query on {q.device}")
    if queries.count != keys.count:
        raise ValueError(
            f"the queries are packed as {queries.count} sequences and the keys as "
            f"{keys.count}; give both as many"
        )
    return queries, keys


def with_checked_extras(
    q: Tensor,
    k: Tensor,
    problem: Problem,
    paddings: tuple[Tensor | None, Tensor | None] | None,
    sinks: Tensor | None,
    ranks: int = 1,
) -> Problem:
    """The problem, with four dimensions to its mask and its bias. Where `ranks` share a sequence,
    the mask has this rank's queries and all ranks' keys."""
    length, batch, heads, _ = q.shape
    for x, padding in zip((q, k), paddings or (), strict=False):
        if padding is not None:
            _check("the padding", padding, (batch, len(x)), q, torch.bool)
    if sinks is not None:
        check_float("`sinks`", sinks)
        _check("`sinks`", sinks, (heads,), q, sinks.dtype)
    mask, bias, scores = problem.mask, problem.bias, (batch, heads, length, len(k) * ranks)
    if mask is not None:
        mask = _broadcastable("the mask", mask, scores, q, torch.bool)
    if bias is not None:
        check_float("the bias", bias)
        bias = _broadcastable("the bias", bias, scores, q, bias.dtype)
    return problem._replace(mask=mask, bias=bias)


def check_shared(problem: Problem, packings: object, paddings: object) -> None:
    """For sequences that are shared across ranks."""
    if paddings or problem.bias is not None:
        raise ValueError("context parallelism takes no padding mask or bias; pack the sequences")
    if packings and problem.mask is not None:
        raise ValueError("context parallelism takes packed sequences or a mask, but not both")


def _check(name: str, x: Tensor, shape: tuple[int, ...], q: Tensor, dtype: torch.dtype) -> None:
    check_beside(name, x, q, dtype)
    if x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, where {shape} is needed")


def _broadcastable(
    name: str, x: Tensor, shape: tuple[int, ...], q: Tensor, dtype: torch.dtype
) -> Tensor:
    check_beside(name, x, q, dtype)
    own = (1,) * (4 - x.dim()) + x.shape
    if len(own) > 4 or any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, which does not broadcast to {shape}: "
            "[batch, heads, queries, keys]"
        )
    return x.view(own)
