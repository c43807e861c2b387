import itertools

import torch

# name: (counts, spare rows)
COUNTS = {
    "ragged": ([1, 31, 33, 130], 0),
    "zeros-around": ([0, 5, 0], 3),
    "all-spare": ([0, 0], 140),
    "no-rows": ([0, 0, 0], 0),
    "whole-tiles": ([128, 0, 384, 17, 256], 129),
}


def spans(counts):
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]


def grouped_rows(counts, spare, cols, device, dtype=torch.bfloat16):
    """Groups and blocks differ in size of values, so a wrong scale shows. Spare rows are NaN."""
    parts = [
        torch.randn(count, cols) * 4.0 ** (index % 3 - 1) for index, count in enumerate(counts)
    ]
    x = torch.cat([*parts, torch.full((spare, cols), torch.nan)])
    x *= 2 ** (torch.arange(len(x))[:, None] // 50 % 2 + torch.arange(cols) // 128 % 3)
    return x.to(device, dtype)


def poison_free_memory(device):
    """So that an element which no kernel writes is NaN in every dtype."""
    if device == "cuda":
        sizes = [2**power for power in range(9, 24) for _ in range(3)]
        del [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes][:]
