"""The amax and FP8 cast of stored matrices, and the sums that finish column sums."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_float, check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, device_stream, kernels, runs_kernels
from te_backend.ops.groups import NO_GROUPS, Groups, addresses_of, upload
from te_backend.ops.operand import EMPTY, Operand, Request, allocate, amax_only, write_reference
from te_backend.ops.quantized import Granularity, amax_of, blocks


def cast(x: Tensor, request: Request, into: Operand = EMPTY) -> Operand:
    """`x` in the requested forms, all written in one pass. Its plain form is `x` itself."""
    rows, cols = check_matrix("the tensor to cast", x)
    plain, rowwise, transposed, column_sums, scaling, groups = request
    if not (rowwise or transposed or column_sums):
        return Operand(x)
    if not runs_kernels(x):
        return write_reference(x, request, into)
    if plain:
        request = Request(
            rowwise=rowwise,
            transposed=transposed,
            column_sums=column_sums,
            scaling=scaling,
            groups=groups,
        )
    operand, pointers = allocate(x, rows, cols, request, into)
    kernels().cast(device_stream(x), (DTYPE_CODES[x.dtype], rows, cols), x.data_ptr(), pointers)
    return Operand(x, *operand[1:]) if plain else operand


def cast_stack(matrices: Sequence[Tensor], request: Request, into: Operand = EMPTY) -> Operand:
    """Equal matrices, one below the other and each a group of its own. A vector is one row."""
    first = matrices[0]
    addresses = addresses_of("parameter", matrices, first)
    rows, cols = check_matrix("the tensor to cast", first if first.dim() != 1 else first[None])
    request = request.within(Groups.equal(len(matrices), rows, first))
    rows *= len(matrices)
    if not runs_kernels(first):
        return write_reference(torch.stack(list(matrices)).view(rows, cols), request, into)
    operand, pointers = allocate(first, rows, cols, request, into)
    table, whole = upload(addresses, first), not any(start % 16 for start in addresses)
    shape = (DTYPE_CODES[first.dtype], rows, cols)
    kernels().cast_stack(device_stream(first), shape, table.data_ptr(), whole, pointers)
    return operand


def measure_amax(x: Tensor) -> Tensor:
    """The largest magnitude, as one FP32 element."""
    rows, cols = check_matrix("the tensor to measure", x)
    if not runs_kernels(x):
        return amax_of(x, Granularity.TENSOR)
    amax = torch.zeros(1, dtype=torch.float32, device=x.device)
    kernels().cast(
        device_stream(x), (DTYPE_CODES[x.dtype], rows, cols), x.data_ptr(), amax_only(amax)
    )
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
    kernels().sum_rows(
        device_stream(output),
        shape,
        partial_sums.data_ptr(),
        NO_GROUPS,
        output.data_ptr(),
        accumulate,
    )
    return output


def sum_groups(
    partial_sums: Tensor, groups: Groups, outputs: Sequence[Tensor], accumulate: bool
) -> None:
    """`sum_rows` for each group, whose sums are one row for each of its tiles."""
    first = outputs[0]
    check_float("the gradient", first)
    shape = (groups.tiles, first.numel())
    check_tensor("the partial sums", partial_sums, shape, first, torch.float32)
    groups.check(groups.rows, first)
    addresses = addresses_of("gradient", outputs, first)
    if len(outputs) != groups.count:
        raise ValueError(f"there are {groups.count} counts for {len(outputs)} gradients")
    if runs_kernels(partial_sums):
        table = upload(addresses, first)
        sums = (DTYPE_CODES[first.dtype], *shape), partial_sums.data_ptr()
        kernels().sum_rows(device_stream(first), *sums, groups.table, table.data_ptr(), accumulate)
        return
    if not accumulate:
        torch._foreach_zero_(list(outputs))
    for group, start, stop, tile in groups.parts():
        sum_rows(
            partial_sums[tile : tile + blocks(stop - start)],
            outputs[group].view(-1),
            accumulate=True,
        )
