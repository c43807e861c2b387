#!/usr/bin/env python3
"""Trains models on real text from one checkpoint, with te-backend and with Transformer Engine.

Usage: follow_te.py CURVES.json FLAGS_FILE [FLAGS_FILE ...] [Megatron flags]

Needs both installed. The runs share one GPU. The text is Python's standard library.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "examples"))
import demo  # noqa: E402

BACKENDS = ("te_backend", "te")
PROGRAM = f"""
import sys
sys.path.insert(0, {str(HERE)!r})
import backends
backends.select(sys.argv.pop(1))
from megatron_plugin.cli.pretrain import command
command.run(command.configure(), on_microbatch=lambda: None)
"""
FIRST_STEPS = 10


def train(name: str, backend: str, flags: list[str], data: Path) -> list[float]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", PROGRAM, backend, *flags, "--split", "98,2,0"]
        command += ["--data-path", str(data), "--data-cache-path", cache]
        job = subprocess.run(command, capture_output=True, text=True)
    losses = [float(step[-1]) for step in demo.STEP.findall(job.stdout)]
    outcome = f"failed:\n{job.stderr[-3000:]}" if job.returncode else losses[:FIRST_STEPS]
    print(
        f"{name} on {backend}, after {time.monotonic() - began:.0f} s: {outcome}", file=sys.stderr
    )
    return losses


def both(path: Path, extra: list[str], data: Path) -> dict[str, list[float]]:
    flags = [word for word in path.read_text().split() if word != "--mock-data"] + extra
    with tempfile.TemporaryDirectory() as start, ThreadPoolExecutor() as pool:
        once = f"--train-iters 1 --save-interval 1 --save {start} --no-save-optim --no-save-rng"
        train(f"the start of {path.stem}", "te_backend", flags + once.split(), data)
        flags += ["--load", start, "--finetune", "--exit-on-missing-checkpoint"]
        curves = pool.map(lambda backend: train(path.stem, backend, flags, data), BACKENDS)
        return dict(zip(BACKENDS, curves, strict=True))


def main() -> None:
    paths = [Path(word) for word in itertools.takewhile(lambda w: w[0] != "-", sys.argv[1:])]
    if len(paths) < 2:
        sys.exit(__doc__)
    (output, *models), extra = paths, sys.argv[1 + len(paths) :]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        data = Path(folder, "text")
        demo.write_dataset(demo.standard_library(), data)
        found = pool.map(lambda path: both(path, extra, data), models)
        curves = {path.stem: pair for path, pair in zip(models, found, strict=True)}
    output.write_text(json.dumps(curves))
    print(f"| Model | First loss | Largest gap in {FIRST_STEPS} steps | Last tenth | TE's | Gap |")
    print("|---" * 6 + "|")
    for name, pair in curves.items():
        ours, theirs = pair.values()
        if not ours or len(ours) != len(theirs):
            print(f"| {name} | failed |")
            continue
        gap = max(abs(a / b - 1) for a, b in zip(ours[:FIRST_STEPS], theirs, strict=False))
        end, their_end = (statistics.mean(side[-len(side) // 10 :]) for side in (ours, theirs))
        print(
            f"| {name} | {ours[0]:.3f} | {gap:.3%} | {end:.4f} | {their_end:.4f} "
            f"| {end / their_end - 1:+.2%} |"
        )


if __name__ == "__main__":
    main()
