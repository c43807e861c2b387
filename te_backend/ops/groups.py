"""How a matrix's rows divide among groups, such as experts. The division stays on the device.

Plain matrices hold their groups' rows back to back, with any spare rows last. In FP8 forms each
group starts a new tile of 128 rows, so that no scale spans two groups.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import LONGEST_SIDE, check_float
from te_backend.ops.extension import (
    DTYPE_CODES,
    device_stream,
    is_capturing,
    kernels,
    runs_kernels,
    why_reference,
)
from te_backend.ops.memory import new_matrix, new_vector
from te_backend.ops.quantized import BLOCK, Fp8Matrix, Granularity, blocks, padded

MOST_GROUPS = 1024  # their addresses must fit among a kernel's parameters
NO_GROUPS = (0, 0, 0)

Counts = Tensor | Sequence[int]


class Part(NamedTuple):
    group: int
    start: int
    stop: int
    first_tile: int


class Groups:
    """Counts on the host are checked at once. Those on a GPU are checked there, and if they are
    bad no row is read, the GEMMs write NaN, and the next `raise_if_bad_counts` says why."""

    def __init__(self, counts: Counts, rows: int, like: Tensor, tiles: int | None = None) -> None:
        raise_if_bad_counts()
        self.counts = counts = _checked(counts, like)
        self.count = counts.numel() if isinstance(counts, Tensor) else len(counts)
        self.rows, self.device = rows, like.device
        # Each group, and the spare rows, may leave a tile almost empty. GEMMs take tiles in pairs.
        self.tiles = tiles or padded((rows + (BLOCK - 1) * (self.count + 1)) // BLOCK, 2)
        if self.tiles * BLOCK > LONGEST_SIDE:
            raise ValueError(f"{rows} rows are too many; keep them, padded, within {LONGEST_SIDE}")
        self._parts = None if isinstance(counts, Tensor) else list(_divide(counts, rows))
        self.table = NO_GROUPS
        if why_reference(like.get_device()) is None:
            on_device = counts if isinstance(counts, Tensor) else upload(counts, like)
            # The last row is the grouped GEMM's counter of tiles, so use a table on one stream.
            self._spans = new_matrix(like, self.count + self.tiles + 1, 4, torch.int32)
            self.table = (self._spans.data_ptr(), self.count, self.tiles)
            report = _report()[0].data_ptr()
            kernels().plan_groups(
                device_stream(like), on_device.data_ptr(), rows, self.table, report
            )

    @classmethod
    def equal(cls, count: int, rows_each: int, like: Tensor) -> "Groups":
        return cls([rows_each] * count, count * rows_each, like, count * blocks(rows_each))

    def check(self, rows: int, like: Tensor) -> None:
        if rows != self.rows or like.device != self.device:
            raise ValueError(
                f"the groups were made for {self.rows} rows on {self.device}, "
                f"not for {rows} on {like.device}"
            )

    def parts(self) -> list[Part]:
        """The groups that have rows. This waits for the GPU, so only fallbacks call it."""
        if self._parts is None and self.rows:
            assert isinstance(self.counts, Tensor)
            if is_capturing(self.device):
                raise RuntimeError(
                    "a CUDA graph can hold grouped layers only on Hopper, in FP8, BF16 or FP16"
                )
            counts = self.counts.tolist()
            raise_if_bad_counts()
            self._parts = list(_divide(counts, self.rows))
        return self._parts or []

    def used_rows(self) -> int:
        return parts[-1].stop if (parts := self.parts()) else 0

    def is_used(self) -> Tensor:
        """For each row, whether a group has it."""
        total = self.counts.sum() if isinstance(self.counts, Tensor) else sum(self.counts)
        return torch.arange(self.rows, device=self.device) < total


def raise_if_bad_counts() -> None:
    """Raises for bad counts that a GPU has come across by now. It does not wait."""
    if _report.cache_info().currsize and (report := _report()[1])[0]:
        error = _bad_count(*report[1:])
        report[0] = 0
        error.add_note("A GPU found this in an earlier call, whose results are NaN.")
        raise error


def upload(values: Sequence[int], like: Tensor) -> Tensor:
    """Non-negative integers as a tensor on a device. Unlike a copy, a graph can capture this."""
    if why_reference(like.get_device()):
        return torch.tensor(values, dtype=torch.int64, device=like.device)
    table = new_vector(like, len(values), torch.int64)
    kernels().upload_addresses(device_stream(like), values, table.data_ptr())
    return table


def addresses_of(name: str, tensors: Sequence[Tensor], partner: Tensor) -> list[int]:
    """Of one tensor for each group, once they are seen to be alike and on `partner`'s device."""
    first = tensors[0]
    shape, dtype, device = first.shape, first.dtype, partner.device
    for index, tensor in enumerate(tensors):
        is_alike = tensor.shape == shape and tensor.dtype is dtype and tensor.device == device
        if not (is_alike and tensor.is_contiguous()):
            raise ValueError(
                f"{name} {index} is {tensor.dtype} on {tensor.device}, with shape "
                f"{tuple(tensor.shape)} and strides {tensor.stride()}; all must be contiguous, "
                f"{first.dtype} on {partner.device}, with shape {tuple(first.shape)}"
            )
    return [tensor.data_ptr() for tensor in tensors]


