"""What a kernel is asked to write, and what it wrote.

Every op that produces a GEMM's operand takes a `Request` and returns an `Operand`. So a norm or an
activation writes FP8 directly, in the layouts that the next GEMMs read.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_tensor
from te_backend.ops.extension import address
from te_backend.ops.quantized import (
    E5M2,
    Fp8Matrix,
    Granularity,
    amax_of,
    blocks,
    padded,
    quantize,
    scales_shape,
)

type Sink = tuple[int, ...]


class Scaling(NamedTuple):
    """How a cast finds its scale: from `expected` where that is positive, else from an amax that
    is `measured` already or that it must `measure`. 1 x 128 blocks always measure their own."""

    dtype: torch.dtype
    granularity: Granularity = Granularity.TENSOR
    measure: bool = True
    expected: Tensor | None = None
    measured: Tensor | None = None
    record: Tensor | None = None  # raised to the tensor's amax

    def repeated(self, measured: Tensor | None) -> "Scaling":
        """The scaling that gives the same bytes once more, without measuring or recording."""
        return Scaling(self.dtype, self.granularity, False, self.expected, measured)


class Request(NamedTuple):
    plain: bool = False  # in the input's dtype
    rowwise: bool = False  # in FP8
    transposed: bool = False  # in FP8
    column_sums: bool = False  # for a bias gradient; `sum_rows` finishes them
    scaling: Scaling | None = None


PLAIN = Request(plain=True)
NOTHING = Request()


class Operand(NamedTuple):
    plain: Tensor | None = None
    rowwise: Fp8Matrix | None = None
    transposed: Fp8Matrix | None = None
    column_sums: Tensor | None = None
    scaling: Scaling | None = None  # reproduces these bytes

    @property
    def values(self) -> Tensor:
        assert self.plain is not None
        return self.plain

    def matrix(self) -> Tensor | Fp8Matrix:
        return self.rowwise or self.values

    def matrix_t(self) -> Tensor | Fp8Matrix:
        return self.transposed or self.values.t()


EMPTY = Operand()


def allocate(
    like: Tensor, rows: int, cols: int, request: Request, into: Operand = EMPTY
) -> tuple[Operand, Sink]:
    """Memory for the requested forms, apart from those that `into` brings, and its addresses."""
    device = like.device
    plain, rowwise, transposed, sums, _ = into
    if into is not EMPTY:
        _check_reusable(into, like, rows, cols, request)
    if request.plain and plain is None:
        plain = torch.empty(rows, cols, dtype=like.dtype, device=device)
    if request.column_sums:
        sums = torch.empty(blocks(rows), cols, dtype=torch.float32, device=device)
    scaling = request.scaling
    if scaling is None or not (request.rowwise or request.transposed):
        sink = (address(plain), 0, 0, 0, 0, address(sums), 0, 0, 0, 0, False, False)
        return Operand(plain, None, None, sums), sink

    dtype, granularity, measure, expected, measured, record = scaling
    amax_count = blocks(rows) * blocks(cols) if granularity is Granularity.TILE else 1
    for amax in (expected, measured, record):
        check_tensor("the scaling state", amax, (amax_count,), like, torch.float32)
    measure = measure and granularity is not Granularity.ROW_BLOCK
    if measure:
        measured = torch.empty(amax_count, dtype=torch.float32, device=device)
    elif granularity is not Granularity.ROW_BLOCK and expected is None and measured is None:
        raise ValueError("a cast that does not measure needs an expected or a measured amax")
    if request.rowwise and rowwise is None:
        rowwise = _empty_fp8(rows, cols, scaling, device, None)
    if request.transposed and transposed is None:
        shares_scale = rowwise if granularity is Granularity.TENSOR else None
        transposed = _empty_fp8(cols, rows, scaling, device, shares_scale)
    sink = (
        address(plain),
        *_addresses(rowwise),
        *_addresses(transposed),
        address(sums),
        address(expected),
        address(measured),
        address(record),
        granularity,
        dtype is E5M2,
        measure,
    )
    return Operand(plain, rowwise, transposed, sums, scaling.repeated(measured)), sink


def write_reference(values: Tensor, request: Request, into: Operand = EMPTY) -> Operand:
    """What a kernel with this result would write."""
    plain = values if request.plain else None
    sums = values.sum(0, keepdim=True, dtype=torch.float32) if request.column_sums else None
    scaling = request.scaling
    if scaling is None or not (request.rowwise or request.transposed):
        return Operand(plain, None, None, sums)

    dtype, granularity = scaling.dtype, scaling.granularity
    measured = None
    if granularity is Granularity.TENSOR:
        measured = amax_of(values, granularity)
        if scaling.record is not None:
            torch.maximum(scaling.record, measured, out=scaling.record)
        if not scaling.measure:
            measured = scaling.measured
        amax = torch.zeros(1, device=values.device) if measured is None else measured
        if scaling.expected is not None:
            amax = torch.where(scaling.expected > 0, scaling.expected, amax)

    def cast_of(matrix: Tensor) -> Fp8Matrix:
        per_tensor = granularity is Granularity.TENSOR
        own_amax = amax if per_tensor else amax_of(matrix, granularity)
        return quantize(matrix, own_amax, dtype, granularity)

    rowwise = _fill(into.rowwise, cast_of(values)) if request.rowwise else None
    transposed = _fill(into.transposed, cast_of(values.t())) if request.transposed else None
    return Operand(plain, rowwise, transposed, sums, scaling.repeated(measured))


def check_fp8(name: str, matrix: Fp8Matrix, partner: Tensor, dtype: torch.dtype) -> None:
    data, scale_inv, rows, cols, granularity = matrix
    check_tensor(name, data, (padded(rows), padded(cols)), partner, dtype)
    check_tensor(name, scale_inv, scales_shape(granularity, rows, cols), partner, torch.float32)


def _fill(reused: Fp8Matrix | None, made: Fp8Matrix) -> Fp8Matrix:
    if reused is None:
        return made
    reused.data.copy_(made.data)
    reused.scale_inv.copy_(made.scale_inv)
    return reused


def _check_reusable(into: Operand, like: Tensor, rows: int, cols: int, request: Request) -> None:
    check_tensor("the output", into.plain, (rows, cols), like)
    for matrix, shape in ((into.rowwise, (rows, cols)), (into.transposed, (cols, rows))):
        if matrix is not None:
            if request.scaling is None or matrix[2:] != (*shape, request.scaling.granularity):
                raise ValueError("the FP8 output was made for another shape or recipe")
            check_fp8("the FP8 output", matrix, like, request.scaling.dtype)


def _empty_fp8(
    rows: int, cols: int, scaling: Scaling, device: torch.device, shares_scale: Fp8Matrix | None
) -> Fp8Matrix:
    granularity = scaling.granularity
    data = torch.empty(padded(rows), padded(cols), dtype=scaling.dtype, device=device)
    if shares_scale is not None:
        return Fp8Matrix(data, shares_scale.scale_inv, rows, cols, granularity)
    # No kernel writes the padding of a tile's scales.
    make = torch.ones if granularity is Granularity.TILE else torch.empty
    scale_inv = make(scales_shape(granularity, rows, cols), dtype=torch.float32, device=device)
    return Fp8Matrix(data, scale_inv, rows, cols, granularity)


def _addresses(matrix: Fp8Matrix | None) -> tuple[int, int]:
    return (0, 0) if matrix is None else (matrix.data.data_ptr(), matrix.scale_inv.data_ptr())
