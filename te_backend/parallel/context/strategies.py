"""Context parallelism: three ways for a rank's queries to meet every rank's keys."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.attention.choice import attend, attend_backward
from te_backend.attention.packing import Reorder
from te_backend.attention.problem import Attended, Grads, Problem
from te_backend.parallel.collectives import gather_rows, sum_partial
from te_backend.parallel.context.zigzag import AttentionPiece, Zigzag, gathered_pieces, ring_piece

ShareOf = Callable[[AttentionPiece, Tensor], Tensor]  # a piece's gradient for `kv[piece.cols]`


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
        states = iter(result.state)

        def share_of(piece: AttentionPiece, kv: Tensor) -> Tensor:
            rows, cols, own = piece
            whole = Attended(result.output[rows], result.lse[rows], next(states))
            keys, values = kv[cols].tensor_split(head_dim, 3)
            own_dq, dk, dv, _ = attend_backward(grad[rows], q[rows], keys, values, whole, own)
            dq[rows].add_(own_dq)
            return torch.cat([dk, dv], 3)

        joined = self.sum_shares(torch.cat([k, v], 3), problem, share_of)
        dk, dv = joined.to(k.dtype).tensor_split(head_dim, 3)
        return dq.to(q.dtype), dk, dv, None

    def sum_shares(self, kv: Tensor, problem: Problem, share_of: ShareOf) -> Tensor:
        """Runs the pieces in forward's order, and sums their gradients on the keys' own ranks."""
        raise NotImplementedError


class Ring(_InPieces):
    """Keys and values go round the ranks, the next while the last is at work.

    A piece's gradient goes straight to the keys' owner, together with the next step's keys. So it
    travels once, as the kernel rounded it, and is still summed in FP32.
    """

    def pieces(self, kv: Tensor, problem: Problem) -> Iterator[tuple[AttentionPiece, Tensor]]:
        rank, ranks = self.group.rank(), self.group.size()
        for step in range(ranks):
            coming = torch.empty_like(kv) if step < ranks - 1 else kv
            wait = self._exchange([(kv, coming, 1)] if step < ranks - 1 else [])
            yield self._piece(problem, rank, rank - step), kv
            wait()
            kv = coming

    def sum_shares(self, kv: Tensor, problem: Problem, share_of: ShareOf) -> Tensor:
        rank, ranks = self.group.rank(), self.group.size()
        total = torch.zeros_like(kv, dtype=torch.float32)
        share: Tensor | None = None
        for step in range(ranks + 1):
            coming = torch.empty_like(kv) if step < ranks - 1 else kv
            transfers = [(kv, coming, 1)] if step < ranks - 1 else []
            if share is not None:  # It is that of the last step, so it goes as far back.
                target = total[self._piece(problem, rank + step - 1, rank).cols]
                arrived = share if step == 1 else kv.new_empty(target.shape)
                transfers += [(share, arrived, 1 - step)] if step > 1 else []
            wait = self._exchange(transfers)
            if step < ranks:
                share = share_of(self._piece(problem, rank, rank - step), kv)
            wait()
            if step:
                target.add_(arrived)
            kv = coming
        return total

    def _piece(self, problem: Problem, rank: int, source: int) -> AttentionPiece:
        ranks = self.group.size()
        return ring_piece(self.queries, self.keys, problem, rank % ranks, source % ranks)

    def _exchange(self, transfers: Sequence[tuple[Tensor, Tensor, int]]) -> Callable[[], object]:
        """Each is what to send, where to receive, and how many ranks ahead to send it. They start
        as one batch, since on one hardware queue a second would hold up the attention kernel."""
        group, rank, ranks = self.group, self.group.rank(), self.group.size()
        operations = [
            dist.P2POp(function, tensor, group=group, group_peer=peer % ranks)
            for sent, received, distance in transfers
            for function, tensor, peer in (
                (dist.isend, sent, rank + distance),
                (dist.irecv, received, rank - distance),
            )
        ]
        started = dist.batch_isend_irecv(operations) if operations else []
        return lambda: [one.wait() for one in started]


class AllGather(_InPieces):
    """Every rank gets all keys and values, in backward again, so that they are not kept."""

    def pieces(self, kv: Tensor, problem: Problem) -> Iterator[tuple[AttentionPiece, Tensor]]:
        kv = gather_rows(kv, self.group).index_select(0, self.keys.orders()[0])
        for piece in gathered_pieces(self.queries, self.keys, problem, self.group.rank()):
            yield piece, kv

    def sum_shares(self, kv: Tensor, problem: Problem, share_of: ShareOf) -> Tensor:
        total = None
        for piece, whole in self.pieces(kv, problem):
            total = torch.zeros_like(whole) if total is None else total
            total[piece.cols].add_(share_of(piece, whole))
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
