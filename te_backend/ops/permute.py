"""Copies tokens to the rows of the experts that they chose, and sums those rows back."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, kernels, queue, runs_kernels
from te_backend.ops.groups import MOST_GROUPS
from te_backend.ops.operand import Operand, Request, allocate, write_reference


class Routing(NamedTuple):
    """Make one with `of_choices` or `of_chunks`. Neither reads anything back from the device."""

    token_of_row: Tensor  # int32; a spare row names some token
    row_of_choice: Tensor  # int32 [tokens, experts]; -1 where there is none
    choice_of_row: Tensor  # int64; it counts through all tokens for one expert after another

    @classmethod
    def of_choices(cls, chosen: Tensor, rows: int) -> "Routing":
        """From [tokens, experts] booleans. Choices past the last of `rows` are left out."""
        if chosen.dtype != torch.bool or chosen.dim() != 2 or chosen.shape[1] > MOST_GROUPS:
            raise ValueError(
                f"the routing map is {chosen.dtype} with shape {tuple(chosen.shape)}; pass "
                f"booleans of shape [tokens, experts], with at most {MOST_GROUPS} experts"
            )
        tokens, experts = chosen.shape
        if rows and not chosen.numel():
            raise ValueError(f"{rows} rows cannot be filled from no tokens")
        by_expert = chosen.t().flatten()
        taken = by_expert.cumsum(0, dtype=torch.int32)
        row_of_choice = torch.where(by_expert & (taken <= rows), taken - 1, -1)
        numbers = torch.arange(rows, dtype=torch.int32, device=chosen.device)
        choice_of_row = torch.searchsorted(taken[:-1], numbers, right=True)
        return cls(
            (choice_of_row % max(tokens, 1)).int(),
            row_of_choice.view(experts, tokens).t().contiguous(),
            choice_of_row,
        )

    @classmethod
    def of_chunks(cls, sizes: Tensor, order: Tensor, rows: int) -> "Routing":
        """Puts consecutive chunks, whose sizes add up to `rows`, into a new order."""
        ends, new_ends = sizes.cumsum(0), sizes[order].cumsum(0)
        numbers = torch.arange(rows, device=sizes.device)
        chunk = torch.searchsorted(new_ends[:-1], numbers, right=True)
        source = (numbers + (ends[order] - new_ends)[chunk]).clamp_(0, max(rows - 1, 0))
        target = torch.full_like(numbers, -1).scatter_(0, source, numbers)
        return cls(source.int(), target.int()[:, None], source)

    def per_row(self, per_choice: Tensor) -> Tensor:
        return torch.take(per_choice.t(), self.choice_of_row)

    def per_choice(self, per_row: Tensor) -> Tensor:
        return F.pad(per_row, (0, 1))[self.row_of_choice]


def permute(
    tokens: Tensor, routing: Routing, request: Request, weights: Tensor | None = None
) -> Operand:
    """Each row's token, times the row's weight: gathered, padded and cast in one pass."""
    count, cols = check_matrix("the tokens", tokens)
    rows = len(routing.token_of_row)
    _check(routing, count, rows, weights, tokens)
    if not (runs_kernels(tokens) and rows):
        return write_reference(_weighted(tokens[routing.token_of_row], weights), request)
    operand, sink = allocate(tokens, rows, cols, request)
    addresses = (tokens.data_ptr(), routing.token_of_row.data_ptr(), address(weights))
    kernels().permute(queue(tokens), (DTYPE_CODES[tokens.dtype], rows, cols), *addresses, sink)
    return operand


def unpermute(permuted: Tensor, routing: Routing, weights: Tensor | None = None) -> Tensor:
    """For each token, the FP32 sum of its rows times their weights, in the order of the experts."""
    rows, cols = check_matrix("the permuted rows", permuted)
    count, experts = routing.row_of_choice.shape
    _check(routing, count, rows, weights, permuted)
    if not runs_kernels(permuted):
        values = F.pad(_weighted(permuted, weights).float(), (0, 0, 0, 1))
        total = values.new_zeros(count, cols)
        for choices in routing.row_of_choice.t() if rows else ():
            total += values[choices]
        return total.to(permuted.dtype)
    tokens = permuted.new_empty(count, cols)
    kernels().unpermute(
        *(queue(permuted), (DTYPE_CODES[permuted.dtype], rows, cols), permuted.data_ptr()),
        *(routing.row_of_choice.data_ptr(), experts, address(weights), count, tokens.data_ptr()),
    )
    return tokens


def _check(routing: Routing, tokens: int, rows: int, weights: Tensor | None, like: Tensor) -> None:
    experts = routing.row_of_choice.shape[-1]
    check_tensor("the routing", routing.row_of_choice, (tokens, experts), like, torch.int32)
    check_tensor("the routing", routing.token_of_row, (rows,), like, torch.int32)
    check_tensor("the routing weights", weights, (rows,), like, torch.float32)


def _weighted(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else (rows * weights[:, None]).to(rows.dtype)
