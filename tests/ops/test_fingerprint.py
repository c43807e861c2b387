import random

import numpy as np
import pytest
import torch

from te_backend.ops.cast import cast
from te_backend.ops.fingerprint import SEGMENT_BYTES, Fingerprint, Report
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity


def tensors_of(device, count, size, offset):
    generator = torch.Generator().manual_seed(size)
    memory = torch.randint(256, (count, offset + size), dtype=torch.uint8, generator=generator)
    return [row.to(device, copy=True)[offset:] for row in memory]


def differs(fingerprint, tensors, sample=(0, 1), spoilt=None):
    fingerprint.compare(tensors, report := Report(), sample, spoilt)
    tensors[0].cpu()  # This waits for the device.
    return bool(report.flag.value)


@pytest.mark.parametrize("size", [1, 7, SEGMENT_BYTES, 3 * SEGMENT_BYTES + 18])
@pytest.mark.parametrize("offset", [0, 1, 2])
def test_each_segment_sums_its_words_times_their_hashes(device, size, offset):
    tensors, wanted = tensors_of(device, 3, size, offset), []
    for data in (tensor.cpu().numpy().tobytes() for tensor in tensors):
        for start in range(0, size, SEGMENT_BYTES):
            words = np.frombuffer(data[start:][:SEGMENT_BYTES].ljust(SEGMENT_BYTES, b"\0"), "<u4")
            spread = np.arange(1, len(words) + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
            wanted.append((words.astype(np.uint64) * (spread ^ spread >> 15 | 1)).sum())
    assert Fingerprint(tensors).sums.cpu().numpy().view(np.uint64).tolist() == wanted


def test_one_flipped_bit_shows_in_just_the_sample_that_has_its_segment(device):
    dice, size = random.Random(0), 4 * SEGMENT_BYTES + 100
    tensors = tensors_of(device, 3, size, 0)
    fingerprint = Fingerprint(tensors)
    for _ in range(20):
        index, place, bit = dice.randrange(3), dice.randrange(size), 1 << dice.randrange(8)
        tensors[index][place] ^= bit
        found = [first for first in range(4) if differs(fingerprint, tensors, (first, 4))]
        assert found == [(5 * index + place // SEGMENT_BYTES) % 4]
        tensors[index][place] ^= bit
        assert not differs(fingerprint, tensors)


@pytest.mark.parametrize("granularity", [Granularity.TENSOR, Granularity.TILE])
def test_a_difference_spoils_the_scales_and_nothing_else(device, granularity):
    weight = torch.randn(640, 1024, device=device)
    copy = cast(weight, Request(rowwise=True, scaling=Scaling(E4M3, granularity))).rowwise
    fingerprint, data = Fingerprint([weight]), copy.data.view(torch.uint8).clone()
    assert not differs(fingerprint, [weight], spoilt=copy) and copy.dequantize().isfinite().all()
    assert differs(fingerprint, [weight.neg_()], spoilt=copy) and copy.scale_inv.isnan().all()
    assert torch.equal(copy.data.view(torch.uint8), data)
