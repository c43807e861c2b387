"""Soft-capping as a graph of cuDNN's pointwise operations on the scores.

cuDNN turns its own masks off beside such a graph, so this one also applies the band. It knows a
band by the form of its comparisons, and misreads other forms, so they are those of its own masks.
"""

from collections.abc import Callable
from typing import Any

import torch

Scalar = Callable[[str, float, torch.dtype], Any]


class SoftCap:
    """The scores arrive already divided by the cap.

    A query in row i sees the keys from `i + first` to `i + last`, where None is no limit.
    """

    def __init__(
        self, types: Any, scalar: Scalar, cap: float, first: int | None, last: int | None
    ) -> None:
        """`types` are the frontend's data types, and `scalar` makes a named constant."""
        self._types, self._cap = types, scalar("cap", cap, torch.float32)
        self._has_last = last is not None
        self._last = scalar("last", last, torch.int32) if last else None
        self._reach = None if first is None else scalar("reach", 1 - first, torch.float32)
        is_banded = first is not None or last is not None
        self._hidden = scalar("hidden", -torch.inf, torch.float32) if is_banded else None
        self._uncapped: Any = None

    def forward(self, graph: Any, scores: Any) -> Any:
        self._uncapped, types = scores, self._types
        scores = graph.mul(a=graph.tanh(input=scores), b=self._cap)
        if self._has_last:  # row + last >= column
            row, column = self._indices(graph, scores)
            if self._last is not None:
                row = graph.add(a=row, b=self._last, compute_data_type=types.INT32)
                row.set_data_type(types.INT32)
            is_seen = graph.cmp_ge(input=row, comparison=column, compute_data_type=types.BOOLEAN)
            scores = self._hide(graph, scores, is_seen)
        if self._reach is not None:  # column + reach > row
            row, column = self._indices(graph, scores)
            column = graph.add(a=column, b=self._reach, compute_data_type=types.FLOAT)
            is_seen = graph.cmp_gt(input=column, comparison=row, compute_data_type=types.BOOLEAN)
            scores = self._hide(graph, scores, is_seen)
        return scores

    def backward(self, graph: Any, grad: Any) -> Any:
        """It follows `forward`, which cuDNN runs again for the backward pass."""
        return graph.tanh_backward(loss=graph.mul(a=grad, b=self._cap), input=self._uncapped)

    def _indices(self, graph: Any, scores: Any) -> list[Any]:
        indices = (graph.gen_index(input=scores, axis=axis) for axis in (2, 3))
        return [index.set_data_type(self._types.INT32) for index in indices]

    def _hide(self, graph: Any, scores: Any, is_seen: Any) -> Any:
        is_seen.set_data_type(self._types.BOOLEAN)
        return graph.binary_select(input0=scores, input1=self._hidden, mask=is_seen)
