"""Attention over sequences that are shared among ranks, against FP64 on the whole."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.attention import exact_by_sequence, packed, poison, share
from support.models import DEVICE
from support.numerics import ROUNDING, error, with_grads
from support.ranks import run_ranks

from te_backend import Attention

EXCHANGES = ("p2p", "all_gather", "a2a")
MASKS = {
    "causal": {},
    "full": dict(causal=False),
    "window": dict(window=(11, 0)),
    "both sides": dict(causal=False, window=(11, 30)),
}
LENGTHS, SLOTS = [9, 1, 0, 200, 47, 0], [12, 12, 12, 204, 96, 0]
KERNELS = {"cudnn": torch.bfloat16, "flash": torch.bfloat16} if DEVICE == "cuda" else {}
KERNELS["tiled"] = torch.float32


@functools.cache
def whole(mask, is_packed, dtype):
    """Poisoned inputs and the sinks, and their exact results, which all exchanges share."""
    torch.manual_seed(0)
    batch = 1 if is_packed else 2
    _, sequences = packed(LENGTHS, SLOTS, DEVICE)
    sequences = sequences if is_packed else [(row, range(sum(SLOTS))) for row in range(batch)]
    q, k, v, grad = (
        torch.randn(sum(SLOTS), batch, *shape).to(DEVICE, dtype)
        for shape in ((6, 64), (2, 64), (2, 32), (6 * 32,))
    )
    sinks = torch.randn(6, device=DEVICE)
    expected, expected_grads, _ = with_grads(
        lambda q, k, v, s: exact_by_sequence(q, k, v, sequences, sequences, sinks=s, **MASKS[mask]),
        [x.double() for x in (q, k, v, sinks)],
        grad,
    )
    return [poison(x, sequences) for x in (q, k, v, grad)], sinks, expected, expected_grads


def compare(exchange, mask, is_packed, kernel):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    slots, packing = SLOTS if is_packed else [sum(SLOTS)], packed(LENGTHS, SLOTS, DEVICE)[0]
    poisoned, sinks, expected, expected_grads = whole(mask, is_packed, KERNELS[kernel])
    layer = Attention(group=dist.group.WORLD, exchange=exchange, **MASKS[mask])
    layer._kernels = (kernel,)
    *inputs, own_grad = (share(x, slots, ranks, rank) for x in poisoned)
    output, (*grads, grad_sinks), _ = with_grads(
        lambda q, k, v, s: layer(q, k, v, packing=packing if is_packed else None, sinks=s),
        [*inputs, sinks],
        own_grad,
    )
    dist.all_reduce(grad_sinks)
    errors = [
        error(found, share(wanted, slots, ranks, rank))
        for found, wanted in zip((output, *grads), (expected, *expected_grads), strict=False)
    ]
    return layer.kernel, errors, error(grad_sinks, expected_grads[3])


def compare_all():
    return {
        (exchange, mask, is_packed, kernel): compare(exchange, mask, is_packed, kernel)
        for exchange in EXCHANGES
        for mask in (MASKS if exchange == "p2p" else ("causal", "full"))
        for is_packed in (False, True)
        for kernel in KERNELS
    }


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_exchange_matches_one_rank(ranks):
    for results in run_ranks(ranks, compare_all):
        for case, (kernel, errors, sinks_error) in results.items():
            assert kernel == case[3], case
            # As on one rank, and each piece is rounded before they are added.
            assert all(found < 2.5 * ROUNDING[KERNELS[kernel]] for found in errors), (case, errors)
            assert sinks_error < 5 * ROUNDING[KERNELS[kernel]], case


def refuse():
    x, layer = torch.zeros(6, 1, 3, 16, device=DEVICE), Attention(group=dist.group.WORLD)
    with pytest.raises(ValueError, match="a multiple of 4"):
        layer(x[:5], x[:5], x[:5])
    with pytest.raises(ValueError, match="takes no padding mask"):
        layer(x, x, x, padding=x[:, :, 0, 0].t() > 0)
    with pytest.raises(ValueError, match="the queries' own keys"):
        layer(x[:4], x, x)
    with pytest.raises(ValueError, match="cannot divide 3 heads"):
        Attention(group=dist.group.WORLD, exchange="a2a")(x, x, x)
    for subgroups in (None, (dist.group.WORLD,) * 2):
        with pytest.raises(ValueError, match="needs two subgroups"):
            Attention(group=dist.group.WORLD, exchange="a2a+p2p", subgroups=subgroups)(x, x, x)
    x = x.cpu()
    with pytest.raises(ValueError, match="slots must be multiples of 4"):
        layer(x, x, x, packing=packed([6, 6], [6, 6], "cpu")[0])
    return True


def test_what_cannot_be_shared_is_refused():
    assert run_ranks(2, refuse) == [True, True]
