"""Checksums of 16-bit tensors, which reveal the writes that torch's version counter misses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_tensor
from te_backend.ops.extension import device_stream, kernels, runs_kernels

REFERENCE_CHUNK = 2**20  # The reference works in int64, so it takes a part at a time.


class ChecksumPointers(NamedTuple):
    """The struct in csrc/kernels/api.h."""

    values: int
    sum: int
    size: int


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """For each contiguous tensor, the sum of its elements' bits times a hash of their index, in
    int64. Any change to one element shows, and any other all but surely does."""
    sums = tensors[0].new_zeros(len(tensors), dtype=torch.int64)
    for tensor in tensors:
        check_tensor("a tensor to sum", tensor, tensor.shape, sums, tensor.dtype)
        if tensor.itemsize != 2:
            raise TypeError(f"a checksum is for 16-bit tensors, but this one is {tensor.dtype}")
    if runs_kernels(sums):
        pointers = [
            ChecksumPointers(tensor.data_ptr(), sums.data_ptr() + 8 * index, tensor.numel())
            for index, tensor in enumerate(tensors)
        ]
        kernels().add_checksums(device_stream(sums), pointers)
        return sums
    for tensor, total in zip(tensors, sums, strict=True):
        for index, chunk in enumerate(tensor.detach().view(-1).split(REFERENCE_CHUNK)):
            total += _reference(chunk, index * REFERENCE_CHUNK)
    return sums


def multipliers(start: int, count: int, device: torch.device) -> Tensor:
    """The hashes of `count` indices, which are odd and below 2^32."""
    spread = torch.arange(start + 1, start + 1 + count, device=device) * 0x9E3779B1 & 0xFFFFFFFF
    return spread ^ spread >> 15 | 1


def _reference(chunk: Tensor, start: int) -> Tensor:
    return (chunk.view(torch.uint16).long() * multipliers(start, len(chunk), chunk.device)).sum()
