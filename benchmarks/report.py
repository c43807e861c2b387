#!/usr/bin/env python3
"""The time and memory that `te-backend report` takes on a made-up log of the default statistics.

Usage: report.py [--layers 100] [--steps 10000] [--keep DIR]

A log of that size takes 0.5 GB, in a temporary folder unless --keep names one.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from megatron_plugin.debug.log import Log

KINDS = (
    "self_attention.linear_qkv",
    "self_attention.linear_proj",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
)
TENSORS = ("activation", "weight", "gradient")
HEALTHY = {  # for each of TENSORS
    "underflows%": (0.1, 0.01, 0.3),
    "overflows%": (0.001, 0.001, 0.001),
    "relative_error%": (2.2, 2.2, 4.5),
    "mse": (1e-3, 1e-7, 1e-14),
    "scale_inv_min": (1e-2, 2e-4, 1e-9),
    "scale_inv_max": (1.2e-2, 2.4e-4, 1.2e-9),
}
OUTLIER = (400, 1, 30, 1e3, 1e3, 1e3)  # what it multiplies each of HEALTHY by


def write_log(folder, layers, steps):
    """One layer's activation has an outlier, in one step."""
    names = [f"decoder.layers.{index // 4}.{KINDS[index % 4]}" for index in range(layers)]
    log, random = Log(folder, dict.fromkeys(names, "delayed")), np.random.default_rng(0)
    # A template, since json.dumps of rounded values would take longer than the report does.
    numbers = ",".join(f'"{name}":{{:.9g}}' for name in HEALTHY)
    tensors = ",".join(f'"{tensor}":{{{{{numbers}}}}}' for tensor in TENSORS)
    line = '{{"step":{},"layer":"{}",' + tensors + "}}\n"
    healthy = np.array(list(HEALTHY.values())).T
    with log.path.open("a") as file:
        for step in range(1, steps + 1):
            values = healthy * random.lognormal(0, 0.03, (layers, *healthy.shape))
            if step == steps * 2 // 3:
                values[layers // 3, 0] *= OUTLIER
            for name, row in zip(names, values.reshape(layers, -1).tolist(), strict=True):
                file.write(line.format(step, name, *row))
    return log.path


def measure(folder, layers, steps):
    log = write_log(folder, layers, steps)
    start = time.perf_counter()
    command = [sys.executable, "-m", "megatron_plugin", "report", folder]
    subprocess.run(command, check=True, stdout=sys.stderr)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "layers": layers,
        "steps": steps,
        "log_mib": round(log.stat().st_size / 2**20),
        "seconds": round(seconds, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_rss_mib": round(usage.ru_maxrss / 2**10),
        "page_kib": round((folder / "report.html").stat().st_size / 2**10),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(measure(flags.keep or Path(temporary), flags.layers, flags.steps)))
