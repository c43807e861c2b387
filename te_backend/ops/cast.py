"""The amax and FP8 cast of a stored matrix, and the sum that finishes column sums."""

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_float, check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, kernels, queue, runs_kernels
from te_backend.ops.operand import EMPTY, Operand, Request, allocate, amax_sink, write_reference
from te_backend.ops.quantized import Granularity, amax_of


def cast(x: Tensor, request: Request, into: Operand = EMPTY) -> Operand:
    """`x` in the requested forms, all written in one pass. Its plain form is `x` itself."""
    rows, cols = check_matrix("the tensor to cast", x)
    plain, rowwise, transposed, column_sums, scaling = request
    if not (rowwise or transposed or column_sums):
        return Operand(x)
    if not runs_kernels(x):
        return write_reference(x, request, into)
    if plain:
        request = Request(False, rowwise, transposed, column_sums, scaling)
    operand, sink = allocate(x, rows, cols, request, into)
    kernels().cast(queue(x), (DTYPE_CODES[x.dtype], rows, cols), x.data_ptr(), sink)
    return Operand(x, *operand[1:]) if plain else operand


def measure_amax(x: Tensor) -> Tensor:
    """The largest magnitude, as one FP32 element."""
    rows, cols = check_matrix("the tensor to measure", x)
    if not runs_kernels(x):
        return amax_of(x, Granularity.TENSOR)
    amax = torch.zeros(1, dtype=torch.float32, device=x.device)
    kernels().cast(queue(x), (DTYPE_CODES[x.dtype], rows, cols), x.data_ptr(), amax_sink(amax))
    return amax


def sum_rows(partial_sums: Tensor, output: Tensor, accumulate: bool) -> Tensor:
    """Writes or adds to `output` the sum of the rows of an FP32 matrix, in a fixed order."""
    rows, cols = check_matrix("the partial sums", partial_sums)
    check_beside("the partial sums", partial_sums, output, torch.float32)
    check_float("the gradient", output)
    check_tensor("the gradient", output, (cols,), output)
    if not runs_kernels(partial_sums):
        total = partial_sums.sum(0)
        return output.copy_(total + output if accumulate else total)
    shape = (DTYPE_CODES[output.dtype], rows, cols)
    kernels().sum_rows(queue(output), shape, partial_sums.data_ptr(), output.data_ptr(), accumulate)
    return output
