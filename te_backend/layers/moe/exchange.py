"""Takes tokens to experts on other ranks with an all-to-all, and brings their results back.

The host must wait for the counts in every layer, so it cannot run ahead, and each of its steps may
leave the GPU idle. Each way is therefore a single autograd node, and one table is read back.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.shapes import as_rows, from_rows
from te_backend.ops.moe.permute import permute, unpermute
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import PLAIN
from te_backend.parallel.collectives import gather_rows


class _HostCounts(NamedTuple):
    """This rank's rows."""

    sent: list[int]  # to each rank
    received: list[int]  # from each rank
    per_expert: Tensor  # received for each of its experts


class TokenExchange:
    """One pass of one layer. Its constructor and both methods are collectives.

    Args:
        by_rank: Sorts this rank's choices by expert. Each rank holds an equal run of the experts.
        group: Exchanges the rows.
        counts_group: The same ranks, which gather the counts in it.
        chunk_order: Sorts chunks that lie by sender, and then by expert, the other way round.
    """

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
        counts = gather_rows(by_rank.counts, counts_group).view(ranks, ranks, -1)
        self._wait_for_counts = _start_reading(counts)
        self._chunk_sizes = counts[:, group.rank()].ravel()

    @cached_property
    def by_expert(self) -> TokenPermutation:
        """Sorts the rows that arrive."""
        rows = sum(self._counts.received)
        return TokenPermutation.of_chunks(self._chunk_sizes, self._chunk_order, rows)

    @property
    def per_expert(self) -> Tensor:
        """The counts of the rows that arrive, on the host."""
        return self._counts.per_expert

    def dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The rows as they arrive, and their weights in the order of `by_expert`."""
        return _Dispatch.apply(self, tokens, probs)

    def combine(self, rows: Tensor, addends: Sequence[Tensor]) -> Tensor:
        """Returns each row to its sender, and sums each token's. Any `addends` are added in turn,
        and give the result their [..., features] shape."""
        return _Combine.apply(self, rows, *addends)

    @cached_property
    def _counts(self) -> _HostCounts:
        """The first use waits for the GPU."""
        counts, rank = self._wait_for_counts().numpy(), self._group.rank()
        arriving = counts[:, rank]
        sent, received = counts[rank].sum(1).tolist(), arriving.sum(1).tolist()
        return _HostCounts(sent, received, torch.from_numpy(arriving.sum(0)))

    def _send(self, values: Tensor) -> Tensor:
        return self._all_to_all(values, self._counts.received, self._counts.sent)

    def _send_back(self, values: Tensor) -> Tensor:
        return self._all_to_all(values, self._counts.sent, self._counts.received)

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
        # The rows' exchange takes longest, and so hides most of what the host does next.
        rows = exchange._send(permute(as_rows(tokens), by_rank, PLAIN).values)
        arrived = rows, torch.take(exchange._send(weights), exchange.by_expert.choice_of_row)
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
