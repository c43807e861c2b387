"""The autograd functions that move tokens to their experts' rows, and back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.shapes import as_rows, from_rows
from te_backend.ops.moe.permute import permute, unpermute
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import PLAIN


def permute_tokens(tokens: Tensor, permutation: TokenPermutation) -> Tensor:
    """Copies each token to a row of every expert that it chose."""
    return _Permute.apply(permutation, tokens)


def unpermute_rows(
    rows: Tensor,
    permutation: TokenPermutation,
    weights: Tensor | None = None,
    addends: Sequence[Tensor] = (),
) -> Tensor:
    """Sums each token's rows, times their `weights` if those are given. Any `addends` are added
    to the tokens in turn, and give the result their [..., features] shape."""
    return _Unpermute.apply(permutation, rows, weights, *addends)


def row_weights(probs: Tensor, permutation: TokenPermutation) -> Tensor:
    """Picks each row's entry of the [tokens, experts] probabilities."""
    return _RowWeights.apply(permutation, probs)


class _Permute(DirectFunction):
    @staticmethod
    def forward(ctx: Any, permutation: TokenPermutation, tokens: Tensor) -> Tensor:
        ctx.permutation = permutation
        return permute(as_rows(tokens), permutation, PLAIN).values

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return None, unpermute(as_rows(grad), ctx.permutation)


class _Unpermute(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        permutation: TokenPermutation,
        rows: Tensor,
        weights: Tensor | None,
        *addends: Tensor,
    ) -> Tensor:
        ctx.permutation, ctx.addends = permutation, len(addends)
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weights)
        tokens = unpermute(as_rows(rows), permutation, weights, addends=[*map(as_rows, addends)])
        return from_rows(tokens, addends[0].shape) if addends else tokens

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        rows, weights = ctx.saved_tensors
        of_addends = (grad,) * ctx.addends
        grad, grad_weights = as_rows(grad), None
        if rows is not None:
            grad_weights = (rows.float() * permute(grad, ctx.permutation, PLAIN).values).sum(1)
        grad_rows = permute(grad, ctx.permutation, PLAIN, weights).values
        return None, grad_rows, grad_weights, *of_addends


class _RowWeights(DirectFunction):
    """torch's own gradient of an index would sort, or add with atomics."""

    @staticmethod
    def forward(ctx: Any, permutation: TokenPermutation, probs: Tensor) -> Tensor:
        ctx.permutation = permutation
        return permutation.per_row(probs)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return None, ctx.permutation.per_choice(grad)
