"""Adds a matrix to the running totals behind its statistics, and compares it with its FP8 form."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, device_stream, kernels, runs_kernels
from te_backend.ops.groups import NO_GROUPS, Groups, Part
from te_backend.ops.quantized import (
    BLOCK,
    E5M2,
    Fp8Matrix,
    Granularity,
    grouped_layout,
    layout_of,
)


class Fp8Reference(NamedTuple):
    """The FP8 form to compare with: the struct of this name in csrc/kernels/api.h."""

    data: int = 0
    scales: int = 0
    pitch: int = 0
    scales_pitch: int = 0
    granularity: Granularity = Granularity.TENSOR
    e5m2: bool = False
    transposed: bool = False


NO_REFERENCE = Fp8Reference()


class StatField(enum.IntEnum):
    """Sums, and from MAX on maxima; so a least value is kept negated. Values that are not finite
    enter only the two totals that name them."""

    FINITE = 0
    NON_FINITE = enum.auto()
    NON_ZERO = enum.auto()
    SUM = enum.auto()
    MAGNITUDES = enum.auto()
    SQUARES = enum.auto()
    UNDERFLOWS = enum.auto()
    OVERFLOWS = enum.auto()
    SQUARE_ERRORS = enum.auto()
    RELATIVE_ERRORS = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    LEAST_MAGNITUDE = enum.auto()
    MAX_SCALE = enum.auto()
    MIN_SCALE = enum.auto()
    FIRST_NON_FINITE = enum.auto()


def empty_totals(count: int, device: torch.device) -> Tensor:
    totals = torch.zeros(count, len(StatField), dtype=torch.float64, device=device)
    totals[:, StatField.MAX :] = -torch.inf
    return totals


def accumulate_stats(
    x: Tensor,
    totals: Tensor,
    moment: int = 0,
    fp8: Fp8Matrix | None = None,
    transposed: bool = False,
    groups: Groups | None = None,
) -> None:
    """`moment` dates a value that is not finite. With `groups`, spare rows are not read."""
    rows, cols = check_matrix("the tensor to measure", x)
    check_tensor("the totals", totals, (len(StatField),), x, torch.float64)
    if groups is not None:
        groups.check(rows, x)
    reference = NO_REFERENCE if fp8 is None else _describe(fp8, transposed, x, groups)
    if runs_kernels(x):
        shape, table = (DTYPE_CODES[x.dtype], rows, cols), groups.table if groups else NO_GROUPS
        kernels().accumulate_stats(
            device_stream(x), shape, x.data_ptr(), table, reference, moment, totals.data_ptr()
        )
    elif x.numel():
        for part in groups.parts() if groups else [Part(0, 0, rows, 0)]:
            _reference(x[part.start : part.stop].float(), totals, moment, fp8, transposed, part)


def _describe(fp8: Fp8Matrix, transposed: bool, x: Tensor, groups: Groups | None) -> Fp8Reference:
    layout = fp8.layout
    kind = layout.dtype, layout.granularity
    if groups is None:
        fitting = layout_of(*(x.t() if transposed else x).shape, *kind)
    else:
        fitting = grouped_layout(groups.count, groups.tiles, x.shape[1], *kind, transposed)
    if layout != fitting:
        raise ValueError("the FP8 form was made from a tensor of another shape")
    data, scales = fp8.addresses("the FP8 form", x)
    return Fp8Reference(
        data=data,
        scales=scales,
        pitch=layout.padded_shape[1],
        scales_pitch=layout.scales_shape[-1],
        granularity=layout.granularity,
        e5m2=layout.dtype is E5M2,
        transposed=transposed,
    )


def _reference(
    x: Tensor, totals: Tensor, moment: int, fp8: Fp8Matrix | None, transposed: bool, part: Part
) -> None:
    finite = x.isfinite()
    rounded = finite & (x != 0)
    values = x.where(finite, 0).double()
    found = {
        StatField.FINITE: finite,
        StatField.NON_FINITE: ~finite,
        StatField.NON_ZERO: rounded,
        StatField.SUM: values,
        StatField.MAGNITUDES: values.abs(),
        StatField.SQUARES: values.square(),
        StatField.MAX: values.where(finite, -torch.inf),
        StatField.MIN: -values.where(finite, torch.inf),
        StatField.LEAST_MAGNITUDE: -values.abs().where(rounded, torch.inf),
        StatField.FIRST_NON_FINITE: values.new_full((), -torch.inf).where(finite.all(), -moment),
    }
    if fp8 is not None:
        stored, scales = _stored(fp8, transposed, part, x.shape[1])
        errors = (stored * scales - x).where(rounded, 0).double()
        largest = torch.finfo(fp8.layout.dtype).max * (1 + 2**-20)  # a scale's own rounding is none
        found |= {
            StatField.UNDERFLOWS: rounded & (stored == 0),
            StatField.OVERFLOWS: rounded & (x.abs() > largest * scales),
            StatField.SQUARE_ERRORS: errors.square(),
            StatField.RELATIVE_ERRORS: (errors / values).abs().where(rounded, 0),
            StatField.MAX_SCALE: scales,
            StatField.MIN_SCALE: -scales,
        }
    for total, terms in found.items():
        old = totals[total]
        totals[total] = old + terms.sum() if total < StatField.MAX else old.maximum(terms.max())


def _stored(fp8: Fp8Matrix, transposed: bool, part: Part, cols: int) -> tuple[Tensor, Tensor]:
    """Each element's FP8 value and scale, for one group's rows."""
    device, granularity = fp8.buffer.device, fp8.layout.granularity
    i = torch.arange(part.stop - part.start, device=device)[:, None] + part.first_tile * BLOCK
    j = torch.arange(cols, device=device)
    i, j = (j, i) if transposed else (i, j)
    stored = fp8.data.view(torch.uint8)[i, j].view(fp8.layout.dtype).float()
    if granularity is Granularity.TENSOR:
        return stored, fp8.scale_inv[part.group]
    by_row = granularity is Granularity.ROW_BLOCK
    return stored, fp8.scale_inv[(j // BLOCK, i) if by_row else (i // BLOCK, j // BLOCK)]
