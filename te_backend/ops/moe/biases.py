"""The biases that follow the experts' second GEMM, each times its row's routing weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, device_stream, kernels, runs_kernels
from te_backend.ops.groups import NO_GROUPS, Groups
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import PLAIN, Operand, Request, allocate, write_reference
from te_backend.ops.quantized import blocks

BiasPointers = tuple[int, int, tuple[int, int, int]]
NO_BIASES: BiasPointers = (0, 0, NO_GROUPS)


class RowBiases(NamedTuple):
    values: Tensor  # [groups, cols]
    weights: Tensor  # FP32 [rows]
    groups: Groups

    def pointers(self, like: Tensor, rows: int) -> BiasPointers:
        """Once they are seen to fit `rows` rows like those of `like`."""
        self.groups.check(rows, like)
        check_tensor("the biases", self.values, (self.groups.count, like.shape[1]), like)
        check_tensor("the rows' weights", self.weights, (rows,), like, torch.float32)
        return self.values.data_ptr(), self.weights.data_ptr(), self.groups.table

    def of_each_row(self) -> Tensor:
        """In FP32, and zero for the spare rows."""
        biases = self.weights.new_zeros(len(self.weights), self.values.shape[1])
        for part in self.groups.parts():
            biases[part.start : part.stop] = self.values[part.group]
        return biases


class BiasGrads(NamedTuple):
    rows: Operand
    bias_sums: Tensor  # `sum_groups` finishes them
    weights: Tensor


def add_biases(x: Tensor, biases: RowBiases) -> Tensor:
    """Summed in FP32, and rounded once."""
    rows, cols = check_matrix("the experts' output", x)
    bias_pointers, request = biases.pointers(x, rows), PLAIN.within(biases.groups)
    if not runs_kernels(x):
        values = x + biases.of_each_row() * biases.weights[:, None]
        return write_reference(values.to(x.dtype), request).values
    output, pointers = allocate(x, rows, cols, request)
    shape = (DTYPE_CODES[x.dtype], rows, cols)
    kernels().add_biases(device_stream(x), shape, x.data_ptr(), bias_pointers, pointers)
    return output.values


def biases_backward(
    grad: Tensor, biases: RowBiases, request: Request, permutation: TokenPermutation | None = None
) -> BiasGrads:
    """In one pass. With a `permutation`, `grad` is that of the tokens, and is gathered as well."""
    count, cols = check_matrix("the experts' output gradient", grad)
    groups, sources = biases.groups, None
    if permutation is not None:
        sources = permutation.token_of_row
        permutation.check(count, sources.numel(), grad)
    rows = count if sources is None else sources.numel()
    bias_pointers = biases.pointers(grad, rows)
    request, sums_request = request.within(groups), Request(column_sums=True, groups=groups)
    if not (runs_kernels(grad) and rows):
        values = grad if sources is None else grad[sources]
        grad_rows = write_reference(values, request)
        terms = write_reference((values * biases.weights[:, None]).to(grad.dtype), sums_request)
        grad_weights = (values * biases.of_each_row()).sum(1)
        grad_weights[groups.used_rows() :] = 0
    else:
        grad_rows, pointers = allocate(grad, rows, cols, request)
        terms, term_pointers = allocate(grad, rows, cols, sums_request)
        sums = biases.weights.new_empty(blocks(cols), rows)
        kernels().biases_backward(
            device_stream(grad),
            (DTYPE_CODES[grad.dtype], rows, cols),
            grad.data_ptr(),
            address(sources),
            bias_pointers,
            sums.data_ptr(),
            pointers,
            term_pointers,
        )
        grad_weights = sums.sum(0)
    assert terms.column_sums is not None
    return BiasGrads(grad_rows, terms.column_sums, grad_weights)
