"""Whom each rank meets when, and how its GEMM is cut."""

import itertools

import pytest
import torch.distributed as dist
from support.overlap import make_model, no_plain_collectives, step
from support.ranks import run_ranks

from te_backend.ops.extension import why_no_extension
from te_backend.parallel.tensor.pace import Pace, run_lengths
from te_backend.parallel.tensor.ring import ahead, gather_pieces, reverse, sum_pieces
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersKey

PACES = [Pace(gemm, 50, 0) for gemm in (1, 15, 45, 80, 500)]


@pytest.mark.parametrize("size", [2, 3, 4, 6, 8, 16])
def test_every_ranks_tokens_are_multiplied_once_and_only_by_the_step_that_moves_them(size):
    for pace, aggregate, rank in itertools.product(PACES, (None, True, False), range(size)):
        lengths = run_lengths(size, pace, aggregate)
        gathered, summed = (cut(rank, size, lengths) for cut in (gather_pieces, sum_pieces))
        assert gathered[0] == summed[-1] == ((), range(rank, rank + 1))
        assert [d for piece in gathered for d in piece.distances] == [*range(1, size)]
        assert [d for piece in summed for d in piece.distances] == [*range(size - 1, 0, -1)]
        for piece in gathered[1:]:
            senders = [r for d in piece.distances for r in range(size) if ahead(r, size, d) == rank]
            assert sorted(senders) == [*piece.ranks]
        for piece in summed[:-1]:
            assert sorted(ahead(rank, size, d) for d in piece.distances) == [*piece.ranks]
        if size in (2, 4, 8, 16):
            assert len(gathered) == len(summed) == 1 + len(lengths)


@pytest.mark.parametrize("size", [3, 8])
def test_the_reverse_distance_leads_back(size):
    for rank, distance in itertools.product(range(size), repeat=2):
        assert ahead(ahead(rank, size, distance), size, reverse(size, distance)) == rank


@pytest.mark.parametrize(
    ("pace", "lengths"),
    [
        (Pace(500, 50, 0), (1, 2, 4)),  # The tokens come long before they are needed.
        (Pace(48, 50, 0), (1,) * 7),  # Any longer piece would wait.
        (Pace(20, 50, 0), (1, 2, 2, 1, 1)),  # Only the last pieces are waited for.
        (Pace(2, 3, 30), (1, 2, 4)),  # Each piece reads a large weight for a few tokens.
    ],
)
def test_pieces_are_as_long_as_costs_no_time(pace, lengths):
    assert run_lengths(8, pace, None) == lengths


def overlapped_and_plain(precision):
    key = UserbuffersKey(dist.group.WORLD)
    model, plain = (
        make_model(key.group, precision, each, "pairs", width=256) for each in (key, None)
    )
    core = model[0].up.core  # The plan leaves one of its sites to the plain collective.
    core.comms = core.comms._replace(backward_gather=core.comms.forward)
    with no_plain_collectives():
        found = step(model, 128 * key.group.size())
    pairs = zip(found, step(plain, 128 * key.group.size()), strict=True)
    return [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs]


@pytest.mark.skipif(bool(why_no_extension()), reason="needs the compiled extension")
def test_five_ranks_cut_their_pairs_where_the_ring_wraps():
    assert max(map(max, run_ranks(5, overlapped_and_plain, "blockwise"))) < 2.5e-2
