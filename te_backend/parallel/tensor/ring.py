"""The order in which a rank meets its peers, and the pieces into which that cuts a GEMM.

In a group whose size is a power of two, ranks meet in pairs, by the XOR of their numbers. Steps 2
and 3, or 4 to 7, then cover adjacent tokens on every rank, so that one GEMM can take them.
csrc/userbuffers/group.cpp has the same order.
"""

import functools
from typing import NamedTuple


class Piece(NamedTuple):
    """The tokens of some adjacent ranks, which one GEMM takes."""

    distances: tuple[int, ...]  # none for the rank's own tokens
    ranks: range

    def tokens(self, rows: int) -> slice:
        return slice(self.ranks.start * rows, self.ranks.stop * rows)


def ahead(rank: int, size: int, distance: int) -> int:
    """The rank to which `rank` sends at this distance."""
    return (rank + distance) % size if size & (size - 1) else rank ^ distance


def reverse(size: int, distance: int) -> int:
    """The distance at which that rank sends back."""
    return -distance % size if size & (size - 1) else distance


@functools.lru_cache(maxsize=1024)
def gather_pieces(rank: int, size: int, lengths: tuple[int, ...]) -> tuple[Piece, ...]:
    """This rank's own tokens, and then the peers' as they arrive, in runs of `lengths`."""
    steps = [(distance, ahead(rank, size, reverse(size, distance))) for distance in range(1, size)]
    return Piece((), range(rank, rank + 1)), *_cut(steps, lengths)


@functools.lru_cache(maxsize=1024)
def sum_pieces(rank: int, size: int, lengths: tuple[int, ...]) -> tuple[Piece, ...]:
    """The same backwards: this rank's own tokens come last, and hide the last transfer."""
    steps = [(distance, ahead(rank, size, distance)) for distance in range(size - 1, 0, -1)]
    return *_cut(steps, lengths[::-1]), Piece((), range(rank, rank + 1))


def _cut(steps: list[tuple[int, int]], lengths: tuple[int, ...]) -> tuple[Piece, ...]:
    """Takes (distance, rank) in runs of `lengths`, and cuts again where ranks are not adjacent."""
    pieces = []
    for length in lengths:
        while length:
            count = max(n for n in range(1, length + 1) if _are_adjacent(steps[:n]))
            distances, ranks = zip(*steps[:count], strict=True)
            pieces.append(Piece(distances, range(min(ranks), max(ranks) + 1)))
            steps, length = steps[count:], length - count
    return tuple(pieces)


def _are_adjacent(steps: list[tuple[int, int]]) -> bool:
    ranks = [rank for _, rank in steps]
    return max(ranks) - min(ranks) < len(ranks)
