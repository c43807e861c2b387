"""The linear core over groups of rows. What it asks for and how it scales are inherited: only the
kernels behind its three GEMMs differ."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from te_backend.layers.core import LinearCall, LinearCore
from te_backend.layers.moe.parameter_stack import ParameterStack
from te_backend.ops.cast import sum_groups
from te_backend.ops.groups import Groups
from te_backend.ops.moe.grouped_gemm import BoundGroupedGemm, grouped_weight_grad, has_kernel
from te_backend.ops.operand import Operand, Request


class GroupedCall(LinearCall):
    def __init__(
        self,
        core: LinearCore,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        training: bool,
        groups: Groups,
    ) -> None:
        self.groups = groups
        self._weights = ParameterStack(weights, core.accumulate_main_grad)
        self._biases = ParameterStack(biases, core.accumulate_main_grad) if biases else None
        bias = self._biases.tensor if self._biases else None
        super().__init__(core, self._weights.tensor, bias, training)

    def _watched_weights(self) -> Sequence[Tensor]:
        return self._weights.members

    def input_request(self, keep_transposed: bool = False) -> Request:
        return super().input_request(keep_transposed).within(self.groups)

    def grad_request(self, needs_input_grad: bool = True) -> Request:
        self._weights.check_unchanged()
        return super().grad_request(needs_input_grad).within(self.groups)

    def rebuild_request(self) -> Request:
        return super().rebuild_request().within(self.groups)

    def bias_grad(self, grad: Operand) -> Tensor | None:
        if self._biases is None or grad.column_sums is None:
            return None
        return self._biases.gradient(partial(sum_groups, grad.column_sums, self.groups))

    def can_fuse(self) -> bool:
        """Whether a caller may run the next two in place of `forward` and `input_grad`. A subclass
        that watches those must see their operands and results."""
        is_plain = type(self) is GroupedCall and self.weight.element_size() == 2
        return is_plain and has_kernel(self.weight, self.groups)

    def forward_gemm(self, x: Operand, token_of_row: Tensor | None) -> BoundGroupedGemm:
        self._input_scaling = x.scaling
        product = self._bound_gemm(transposed=False, bias=self.bias, fast=False)
        return product if token_of_row is None else product._replace(token_of_row=token_of_row)

    def input_grad_gemm(self) -> BoundGroupedGemm:
        return self._bound_gemm(transposed=True, bias=None, fast=False)

    def _bound_gemm(self, *, transposed: bool, bias: Tensor | None, fast: bool) -> Any:
        weights, (_, rows, cols) = self._weight_matrix(transposed), self.weight.shape
        return BoundGroupedGemm(
            weights=weights,
            shape=(rows, cols),
            input_grad=transposed,
            groups=self.groups,
            dtype=self.weight.dtype,
            bias=bias,
            deterministic=self.core.deterministic,
        )

    def _weight_matrix(self, transposed: bool) -> Any:
        if not self.recipe:
            return self._weights.members
        forms = self._fp8_weight(self._weights.members, transposed)
        return forms.transposed if transposed else forms.rowwise

    def _weight_product(self, grad: Operand, x: Operand) -> Tensor | None:
        operands = (grad.matrix_t(), x.matrix_t(), self.groups)
        write = partial(grouped_weight_grad, *operands, deterministic=self.core.deterministic)
        return self._weights.gradient(write, self.core.delayed_grads.submit)
