"""Which row each token's choice of an expert gets."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.checks import LONGEST_SIDE, check_tensor
from te_backend.ops.extension import device_stream, kernels, runs_kernels
from te_backend.ops.groups import MOST_GROUPS
from te_backend.ops.memory import new_matrix, new_vector


class TokenPermutation(NamedTuple):
    """Make one with `of_choices` or `of_chunks`. Neither reads anything back from the device."""

    token_of_row: Tensor  # int32; a spare row names some token
    row_of_choice: Tensor  # int32 [tokens, experts]; -1 where there is none
    choice_of_row: Tensor  # int64; it counts through all tokens for one expert after another
    counts: Tensor  # the rows that each expert, or each chunk, asks for

    @classmethod
    def of_choices(cls, chosen: Tensor, rows: int) -> "TokenPermutation":
        """From [tokens, experts] booleans. Choices past the last of `rows` are left out."""
        if chosen.dtype != torch.bool or chosen.dim() != 2 or chosen.shape[1] > MOST_GROUPS:
            raise ValueError(
                f"the routing map is {chosen.dtype} with shape {tuple(chosen.shape)}; pass "
                f"booleans of shape [tokens, experts], with at most {MOST_GROUPS} experts"
            )
        tokens, experts = chosen.shape
        if rows and not chosen.numel():
            raise ValueError(f"{rows} rows cannot be filled from no tokens")
        if max(tokens, rows) > LONGEST_SIDE:
            raise ValueError(f"keep the {tokens} tokens and {rows} rows within {LONGEST_SIDE}")
        if not runs_kernels(chosen):
            return _reference(chosen, rows)
        chosen = chosen.contiguous()
        permutation = cls._empty(tokens, experts, rows, experts, chosen)
        tables = (table.data_ptr() for table in permutation)
        kernels().route(device_stream(chosen), chosen.data_ptr(), tokens, experts, rows, *tables)
        return permutation

    @classmethod
    def of_chunks(cls, sizes: Tensor, order: Tensor, rows: int) -> "TokenPermutation":
        """Puts consecutive chunks, whose sizes add up to `rows`, into a new order."""
        if rows > LONGEST_SIDE:
            raise ValueError(f"keep the {rows} rows within {LONGEST_SIDE}")
        sizes, order, chunks = sizes.long().contiguous(), order.long().contiguous(), len(sizes)
        check_tensor("the chunks' sizes", sizes, (chunks,), sizes)
        check_tensor("the chunks' order", order, (chunks,), sizes)
        if not runs_kernels(sizes):
            return _reference_of_chunks(sizes, order, rows)
        permutation = cls._empty(rows, 1, rows, chunks, sizes)
        inputs = sizes.data_ptr(), order.data_ptr(), chunks, rows
        kernels().reorder_chunks(device_stream(sizes), *inputs, *map(Tensor.data_ptr, permutation))
        return permutation

    @classmethod
    def _empty(
        cls, tokens: int, choices: int, rows: int, groups: int, like: Tensor
    ) -> "TokenPermutation":
        return cls(
            new_vector(like, rows, torch.int32),
            new_matrix(like, tokens, choices, torch.int32),
            new_vector(like, rows, torch.int64),
            new_vector(like, groups, torch.int64),
        )

    def check(self, tokens: int, rows: int, like: Tensor) -> None:
        experts = self.row_of_choice.shape[-1]
        check_tensor("the routing", self.row_of_choice, (tokens, experts), like, torch.int32)
        check_tensor("the routing", self.token_of_row, (rows,), like, torch.int32)

    def per_row(self, per_choice: Tensor) -> Tensor:
        return torch.take(per_choice.t(), self.choice_of_row)

    def per_choice(self, per_row: Tensor) -> Tensor:
        """Zero where a choice has no row."""
        table = self.row_of_choice
        if per_row.dtype != torch.float32 or not runs_kernels(table):
            return F.pad(per_row, (0, 1))[table]
        per_row, rows = per_row.contiguous(), self.token_of_row.numel()
        check_tensor("the rows' values", per_row, (rows,), table, torch.float32)
        check_tensor("the routing", table, table.shape, table, torch.int32)
        spread = per_row.new_empty(*table.shape)
        choices = (table.data_ptr(), table.numel(), spread.data_ptr())
        kernels().spread_over_choices(device_stream(table), per_row.data_ptr(), rows, *choices)
        return spread


def _reference(chosen: Tensor, rows: int) -> TokenPermutation:
    tokens, experts = chosen.shape
    by_expert = chosen.t().flatten()
    taken = by_expert.cumsum(0, dtype=torch.int32)
    row_of_choice = torch.where(by_expert & (taken <= rows), taken - 1, -1)
    numbers = torch.arange(rows, dtype=torch.int32, device=chosen.device)
    choice_of_row = torch.searchsorted(taken[:-1], numbers, right=True)
    return TokenPermutation(
        (choice_of_row % max(tokens, 1)).int(),
        row_of_choice.view(experts, tokens).t().contiguous(),
        choice_of_row,
        chosen.sum(0),
    )


def _reference_of_chunks(sizes: Tensor, order: Tensor, rows: int) -> TokenPermutation:
    counts = sizes[order]
    ends, new_ends = sizes.cumsum(0), counts.cumsum(0)
    numbers = torch.arange(rows, device=sizes.device)
    shifts = F.pad(ends[order] - new_ends, (0, 1))  # Rows that are left over stay in place.
    source = numbers + shifts[torch.searchsorted(new_ends, numbers, right=True)]
    source.clamp_(0, max(rows - 1, 0))
    target = torch.full_like(numbers, -1).scatter_(0, source, numbers)
    return TokenPermutation(source.int(), target.int()[:, None], source, counts)
