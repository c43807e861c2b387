"""Copies of sequence lengths. A collective or numpy can refill a buffer without a trace, so each
call works on a copy of its own."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.extension import is_capturing

CALLS_KEPT = 1024  # for each buffer: enough for every layer of every microbatch in flight


class _Call(NamedTuple):
    next_node: int  # the sequence number that autograd's next node would get
    is_reentrant: bool  # whether it ran inside an autograd function, as some checkpoints do
    values: Tensor


def snapshot(lengths: Tensor) -> Tensor:
    """A copy. In a recompute, it also checks that the forward pass read the same values."""
    copy = lengths.detach().clone()
    if is_capturing(lengths.device) or torch.is_inference_mode_enabled():
        return copy
    # The record is on the storage, since a checkpoint gives its function new tensor objects.
    buffers = vars(lengths.untyped_storage()).setdefault("_calls", {})
    calls = buffers.setdefault(lengths.storage_offset(), deque(maxlen=CALLS_KEPT))
    if (node := torch._C._current_autograd_node()) is None:
        is_reentrant = not torch._C._is_fwd_grad_enabled()
        if is_reentrant or torch.is_grad_enabled():
            calls.append(_Call(torch.autograd._get_sequence_nr(), is_reentrant, copy))
    elif call := _forward_call(calls, node._sequence_nr()):
        require_equal(
            call.values,
            copy,
            "cu_seqlens was refilled between a forward pass and its recompute; give each "
            "microbatch a tensor of its own",
        )
    return copy


def _forward_call(calls: deque[_Call], node: int) -> _Call | None:
    """A reentrant checkpoint's node precedes its calls. Any other recompute begins at the last
    node of its region, which follows them."""
    later = None
    for call in reversed(calls):
        if call.next_node <= node:
            return later if later and later.is_reentrant else call
        later = call
    return later if later and later.is_reentrant else None


def require_equal(first: Tensor, second: Tensor, message: str) -> None:
    if first.shape != second.shape:
        raise ValueError(message)
    require((first == second).all(), message)


def require(holds: Tensor, message: str) -> None:
    """On a GPU, an assertion that reads nothing back."""
    if holds.is_cuda:
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)
