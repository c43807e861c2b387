"""Context parallelism: three ways for a rank's queries to meet every rank's keys."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.attention.choice import attend, attend_backward
from te_backend.attention.packing import Reorder
from te_backend.attention.problem import Attended, Grads, Problem
from te_backend.parallel.collectives import Pending, gather_rows, sum_partial
from te_backend.parallel.context.zigzag import AttentionPiece, Zigzag, gathered_pieces, ring_piece


class Local:
    """All keys are here. A strategy's result has, as its state, that of each kernel that it ran."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
        result = attend(q, k, v, problem)
        return result._replace(state=[result.state])

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
    ) -> Grads:
        return attend_backward(grad, q, k, v, result._replace(state=result.state[0]), problem)


class _InPieces(Local):
    """Each piece has a softmax of its own. Their denominators say how to join them."""

    def __init__(self, group: dist.ProcessGroup, queries: Zigzag, keys: Zigzag) -> None:
        self.group, self.queries, self.keys = group, queries, keys

    def pieces(self, kv: Tensor, problem: Problem) -> Iterator[tuple[AttentionPiece, Tensor]]:
        """Each piece, with the joined keys and values that its `cols` index."""
        raise NotImplementedError

    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
        output = q.new_zeros(*q.shape[:3], v.shape[3], dtype=torch.float32)
        lse, states = output.new_full(q.shape[:3], -torch.inf), []
        for (rows, cols, own), kv in self.pieces(torch.cat([k, v], 3), problem):
            keys, values = kv[cols].tensor_split([k.shape[3]], 3)
            part = attend(q[rows], keys, values, own)
            lse[rows] = lse[rows].logaddexp(part.lse)
            share = (part.lse - lse[rows]).exp().masked_fill(part.lse == -torch.inf, 0)[..., None]
            output[rows].mul_(1 - share).addcmul_(part.output, share)
            states.append(part.state)
        return Attended(output.to(q.dtype), lse, states)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
    ) -> Grads:
        dq, head_dim = torch.zeros_like(q, dtype=torch.float32), [k.shape[3]]

        def shares() -> Iterator[tuple[slice, Tensor, Tensor]]:
            pieces = self.pieces(torch.cat([k, v], 3), problem)
            for ((rows, cols, own), kv), state in zip(pieces, result.state, strict=True):
                whole = Attended(result.output[rows], result.lse[rows], state)
                keys, values = kv[cols].tensor_split(head_dim, 3)
                own_dq, dk, dv, _ = attend_backward(grad[rows], q[rows], keys, values, whole, own)
                dq[rows].add_(own_dq)
                yield cols, torch.cat([dk, dv], 3), kv

        dk, dv = self.bring_home(shares()).to(k.dtype).tensor_split(head_dim, 3)
        return dq.to(q.dtype), dk, dv, None

    def bring_home(self, shares: Iterator[tuple[slice, Tensor, Tensor]]) -> Tensor:
        """Sums each piece's gradient for `kv[cols]` on the ranks that own those keys."""
        raise NotImplementedError


class Ring(_InPieces):
    """Keys and values go round the ranks, the next while the last is at work. So do their
    gradients, one step behind."""

    def pieces(self, kv: Tensor, problem: Problem) -> Iterator[tuple[AttentionPiece, Tensor]]:
        rank, ranks = self.group.rank(), self.group.size()
        for step in range(ranks):
            coming = self._pass_on(kv) if step < ranks - 1 else Pending(kv)
            yield ring_piece(self.queries, self.keys, problem, rank, (rank - step) % ranks), kv
            kv = coming.wait()

    def bring_home(self, shares: Iterator[tuple[slice, Tensor, Tensor]]) -> Tensor:
        coming = None
        for cols, share, kv in shares:
            total = coming.wait() if coming else torch.zeros_like(kv, dtype=torch.float32)
            total[cols].add_(share)
            coming = self._pass_on(total)
        assert coming is not None
        return coming.wait()

    def _pass_on(self, x: Tensor) -> Pending:
        group, received = self.group, torch.empty_like(x)
        after, before = ((group.rank() + step) % group.size() for step in (1, -1))
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, x, group=group, group_peer=after),
                dist.P2POp(dist.irecv, received, group=group, group_peer=before),
            ]
        )
        return Pending(received, lambda: [transfer.wait() for transfer in transfers])


class AllGather(_InPieces):
    """Every rank gets all keys and values, in backward again, so that they are not kept."""

    def pieces(self, kv: Tensor, problem: Problem) -> Iterator[tuple[AttentionPiece, Tensor]]:
        kv = gather_rows(kv, self.group).index_select(0, self.keys.orders()[0])
        for piece in gathered_pieces(self.queries, self.keys, problem, self.group.rank()):
            yield piece, kv

    def bring_home(self, shares: Iterator[tuple[slice, Tensor, Tensor]]) -> Tensor:
        total = None
        for cols, share, kv in shares:
            total = torch.zeros_like(kv) if total is None else total
            total[cols].add_(share)
        assert total is not None
        by_rank = total.index_select(0, self.keys.orders()[1]).flatten(1)
        return sum_partial(by_rank, self.group, scatter=True).wait().unflatten(1, total.shape[1:])


def enough_heads(x: Tensor, ranks: int) -> Tensor:
    """Keys or values, with each head repeated until the ranks can divide them."""
    repeats = ranks // math.gcd(x.shape[2], ranks)
    return x.unsqueeze(3).expand(-1, -1, -1, repeats, -1).flatten(2, 3)


def to_heads(x: Tensor, layout: Zigzag, group: dist.ProcessGroup) -> Tensor:
    """From this rank's tokens with all heads, to all tokens in their true order with its heads."""
    by_rank = x.unflatten(2, (group.size(), -1)).movedim(2, 0)
    return Reorder.apply(_AllToAll.apply(by_rank, group).flatten(0, 1), *layout.orders())


def to_tokens(x: Tensor, layout: Zigzag, group: dist.ProcessGroup) -> Tensor:
    by_rank = Reorder.apply(x, *layout.orders()[::-1]).unflatten(0, (group.size(), -1))
    return _AllToAll.apply(by_rank, group).movedim(0, 2).flatten(2, 3)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None
