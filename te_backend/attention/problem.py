"""What a kernel is asked to compute. Tensors are [sequence, batch, heads, head_dim] throughout."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.attention.packing import Spans

Grads = tuple[Tensor, Tensor, Tensor, Tensor | None]  # of query, key, value and bias


class Problem(NamedTuple):
    scale: float
    left: int | None = None  # how many keys before its own a query sees; None for all
    right: int | None = None  # and after it; 0 is causal
    bottom_right: bool = False  # the last key is the last query's own, not the first the first's
    spans: tuple[Spans, Spans] | None = None  # of packed queries and keys
    mask: Tensor | None = None  # true hides
    bias: Tensor | None = None
    dropout: float = 0.0
    deterministic: bool = False
    differentiated: bool = True
    kernels: tuple[str, ...] | None = None  # those that may run, beside the fallback
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)
    max_logits: Tensor | None = None  # FP32 [heads], which forward raises to each one's top score
    fp8: bool = False  # whether to compute in FP8, where that kernel takes the case
    # If backward may get the output of more keys than these, the most that one softmax has.
    all_keys: int | None = None

    @property
    def is_partial(self) -> bool:
        return self.all_keys is not None

    @property
    def is_banded(self) -> bool:
        return self.left is not None or self.right is not None

    def is_square(self, q: Tensor, k: Tensor) -> bool:
        """Whether each sequence is known to have as many queries as keys."""
        return self.spans[0] is self.spans[1] if self.spans else len(q) == len(k)

    def reads_cache(self, q: Tensor, k: Tensor) -> bool:
        """Whether this looks like a step of generation."""
        if self.differentiated or len(q) >= len(k):
            return False
        return len(q) == 1 or (self.bottom_right and self.is_banded)

    def key_range(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """For each query, the first key that it sees and the one after the last, `mask` apart."""
        if self.spans:
            queries, keys = self.spans
            span, own, is_padding = queries.locate()
            first, count = keys.starts[span], keys.lengths[span].masked_fill(is_padding, 0)
            surplus: Any = count - queries.lengths[span]
        else:
            own, surplus = torch.arange(len(q), device=q.device), len(k) - len(q)
            first, count = torch.zeros_like(own), torch.full_like(own, len(k))
        own = own + surplus if self.bottom_right else own
        low = first if self.left is None else first + (own - self.left).clamp(min=0)
        return low, first + (count if self.right is None else count.minimum(own + self.right + 1))

    def blind_rows(self, q: Tensor, k: Tensor) -> Tensor | None:
        """[sequence, batch, heads], broadcast: true where a query sees no key. None if only
        padding can be blind."""
        may_run_out = self.spans or (self.is_banded and len(q) > len(k))
        mask = self.mask
        if self.bias is not None:
            mask = self.bias.isneginf() if mask is None else mask | self.bias.isneginf()
        if mask is None and (self.is_square(q, k) or not may_run_out):
            return None
        low, high = self.key_range(q, k)
        if mask is None:
            return (low >= high)[:, None, None]
        columns = torch.arange(len(k), device=q.device)
        hidden = mask | (columns < low[:, None]) | (columns >= high[:, None])
        return hidden.all(-1).permute(2, 0, 1)


class Attended(NamedTuple):
    output: Tensor
    lse: Tensor  # FP32 [sequence, batch, heads]: the log of each softmax's denominator
    state: Any = None  # what else backward needs, such as the seed of dropout


class Kernel(NamedTuple):
    """Padding gets zeros, in gradients too, and an `lse` of -inf. A kernel's `backward` may be
    given the output and `lse` of a softmax over more keys than its own."""

    objection: Callable[[Tensor, Tensor, Tensor, Problem], str | None]
    forward: Callable[[Tensor, Tensor, Tensor, Problem], Attended]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Attended, Problem], Grads]


def needs_tensor_cores(q: Tensor, k: Tensor) -> str | None:
    if not q.is_cuda or capability(q.get_device()) < (8, 0):
        return "needs an Ampere or later GPU"
    if q.dtype == torch.float32:
        return "needs BF16 or FP16"
    return None if q.numel() and k.numel() else "needs some tokens"


def is_readable(x: Tensor) -> bool:
    """Whether the fused kernels can read it where it lies."""
    return x.data_ptr() % 16 == 0 and _has_readable_rows(x.stride())


def readable(x: Tensor) -> Tensor:
    return x if is_readable(x) else x.clone(memory_format=torch.contiguous_format)


@functools.cache
def capability(device: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.lru_cache(maxsize=256)
def _has_readable_rows(strides: tuple[int, ...]) -> bool:
    *steps, last = strides
    return last == 1 and all(step and step % 8 == 0 for step in steps)