def stack_vectors(vectors: Sequence[Tensor]) -> Tensor:
    """`torch.stack` of one vector for each group, in one launch however many there are."""
    first = vectors[0]
    check_float("a parameter", first)
    addresses = addresses_of("parameter", vectors, first)
    if first.dim() != 1 or first.numel() > LONGEST_SIDE:
        raise ValueError(f"the parameters have shape {tuple(first.shape)}; pass vectors")
    if not runs_kernels(first):
        return torch.stack(list(vectors))
    size = first.numel()
    stack = new_matrix(first, len(vectors), size, first.dtype)
    code = DTYPE_CODES[first.dtype]
    kernels().stack_vectors(device_stream(first), code, addresses, size, stack.data_ptr())
    return stack


def windows(
    whole: Fp8Matrix, own: Fp8Matrix, part: Part, transposed: bool
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """One group's bytes and scales: as they lie in a grouped FP8 form, and in a matrix of their
    own. `transposed` says that the groups run along the columns."""
    data, scales, granularity = own.data.view(torch.uint8), own.scale_inv, own.layout.granularity
    axis, start = int(transposed), part.first_tile * BLOCK
    place = whole.data.view(torch.uint8).narrow(axis, start, data.shape[axis])
    if granularity is Granularity.TENSOR:
        scales_place = whole.scale_inv[part.group : part.group + 1]
    elif granularity is Granularity.ROW_BLOCK and not transposed:
        scales_place = whole.scale_inv.narrow(1, start, data.shape[0])
    else:
        axis = axis if granularity is Granularity.TILE else 0
        scales = scales.narrow(axis, 0, blocks(part.stop - part.start))
        scales_place = whole.scale_inv.narrow(axis, part.first_tile, scales.shape[axis])
    return (place, scales_place), (data, scales)


def _checked(counts: Counts, like: Tensor) -> Tensor | list[int]:
    if not isinstance(counts, Tensor):
        counts = torch.tensor(counts, device="cpu")
    if counts.dim() != 1 or not 1 <= counts.numel() <= MOST_GROUPS:
        raise ValueError(
            f"the counts have shape {tuple(counts.shape)}; give one for each group, "
            f"of which there can be 1 to {MOST_GROUPS}"
        )
    if counts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"the counts are {counts.dtype}; convert them to int32 or int64")
    if counts.is_cpu:
        return counts.tolist()
    if counts.device != like.device:
        raise ValueError(f"the counts are on {counts.device}, but the rows are on {like.device}")
    # A copy, since backward may read them after the caller has reused its tensor.
    return counts.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def _divide(counts: Sequence[int], rows: int) -> Iterator[Part]:
    start = tile = 0
    for group, count in enumerate(counts):
        if not 0 <= count <= rows - start:
            raise _bad_count(group, count, rows - start)
        if count:
            yield Part(group, start, start + count, tile)
        start, tile = start + count, tile + blocks(count)


def _bad_count(group: int, count: int, left: int) -> ValueError:
    return ValueError(
        f"group {group} is given {count} rows, where {left} are left; "
        "counts must not be negative, nor add up to more than the input's rows"
    )


@functools.cache
def _report() -> tuple[Tensor, Any]:
    """Host memory that GPUs write to, and a view of it that costs no torch call."""
    memory = torch.zeros(4, dtype=torch.int64, device="cpu", pin_memory=True)
    return memory, (ctypes.c_int64 * 4).from_address(memory.data_ptr())
