"""Takes tokens to experts on other ranks with an all-to-all, and brings their results back.

The host must wait for the counts in every layer, so it cannot run ahead, and each of its steps may
leave the GPU idle. Each way is therefore a single autograd node, and one table is read back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.shapes import as_rows, from_rows
from te_backend.ops.moe.permute import permute, unpermute
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import PLAIN
from te_backend.parallel.collectives import gather_rows


class TokenExchange:
    """One pass of one layer. Its constructor and both methods are collectives.

    Args:
        by_rank: Sorts this rank's choices by expert. Each rank holds an equal run of the experts.
        group: Exchanges the rows.
        counts_group: The same ranks, which gather the counts in it.
        chunk_order: Sorts chunks that lie by sender, and then by expert, the other way round.
    """

    by_expert: TokenPermutation  # sorts the rows that have arrived
    per_expert: Tensor  # their counts, on the host

    def __init__(
        self,
        by_rank: TokenPermutation,
        group: dist.ProcessGroup,
        counts_group: dist.ProcessGroup,
        chunk_order: Tensor,
    ) -> None:
        self.by_rank, self._group, self._chunk_order = by_rank, group, chunk_order
        ranks = group.size()
        # [sender, receiver, the receiver's expert]
        self._counts = gather_rows(by_rank.counts, counts_group).view(ranks, ranks, -1)
        self._wait_for_counts = _start_reading(self._counts)

    def dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The rows as they arrive, and their weights in the order of `by_expert`."""
        return _Dispatch.apply(self, tokens, probs)

    def combine(self, rows: Tensor, addends: Sequence[Tensor]) -> Tensor:
        """Returns each row to its sender, and sums each token's. Any `addends` are added in turn,
        and give the result their [..., features] shape."""
        return _Combine.apply(self, rows, *addends)

    def _send_first(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        rank = self._group.rank()
        chunk_sizes = self._counts[:, rank].ravel()
        counts = self._wait_for_counts().numpy()
        arriving = counts[:, rank]
        self._sent, self._received = counts[rank].sum(1).tolist(), arriving.sum(1).tolist()
        # The rows' exchange takes longest, and so hides most of what the host does next.
        rows, weights = self._send(rows), self._send(weights)
        self.per_expert = torch.from_numpy(arriving.sum(0))
        self.by_expert = TokenPermutation.of_chunks(chunk_sizes, self._chunk_order, len(rows))
        return rows, torch.take(weights, self.by_expert.choice_of_row)

    def _send(self, values: Tensor) -> Tensor:
        return self._all_to_all(values, self._received, self._sent)

    def _send_back(self, values: Tensor) -> Tensor:
        return self._all_to_all(values, self._sent, self._received)

    def _all_to_all(self, values: Tensor, incoming: list[int], outgoing: list[int]) -> Tensor:
        arrived = values.new_empty(sum(incoming), *values.shape[1:])
        dist.all_to_all_single(arrived, values.contiguous(), incoming, outgoing, self._group)
        return arrived


class _Dispatch(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any, exchange: TokenExchange, tokens: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.exchange, by_rank = exchange, exchange.by_rank
        # The GPU permutes while the host waits, and then while it launches the exchange.
        weights = by_rank.per_row(probs)
        arrived = exchange._send_first(permute(as_rows(tokens), by_rank, PLAIN).values, weights)
        pairs = zip(arrived, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*[output for output, is_needed in pairs if not is_needed])
        return arrived

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_rows: Tensor, grad_weights: Tensor) -> Grads:
        exchange, grad_tokens, grad_probs = ctx.exchange, None, None
        if ctx.needs_input_grad[2]:
            by_sender = exchange.by_expert.per_choice(grad_weights).view(-1)
            grad_probs = exchange.by_rank.per_choice(exchange._send_back(by_sender))
        if ctx.needs_input_grad[1]:
            grad_tokens = unpermute(exchange._send_back(grad_rows), exchange.by_rank)
        return None, grad_tokens, grad_probs


class _Combine(DirectFunction):
    @staticmethod
    def forward(ctx: Any, exchange: TokenExchange, rows: Tensor, *addends: Tensor) -> Tensor:
        ctx.exchange, ctx.addends = exchange, len(addends)
        rows = exchange._send_back(rows)
        tokens = unpermute(rows, exchange.by_rank, addends=[*map(as_rows, addends)])
        return from_rows(tokens, addends[0].shape) if addends else tokens

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        exchange, grad_rows = ctx.exchange, None
        if ctx.needs_input_grad[1]:
            grad_rows = exchange._send(permute(as_rows(grad), exchange.by_rank, PLAIN).values)
        return None, grad_rows, *(grad,) * ctx.addends


def _start_reading(values: Tensor) -> Callable[[], Tensor]:
    """The returned function waits for the copy to the host, but for nothing launched after it."""
    if not values.is_cuda:
        return lambda: values
    copy, arrived = values.to("cpu", non_blocking=True), torch.Event(values.device)
    arrived.record()

    def wait() -> Tensor:
        arrived.synchronize()
        return copy

    return wait
