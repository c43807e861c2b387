"""Copies tokens to the rows of the experts that they chose, and sums those rows back."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, device_stream, kernels, runs_kernels
from te_backend.ops.memory import new_matrix
from te_backend.ops.moe.biases import NO_BIASES, RowBiases, add_biases
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import Operand, Request, allocate, write_reference


def permute(
    tokens: Tensor, permutation: TokenPermutation, request: Request, weights: Tensor | None = None
) -> Operand:
    """Each row's token, times the row's weight: gathered, padded and cast in one pass."""
    count, cols = check_matrix("the tokens", tokens)
    rows = permutation.token_of_row.numel()
    _check(permutation, count, rows, weights, tokens)
    if not (runs_kernels(tokens) and rows):
        return write_reference(_weighted(tokens[permutation.token_of_row], weights), request)
    operand, pointers = allocate(tokens, rows, cols, request)
    addresses = (tokens.data_ptr(), permutation.token_of_row.data_ptr(), address(weights))
    kernels().permute(
        device_stream(tokens), (DTYPE_CODES[tokens.dtype], rows, cols), *addresses, pointers
    )
    return operand


def unpermute(
    permuted: Tensor,
    permutation: TokenPermutation,
    weights: Tensor | None = None,
    biases: RowBiases | None = None,
    addends: Sequence[Tensor] = (),
) -> Tensor:
    """For each token, the FP32 sum of its rows times their weights, in the order of the experts.
    Any `biases` are added to the rows first. The `addends` then join the rounded sum, one at a time
    and rounded as torch would."""
    rows, cols = check_matrix("the permuted rows", permuted)
    count, experts = permutation.row_of_choice.shape
    _check(permutation, count, rows, weights, permuted)
    for addend in addends:
        check_tensor("what is added to the tokens", addend, (count, cols), permuted)
    if not runs_kernels(permuted):
        permuted = permuted if biases is None else add_biases(permuted, biases)
        values = F.pad(_weighted(permuted, weights).float(), (0, 0, 0, 1))
        total = values.new_zeros(count, cols)
        for choices in permutation.row_of_choice.t() if rows else ():
            total += values[choices]
        return sum(addends, total.to(permuted.dtype))
    tokens = new_matrix(permuted, count, cols, permuted.dtype)
    first, second, *_ = *map(address, addends), 0, 0
    kernels().unpermute(
        device_stream(permuted),
        (DTYPE_CODES[permuted.dtype], rows, cols),
        permuted.data_ptr(),
        permutation.row_of_choice.data_ptr(),
        experts,
        address(weights),
        NO_BIASES if biases is None else biases.pointers(permuted, rows),
        first,
        second,
        count,
        tokens.data_ptr(),
    )
    return sum(addends[2:], tokens)


def _check(
    permutation: TokenPermutation, tokens: int, rows: int, weights: Tensor | None, like: Tensor
) -> None:
    permutation.check(tokens, rows, like)
    check_tensor("the routing weights", weights, (rows,), like, torch.float32)


def _weighted(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else (rows * weights[:, None]).to(rows.dtype)
