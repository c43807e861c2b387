"""What a kernel is asked to write, and what it wrote.

Every op that produces a GEMM's operand takes a `Request` and returns an `Operand`. So a norm or an
activation writes FP8 directly, in the layouts that the next GEMMs read.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_tensor
from te_backend.ops.groups import NO_GROUPS, Groups, windows
from te_backend.ops.memory import new_matrix, new_vector
from te_backend.ops.quantized import (
    E5M2,
    Fp8Layout,
    Fp8Matrix,
    FreshFp8,
    Granularity,
    amax_of,
    blocks,
    empty_fp8,
    grouped_layout,
    layout_of,
    quantize,
)


class OutputPointers(NamedTuple):
    """Where a kernel writes its result: the struct of this name in csrc/kernels/api.h.

    An address of 0 leaves that form out.
    """

    plain: int = 0
    rowwise: int = 0
    rowwise_scales: int = 0
    transposed: int = 0
    transposed_scales: int = 0
    column_sums: int = 0
    expected_amax: int = 0
    measured_amax: int = 0
    recorded_amax: int = 0
    granularity: Granularity = Granularity.TENSOR
    e5m2: bool = False
    measure: bool = False
    groups: tuple[int, int, int] = NO_GROUPS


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
        dtype, granularity, measure, expected, own, record = self
        if measured is own and record is None and not measure:
            return self
        return Scaling(dtype, granularity, measure=False, expected=expected, measured=measured)

    def of_group(self, group: int) -> "Scaling":
        """Where rows are grouped, each tensor here has an element for each group."""
        state = (None if amax is None else amax[group : group + 1] for amax in self[3:])
        return Scaling(self.dtype, self.granularity, self.measure, *state)


class Request(NamedTuple):
    plain: bool = False  # in the input's dtype
    rowwise: bool = False  # in FP8
    transposed: bool = False  # in FP8
    column_sums: bool = False  # for a bias gradient; `sum_rows` finishes them
    scaling: Scaling | None = None
    groups: Groups | None = None  # their spare rows are not read, and are written as zeros

    @staticmethod
    def one_layout(
        scaling: Scaling | None, transposed: bool, groups: Groups | None = None
    ) -> "Request":
        return Request(
            rowwise=not transposed, transposed=transposed, scaling=scaling, groups=groups
        )

    def within(self, groups: Groups | None) -> "Request":
        return Request(*self[:-1], groups)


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
NOWHERE = OutputPointers()


def allocate(
    like: Tensor, rows: int, cols: int, request: Request, into: Operand = EMPTY
) -> tuple[Operand, OutputPointers]:
    """Memory for the requested forms, apart from those that `into` brings, and its addresses."""
    if request is NOTHING:
        return EMPTY, NOWHERE
    wants_plain, wants_rowwise, wants_transposed, wants_sums, scaling, groups = request
    plain = sums = rowwise = transposed = None
    plain_at = sums_at = rowwise_at = rowwise_scales = transposed_at = transposed_scales = 0
    if groups is None:
        table, tiles, tensors = NO_GROUPS, blocks(rows), 1
    else:
        groups.check(rows, like)
        table, tiles, tensors = groups.table, groups.tiles, groups.count
    if wants_plain:
        if (plain := into.plain) is None:
            plain = new_matrix(like, rows, cols, like.dtype)
        else:
            check_tensor("the output", plain, (rows, cols), like)
        plain_at = plain.data_ptr()
    if wants_sums:
        sums = new_matrix(like, tiles, cols, torch.float32)
        sums_at = sums.data_ptr()
    if scaling is None or not (wants_rowwise or wants_transposed):
        pointers = OutputPointers(plain_at, column_sums=sums_at, groups=table)
        return Operand(plain, None, None, sums), pointers

    dtype, granularity, measure, expected, measured, record = scaling
    amax_count = tiles * blocks(cols) if granularity is Granularity.TILE else tensors
    expected_at = 0 if expected is None else _amax_address(expected, amax_count, like)
    measured_at = 0 if measured is None else _amax_address(measured, amax_count, like)
    record_at = 0 if record is None else _amax_address(record, amax_count, like)
    if granularity is Granularity.ROW_BLOCK:
        measure = False
    elif measure:
        measured = new_vector(like, amax_count, torch.float32)
        measured_at = measured.data_ptr()
    elif expected is None and measured is None:
        raise ValueError("a cast that does not measure needs an expected or a measured amax")
    by_row, by_column = _layouts(
        rows, cols, dtype, granularity, None if groups is None else (tensors, tiles)
    )
    if wants_rowwise:
        rowwise = _fp8_form(like, by_row, into.rowwise)
        rowwise_at = rowwise.buffer.data_ptr()
        rowwise_scales = rowwise_at + by_row.scales_offset
    if wants_transposed:
        transposed = _fp8_form(like, by_column, into.transposed)
        transposed_at = transposed.buffer.data_ptr()
        transposed_scales = transposed_at + by_column.scales_offset
    pointers = OutputPointers(
        plain_at,
        rowwise_at,
        rowwise_scales,
        transposed_at,
        transposed_scales,
        sums_at,
        expected_at,
        measured_at,
        record_at,
        granularity,
        e5m2=dtype is E5M2,
        measure=measure,
        groups=table,
    )
    return Operand(plain, rowwise, transposed, sums, scaling.repeated(measured)), pointers


def _amax_address(amax: Tensor, count: int, like: Tensor) -> int:
    check_tensor("the scaling state", amax, (count,), like, torch.float32)
    return amax.data_ptr()


def amax_only(amax: Tensor) -> OutputPointers:
    """Makes a kernel write nothing, and only raise `amax`."""
    return OutputPointers(recorded_amax=amax.data_ptr())


def write_reference(values: Tensor, request: Request, into: Operand = EMPTY) -> Operand:
    """What a kernel with this result would write."""
    if request.groups is not None:
        return _write_groups(values, request, request.groups, into)
    plain = values if request.plain else None
    sums = values.sum(0, keepdim=True, dtype=torch.float32) if request.column_sums else None
    scaling = request.scaling
    if scaling is None or not (request.rowwise or request.transposed):
        return Operand(plain, None, None, sums)

    amax = measured = None
    if scaling.granularity is Granularity.TENSOR:
        measured = amax_of(values, scaling.granularity)
        if scaling.record is not None:
            torch.maximum(scaling.record, measured, out=scaling.record)
        if not scaling.measure:
            measured = scaling.measured
        amax = torch.zeros(1, device=values.device) if measured is None else measured
        if scaling.expected is not None:
            amax = torch.where(scaling.expected > 0, scaling.expected, amax)

    rows, cols = values.shape
    by_row, by_column = _layouts(rows, cols, scaling.dtype, scaling.granularity, None)
    rowwise = _fp8_form(values, by_row, into.rowwise) if request.rowwise else None
    transposed = _fp8_form(values, by_column, into.transposed) if request.transposed else None
    if amax is not None and rowwise is not None and transposed is not None:
        quantize(values, amax, rowwise)  # With one scale, both forms hold the same bytes.
        transposed.data.copy_(rowwise.data.t())
        transposed.scale_inv.copy_(rowwise.scale_inv)
    else:
        for form, matrix in ((rowwise, values), (transposed, values.t())):
            if form is not None:
                own = amax_of(matrix, scaling.granularity) if amax is None else amax
                quantize(matrix, own, form)
    return Operand(plain, rowwise, transposed, sums, scaling.repeated(measured))


def _write_groups(values: Tensor, request: Request, groups: Groups, into: Operand) -> Operand:
    operand, _ = allocate(values, len(values), values.shape[1], request, into)
    forms = (operand.rowwise, operand.transposed)
    measured = operand.scaling and operand.scaling.measured
    for memory in (operand.plain, operand.column_sums, *(form and form.buffer for form in forms)):
        if memory is not None:
            memory.zero_()
    for part in groups.parts():
        rows, scaling = values[part.start : part.stop], request.scaling
        scaling = scaling and scaling.of_group(part.group)
        own = write_reference(rows, request._replace(scaling=scaling, groups=None))
        if operand.plain is not None:
            operand.plain[part.start : part.stop] = rows
        if operand.column_sums is not None and own.column_sums is not None:
            operand.column_sums[part.first_tile : part.first_tile + 1] = own.column_sums
        if measured is not None and own.scaling and own.scaling.measured is not None:
            measured[part.group] = own.scaling.measured[0]
        for transposed, whole, matrix in zip((False, True), forms, own[1:3], strict=True):
            if whole is not None and matrix is not None:
                for target, source in zip(*windows(whole, matrix, part, transposed), strict=True):
                    target.copy_(source)
    return operand


@functools.lru_cache(maxsize=8192)
def _layouts(
    rows: int,
    cols: int,
    dtype: torch.dtype,
    granularity: Granularity,
    groups_and_tiles: tuple[int, int] | None,
) -> tuple[Fp8Layout, Fp8Layout]:
    """Of the rowwise form, and of the transposed one."""
    kind = dtype, granularity
    if groups_and_tiles is None:
        return layout_of(rows, cols, *kind), layout_of(cols, rows, *kind)
    grouped = functools.partial(grouped_layout, *groups_and_tiles, cols, *kind)
    return grouped(transposed=False), grouped(transposed=True)


def _fp8_form(like: Tensor, layout: Fp8Layout, reused: Fp8Matrix | None) -> Fp8Matrix:
    if reused is None and layout.granularity is not Granularity.TILE:
        return FreshFp8(new_vector(like, layout.size, torch.uint8), layout)
    if reused is None:
        return empty_fp8(layout, like.device)
    if reused.layout != layout:
        raise ValueError("the FP8 output was made for another shape or recipe")
    reused.addresses("the FP8 output", like)
    return reused
