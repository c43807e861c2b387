"""torch's FlashAttention-2. It is deterministic on request, and plans nothing for a new length."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.attention.buckets import whole_sequences
from te_backend.attention.packing import Spans
from te_backend.attention.problem import (
    Attended,
    Grads,
    Kernel,
    Problem,
    needs_tensor_cores,
    readable,
)
from te_backend.ops import batch_invariance
from te_backend.ops.quantized import padded

LARGE_CHIPS = ((8, 0), (9, 0), (10, 0), (10, 3))
IS_CAUSAL = False  # The window in `_settings` expresses a causal mask too.


def objection(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    if reason := needs_tensor_cores(q, k):
        return reason
    if problem.mask is not None or problem.bias is not None:
        return "takes no mask or bias"
    if problem.softcap:
        return "takes no soft cap"
    if problem.is_banded and not (problem.bottom_right or problem.is_square(q, k)):
        return "aligns unequal lengths at the bottom right only"
    # Other chips have too little shared memory for the widest heads' backward.
    widest = 256 if torch.cuda.get_device_capability(q.device) in LARGE_CHIPS else 192
    return f"takes head dimensions up to {widest}" if _head_dim(q, v) > widest else None


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    if batch_invariance.enabled and not (problem.spans or problem.dropout):
        return _forward_as_packed(q, k, v, problem)
    inputs = (_to_kernel(x, _head_dim(q, v), problem) for x in (q, k, v))
    output, lse, *state, _ = torch.ops.aten._flash_attention_forward(
        *inputs,
        *_sequences(q, k, problem),
        problem.dropout,
        is_causal=IS_CAUSAL,
        return_debug_mask=False,
        **_settings(problem),
    )
    spans = problem.spans and problem.spans[0]
    lse = lse.t()[:, None] if spans else lse.permute(2, 0, 1)
    if spans:
        lse = lse.masked_fill(spans.locate()[2].view(-1, 1, 1), -torch.inf)
    return Attended(_from_kernel(output, v, spans), lse, state)


def _forward_as_packed(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    """The kernel splits the keys of a small batch among SMs, but never those of packed sequences.
    So the batch passes as one such sequence, with more heads."""
    by_head = q.shape[1:3]
    q, k, v = (x.flatten(1, 2)[:, None] for x in (q, k, v))
    output, lse, state = forward(
        q, k, v, problem._replace(spans=(whole_sequences(q), whole_sequences(k)))
    )
    return Attended(output[:, 0].unflatten(1, by_head), lse[:, 0].unflatten(1, by_head), state)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
) -> Grads:
    inputs = [_to_kernel(x, _head_dim(q, v), problem) for x in (grad, q, k, v, result.output)]
    lse = result.lse[:, 0].t() if problem.spans else result.lse.permute(1, 2, 0)
    with _in_order() if problem.deterministic else contextlib.nullcontext():
        dq, dk, dv = torch.ops.aten._flash_attention_backward(
            *inputs,
            lse.contiguous(),
            *_sequences(q, k, problem),
            problem.dropout,
            IS_CAUSAL,
            *result.state,
            **_settings(problem),
        )
    queries, keys = problem.spans or (None, None)
    return _from_kernel(dq, q, queries), _from_kernel(dk, k, keys), _from_kernel(dv, v, keys), None


def _head_dim(q: Tensor, v: Tensor) -> int:
    """The kernel has one head dimension, a multiple of 8. Zeros make up the rest."""
    return padded(max(q.shape[3], v.shape[3]), 8)


def _to_kernel(x: Tensor, head_dim: int, problem: Problem) -> Tensor:
    x = readable(x if x.shape[3] == head_dim else F.pad(x, (0, head_dim - x.shape[3])))
    return x[:, 0] if problem.spans else x.transpose(0, 1)


def _from_kernel(x: Tensor, like: Tensor, spans: Spans | None) -> Tensor:
    x = x[..., : like.shape[3]]
    if spans is None:
        return x.transpose(0, 1)
    return x.masked_fill_(spans.locate()[2].view(-1, 1, 1), 0)[:, None]


def _sequences(q: Tensor, k: Tensor, problem: Problem) -> tuple[Any, ...]:
    if not problem.spans:
        return None, None, len(q), len(k)
    # Told that the longest has one query, the kernel would take every sequence to have one.
    return *map(_bounds, problem.spans), *(max(spans.longest, 2) for spans in problem.spans)


def _bounds(spans: Spans) -> Tensor:
    """The kernel knows no padding, so each gap passes as a sequence, whose results are dropped."""
    return spans.memoize(
        "flash",
        lambda: torch.stack([spans.starts, spans.starts + spans.lengths], 1).flatten().int(),
    )


def _settings(problem: Problem) -> dict[str, Any]:
    left, right = (-1 if side is None else side for side in (problem.left, problem.right))
    return {"scale": problem.scale, "window_size_left": left, "window_size_right": right}


@contextlib.contextmanager
def _in_order() -> Iterator[None]:
    """The backward kernel takes its order from torch's global flag."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


KERNEL = Kernel(objection, forward, backward)
