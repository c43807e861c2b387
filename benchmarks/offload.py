#!/usr/bin/env python3
"""What activation offload saves and costs, in step.py's llama8b-layers with eight layers.

Usage: offload.py te_backend|te ROWS.jsonl

It appends to ROWS.jsonl. For te-backend, it also profiles the copies, against plain pinned ones.
"""

import json
import sys

import step
import torch

from te_backend.offload.host_copier import copier_for

FP8_FC1, AUTO = {"fp8_fc1_output": True}, {"offload_auto": True}
ROWS = {  # (offloaded layers, options)
    "te": [(0, {}), (2, {})],
    "te_backend": [(0, {}), (2, {}), (0, AUTO), (0, FP8_FC1 | AUTO)],
}


def measure(backend, layers, options, split=False):
    if backend == "te_backend":
        import megatron_plugin

        megatron_plugin.enable(megatron_plugin.Options(**options))
    fields = {"num_layers": 8, "cpu_offloading": layers > 0, "cpu_offloading_num_layers": layers}
    row = step.measure(backend, "llama8b-layers", "tensorwise", split, fields)
    step.release_memory()
    return {"backend": backend, "layers": layers, "options": options, **row}


def copy_rates(plain, offloaded):
    """GB/s while a copy runs, beside the GEMMs, and what the link gives when nothing else runs."""
    moved = (plain["saved_gib"] - offloaded["saved_gib"]) * 2**30
    copier, rates = copier_for(torch.device("cuda", 0)), {}
    for direction in ("DtoH", "HtoD"):
        milliseconds = sum(ms for name, ms in offloaded["top"] if direction in name)
        alone = copier.bytes_per_second(to_host=direction == "DtoH")
        rates[direction] = [round(moved / milliseconds / 1e6, 1), round(alone / 1e9, 1)]
    return rates


def rows(backend):
    yield (plain := measure(backend, *ROWS[backend][0]))
    yield from (measure(backend, *row) for row in ROWS[backend][1:])
    if backend == "te_backend":
        yield copy_rates(plain, measure(backend, 2, {}, split=True))


def main():
    if len(sys.argv) != 3 or sys.argv[1] not in ROWS:
        sys.exit(__doc__)
    backend, path = sys.argv[1:]
    if backend == "te_backend":
        sys.modules["transformer_engine"] = None  # as on a machine that does not have it
    with step.one_rank(backend), open(path, "a") as file:
        for row in map(json.dumps, rows(backend)):
            print(row, flush=True)
            print(row, file=file, flush=True)


if __name__ == "__main__":
    main()
