#!/usr/bin/env python3
"""Trains a 24M-parameter model on Python's standard library in BF16 and in each FP8 recipe.

Usage: convergence.py CURVES.json [Megatron flags]

The runs share one GPU. All start from one seed, apart from a second BF16 run that shows the noise.
TE_BACKEND_CONFIG applies to the runs that have no options of their own.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import demo
from compare import OPTIONS

SIZE = """
    --num-layers 8 --hidden-size 512 --ffn-hidden-size 1536 --num-attention-heads 8
    --seq-length 128 --max-position-embeddings 128 --micro-batch-size 64 --num-workers 1
    --train-iters 1500 --log-interval 25 --lr 1.5e-4 --min-lr 1e-5 --eval-iters 70
"""
FP8 = {
    "delayed": demo.FP8,
    "tensorwise": "--fp8-format hybrid --fp8-recipe tensorwise",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
}
RUNS = {  # name: (flags, options file); JSON is YAML too
    "BF16": ("", ""),
    "BF16, second seed": ("--seed 4321", ""),
    **{name: (flags, "") for name, flags in FP8.items()},
    **{f"{name}, all options": (flags, json.dumps(OPTIONS["all"])) for name, flags in FP8.items()},
    "delayed, FP8 attention": (f"{FP8['delayed']} --fp8-dot-product-attention", ""),
}


def train(name: str, data: Path) -> dict:
    flags, options = RUNS[name]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "megatron_plugin", "pretrain"]
        command += [*(demo.MODEL + SIZE + flags).split(), *sys.argv[2:]]
        command += ["--data-path", str(data), "--data-cache-path", folder]
        environment = dict(os.environ)
        if options:
            Path(folder, "options.yaml").write_text(options)
            environment["TE_BACKEND_CONFIG"] = f"{folder}/options.yaml"
        job = subprocess.run(command, env=environment, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{name} failed:\n{job.stderr[-4000:]}")
    return {
        "loss": [(int(step[0]), float(step[-1])) for step in demo.STEP.findall(job.stdout)],
        "validation": float(demo.VALIDATION.findall(job.stdout)[-1]),
    }


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(RUNS)) as pool:
        data = Path(folder, "text")
        demo.write_dataset(demo.standard_library(), data)
        curves = dict(zip(RUNS, pool.map(train, RUNS, [data] * len(RUNS)), strict=True))
    Path(sys.argv[1]).write_text(json.dumps(curves))
    print("| Run | Validation loss | Against BF16 |\n|---|---|---|")
    for name, curve in curves.items():
        change = curve["validation"] / curves["BF16"]["validation"] - 1
        print(f"| {name} | {curve['validation']:.4f} | {change:+.2%} |")


if __name__ == "__main__":
    main()
