"""A checksum for each segment of some tensors, so that a sample of them can be compared cheaply."""

import ctypes
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.checksum import multipliers
from te_backend.ops.copy_on_write import storage_address
from te_backend.ops.extension import device_stream, kernels, runs_kernels
from te_backend.ops.groups import upload
from te_backend.ops.quantized import Fp8Matrix

SEGMENT_BYTES = 8192
REFERENCE_CHUNK = 512 * SEGMENT_BYTES  # The reference works in int64, so it takes a part at a time.


class Report:
    """A flag in host memory that comparisons set, and whose reading costs no torch call."""

    def __init__(self) -> None:
        self.flag = ctypes.c_int32()
        self._pinned: Tensor | None = None

    def address_for_kernels(self) -> int:
        if self._pinned is None:
            self._pinned = torch.tensor(self.flag.value, dtype=torch.int32, device="cpu")
            self._pinned = self._pinned.pin_memory()
            self.flag = ctypes.c_int32.from_address(self._pinned.data_ptr())
        return ctypes.addressof(self.flag)


class Fingerprint:
    """Of contiguous tensors on one device, with as many bytes each. It keeps none of them alive,
    and leaves their copy-on-write marks on."""

    def __init__(self, tensors: Sequence[Tensor], replaced: "Fingerprint | None" = None) -> None:
        """It takes over the memory of the `replaced` one, if that had the same places."""
        first = tensors[0]
        self.segments_each = -(-first.nbytes // SEGMENT_BYTES)
        self.segments = len(tensors) * self.segments_each
        self._addresses, self._bytes = [*map(_address, tensors)], first.nbytes
        self._struct: tuple[int, ...] | None = None  # the one in csrc/kernels/api.h
        if not runs_kernels(first):
            self.sums = _reference(tensors)
            return
        if replaced and (replaced._addresses, replaced._bytes) == (self._addresses, self._bytes):
            self._table: Tensor = replaced._table
            self.sums = replaced.sums
        else:
            self._table = upload(self._addresses, first)
            self.sums = self._table.new_empty(self.segments)
        self._struct = (self._table.data_ptr(), len(tensors), self._bytes, self.sums.data_ptr())
        kernels().take_fingerprint(device_stream(self.sums), self._struct)

    @staticmethod
    def can_be_taken(tensors: Sequence[Tensor]) -> bool:
        size = tensors[0].nbytes
        is_there = size > 0 and not tensors[0].is_meta
        return is_there and all(one.nbytes == size and one.is_contiguous() for one in tensors)

    def starts_at(self, tensor: Tensor) -> bool:
        return _address(tensor) == self._addresses[0]

    def compare(
        self,
        tensors: Sequence[Tensor],
        report: Report,
        sample: tuple[int, int] = (0, 1),
        spoilt: Fp8Matrix | None = None,
    ) -> None:
        """If a segment of the `sample`, which is a first one and a stride, has changed, this sets
        the flag and makes the scales of `spoilt` NaN. The tensors must lie where they did."""
        if self._struct is not None:
            flag, stream = report.address_for_kernels(), device_stream(self.sums)
            kernels().compare_fingerprint(stream, self._struct, *sample, flag, *_scales_of(spoilt))
        elif (_reference(tensors) != self.sums)[sample[0] :: sample[1]].any():
            report.flag.value = 1
            if spoilt is not None:
                spoilt.scale_inv.fill_(torch.nan)


def _address(tensor: Tensor) -> int:
    return storage_address(tensor) + tensor.storage_offset() * tensor.itemsize


def _scales_of(matrix: Fp8Matrix | None) -> tuple[int, int]:
    """Their address and number."""
    if matrix is None:
        return 0, 0
    return matrix.addresses("the matrix", matrix.buffer)[1], math.prod(matrix.layout.scales_shape)


def _reference(tensors: Sequence[Tensor]) -> Tensor:
    factors, sums = multipliers(0, SEGMENT_BYTES // 4, tensors[0].device), []
    for tensor in tensors:
        for chunk in tensor.detach().view(-1).view(torch.uint8).split(REFERENCE_CHUNK):
            words = F.pad(chunk, (0, -len(chunk) % SEGMENT_BYTES)).view(torch.uint32)
            sums.append((words.long().view(-1, len(factors)) * factors).sum(1))
    return torch.cat(sums)
