"""Megatron's load-balanced layout for context parallelism, and the pieces it cuts attention into.

Each sequence's slot is cut into 2n chunks for n ranks. Rank r holds chunks r and 2n - 1 - r,
so that under a causal mask all ranks have the same work.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.attention.packing import PackingSnapshot, Spans, inverse
from te_backend.attention.problem import Problem

ALL = slice(None)


class AttentionPiece(NamedTuple):
    rows: slice  # of the queries
    cols: slice  # of the keys
    problem: Problem


class Zigzag(NamedTuple):
    """One side, queries or keys. Without `spans`, the whole first dimension is one slot."""

    ranks: int
    tokens: int  # on each rank
    device: torch.device
    spans: Spans | None = None  # among all ranks' tokens
    slots: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, ranks: int, packing: PackingSnapshot | None) -> "Zigzag":
        if packing is not None:
            chunks = 2 * ranks if ranks > 1 else 1
            return cls(ranks, len(x), x.device, *packing.spans(len(x) * ranks, chunks))
        if len(x) % 2:
            raise ValueError(
                f"this rank has {len(x)} tokens, but needs two equal chunks; make the sequence "
                f"a multiple of {2 * ranks}"
            )
        return cls(ranks, len(x), x.device)

    def merged(self, run: int) -> "Zigzag":
        """The layout in which each `run` consecutive ranks are one. Their chunks are neighbours."""
        return self._replace(ranks=self.ranks // run, tokens=self.tokens * run)

    def within_run(self, run: int) -> "Zigzag":
        """How `run` consecutive ranks share what they hold together: in a zigzag again."""
        runs = self.ranks // run
        if self.spans is None or self.slots is None or runs == 1:
            return self._replace(ranks=run)
        whole, slots = self.spans, self.slots // runs
        spans = whole.memoize(
            ("within run", self.ranks, run),
            lambda: Spans(whole.starts // runs, slots, whole.longest, self.tokens * run),
        )
        return self._replace(ranks=run, spans=spans, slots=slots)

    def positions(self, rank: int) -> tuple[Tensor, Tensor]:
        """For each of a rank's tokens: its place among all ranks' tokens, and in its slot."""
        rows = torch.arange(self.tokens, device=self.device)
        if self.spans is None or self.slots is None:
            places = self._places(rows, self.tokens // 2, rank)
            return places, places
        starts, sizes = self.spans.starts // self.ranks, self.slots // self.ranks
        slot = torch.searchsorted(starts[1:], rows, right=True)
        places = self._places(rows - starts[slot], sizes[slot] // 2, rank)
        end = starts[-1] + sizes[-1]  # what follows the last slot goes rank by rank
        beyond = end * (self.ranks - 1) + rank * (self.tokens - end) + rows
        return torch.where(rows < end, self.spans.starts[slot] + places, beyond), places

    def orders(self) -> tuple[Tensor, Tensor]:
        """From all ranks' tokens, one rank after another, to their true order; and back."""

        def make() -> tuple[Tensor, Tensor]:
            back = torch.cat([self.positions(rank)[0] for rank in range(self.ranks)])
            return inverse(back), back

        return self.spans.memoize(("orders", self.ranks), make) if self.spans else make()

    def local_tokens(self, rank: int, halves: tuple[int, ...]) -> tuple[slice, Spans | None]:
        """The real tokens in these halves of a rank's part of each slot."""
        if self.spans is None or self.slots is None:
            half = self.tokens // 2
            return slice(halves[0] * half, (halves[-1] + 1) * half), None
        whole, slots = self.spans, self.slots

        def make() -> Spans:
            size = slots // (2 * self.ranks)
            shares = (whole.lengths - self.chunk(rank, half) * size for half in halves)
            lengths = torch.stack([share.clamp(min=0).minimum(size) for share in shares]).sum(0)
            starts = whole.starts // self.ranks + halves[0] * size
            return Spans(starts, lengths, whole.longest, self.tokens)

        return ALL, whole.memoize(("local_tokens", self.ranks, rank, halves), make)

    def up_to(self, chunk: int) -> tuple[slice, Spans | None]:
        """Among all ranks' tokens in their true order, each slot's up to the end of a chunk."""
        if self.spans is None or self.slots is None:
            return slice(0, (chunk + 1) * self.tokens // 2), None
        whole, slots = self.spans, self.slots

        def make() -> Spans:
            lengths = whole.lengths.minimum(slots // (2 * self.ranks) * (chunk + 1))
            return Spans(whole.starts, lengths, whole.longest, whole.tokens)

        return ALL, whole.memoize(("up to", self.ranks, chunk), make)

    def chunk(self, rank: int, half: int) -> int:
        return 2 * self.ranks - 1 - rank if half else rank

    def _places(self, offsets: Tensor, size: Tensor | int, rank: int) -> Tensor:
        return offsets + torch.where(offsets < size, rank, self.chunk(rank, 1) - 1) * size


def ring_piece(
    queries: Zigzag, keys: Zigzag, problem: Problem, rank: int, source: int
) -> AttentionPiece:
    """This rank's queries against the keys of `source`. Only its own keys need a causal mask."""
    own, theirs = (0, 1), (0, 1)
    if problem.right is not None and source != rank:
        problem = problem._replace(right=None)
        return _piece(
            queries.local_tokens(rank, own if source < rank else (1,)),
            keys.local_tokens(source, (0,) if source < rank else theirs),
            problem,
        )
    local = queries.local_tokens(rank, own)
    return _piece(
        local, local if problem.right is not None else keys.local_tokens(source, theirs), problem
    )


def gathered_pieces(
    queries: Zigzag, keys: Zigzag, problem: Problem, rank: int
) -> list[AttentionPiece]:
    """This rank's queries against all keys, in their true order."""
    if problem.right is None:
        return [_piece(queries.local_tokens(rank, (0, 1)), (ALL, keys.spans), problem)]
    problem = problem._replace(bottom_right=True)
    return [
        _piece(queries.local_tokens(rank, (half,)), keys.up_to(keys.chunk(rank, half)), problem)
        for half in (0, 1)
    ]


def _piece(
    queries: tuple[slice, Spans | None], keys: tuple[slice, Spans | None], problem: Problem
) -> AttentionPiece:
    spans = (queries[1], keys[1]) if queries[1] and keys[1] else None
    return AttentionPiece(queries[0], keys[0], problem._replace(spans=spans))
