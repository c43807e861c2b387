"""Sequences that lie one after another along a tensor's first dimension."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from te_backend.attention.snapshots import require, snapshot

T = TypeVar("T")


class Memoized:
    """Keeps the small tensors that all layers of one pass derive from the same lengths."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: dict[Hashable, Any] = {}

    def memoize(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


class Spans(Memoized):
    """Runs of `tokens` rows, in order and disjoint. Rows outside them are padding."""

    def __init__(self, starts: Tensor, lengths: Tensor, longest: int, tokens: int) -> None:
        super().__init__(starts.device)
        self.starts, self.lengths = starts.long(), lengths.long()
        self.count, self.longest, self.tokens = len(starts), min(longest, tokens), tokens

    def locate(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: its span, its place in that span, and whether it is padding."""

        def make() -> tuple[Tensor, Tensor, Tensor]:
            rows = torch.arange(self.tokens, device=self.device)
            span = torch.searchsorted(self.starts[1:], rows, right=True)
            place = rows - self.starts[span]
            return span, place, (place < 0) | (place >= self.lengths[span])

        return self.memoize("rows", make)


class Packing:
    """Where packed sequences lie. Each call of a layer reads the tensors as they are then.

    Args:
        cu_seqlens: Zero, and then the running sum of the lengths. It is not read back from a GPU.
        max_seqlen: No sequence is longer. A close bound is faster than the default of all tokens.
        cu_seqlens_padded: The same for the slots that hold the sequences, if those end in padding.
    """

    def __init__(
        self,
        cu_seqlens: Tensor,
        max_seqlen: int | None = None,
        cu_seqlens_padded: Tensor | None = None,
    ) -> None:
        slots = cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded
        for name, sums in (("cu_seqlens", cu_seqlens), ("cu_seqlens_padded", slots)):
            if not isinstance(sums, Tensor):
                raise TypeError(f"{name} is a {type(sums).__name__}; pass a tensor of integers")
            if sums.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"{name} is {sums.dtype}; convert it to int32 or int64")
        if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2 or slots.shape != cu_seqlens.shape:
            raise ValueError(
                f"cu_seqlens has shape {tuple(cu_seqlens.shape)} and its slots "
                f"{tuple(slots.shape)}; give both one entry more than there are sequences"
            )
        self._tensors, self._longest = (cu_seqlens, slots), max_seqlen

    def _snapshot(self) -> "PackingSnapshot":
        sums, slots = self._tensors
        copy = snapshot(sums)
        return PackingSnapshot(copy, self._longest, None if slots is sums else snapshot(slots))


class PackingSnapshot(Packing, Memoized):
    """A packing whose tensors nobody can refill, so that what follows from them may be kept."""

    def __init__(self, sums: Tensor, longest: int | None, slots: Tensor | None) -> None:
        Packing.__init__(self, sums, None if longest is None else int(longest), slots)
        Memoized.__init__(self, sums.device)
        self.count = len(sums) - 1

    def _snapshot(self) -> "PackingSnapshot":
        return self

    def spans(self, tokens: int, chunks: int = 1) -> tuple[Spans, Tensor]:
        """The sequences among so many tokens, and the sizes of their slots, each of which must
        divide into `chunks`."""
        return self.memoize((tokens, chunks), lambda: self._checked(tokens, chunks))

    def _checked(self, tokens: int, chunks: int) -> tuple[Spans, Tensor]:
        longest = tokens if self._longest is None else self._longest
        sums, slot_sums = self._tensors
        bounds = slot_sums.long()
        slots = bounds.diff()
        lengths = slots if slot_sums is sums else sums.diff()
        fits = (lengths >= 0) & (lengths <= slots.clamp(max=longest))
        if chunks > 1:
            fits &= slots % chunks == 0
        is_sound = fits.all() & (bounds[0] == 0) & (bounds[-1] <= tokens)
        message = (
            f"cu_seqlens must rise from 0 to at most the {tokens} tokens, by at most max_seqlen "
            f"({longest}) and the size of each slot"
            + (f"; slots must be multiples of {chunks}" if chunks > 1 else "")
        )
        if not bounds.is_cuda:
            message += f", but they are {sums.tolist()} in {bounds.tolist()}"
        require(is_sound, message)
        return Spans(bounds[:-1], lengths, longest, tokens), slots


def without_padding(padding: Tensor) -> tuple[Tensor, Spans]:
    """For [batch, sequence] booleans: the order that packs the real tokens of [sequence, batch]."""
    batch, length = padding.shape
    order = padding.flatten().argsort(stable=True)
    lengths = length - padding.sum(1)
    spans = Spans(lengths.cumsum(0) - lengths, lengths, length, batch * length)
    return order % length * batch + order // length, spans


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class Reorder(torch.autograd.Function):
    """`x[order]` for a permutation. torch's own gradient would sort, or add with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.back), None, None
