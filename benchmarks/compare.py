#!/usr/bin/env python3
"""Runs step.py in a CUDA graph for Transformer Engine and te-backend, and tabulates the rows.

Usage: compare.py ROWS.jsonl [WORKLOAD ...]

WORKLOAD  llama1b or llama8b-layers. The default is both.

Needs both installed. Each backend and workload gets a process of its own, so that peak memory can
be compared. If ROWS.jsonl exists, it is only tabulated.
"""

import json
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path

from backends import BACKENDS

RECIPES = ("tensorwise", "delayed", "blockwise", "bf16")
FAST = {"fp8_output_head": True, "fast_forward": True, "fast_backward": True}
OPTIONS = {
    "none": {},
    "fast": FAST,
    "all": {**FAST, "fp8_fc1_output": True, "loss_chunk_tokens": 2048},
}
PLAIN = [(recipe, "none") for recipe in RECIPES]
CASES = {  # by workload: the recipe, and our options
    "llama1b": [*PLAIN, ("tensorwise", "fast"), ("tensorwise", "all")],
    "llama8b-layers": PLAIN,
}
# Under the other recipes, TE is no faster with its operation fuser.
FUSER_RECIPES = ("tensorwise", "delayed")


def measure(backend: str, workload: str, recipe: str, options: str) -> Iterator[dict]:
    import step

    if backend == "te_backend":
        import megatron_plugin

        megatron_plugin.enable(megatron_plugin.Options(**OPTIONS[options]))
    elif options != "none":
        return
    row = {"backend": backend, "workload": workload, "recipe": recipe, "options": options}
    for fuser in (False, True) if backend == "te" and recipe in FUSER_RECIPES else (False,):
        modes = "+fuser+graph" if fuser else "+graph"
        yield {**row, "fuser": fuser, **step.measure(backend, workload, recipe + modes, False, {})}
        step.release_memory()


def run(backend: str, workload: str, path: Path) -> None:
    import step

    if backend == "te_backend":
        sys.modules["transformer_engine"] = None  # as on a machine that does not have it
    with step.one_rank(backend), path.open("a") as file:
        for case in CASES[workload]:
            for row in measure(backend, workload, *case):
                print(json.dumps(row), file=file, flush=True)


def run_all(workloads: list[str], path: Path) -> None:
    context = multiprocessing.get_context("spawn")
    for workload in workloads:
        for backend in BACKENDS:
            worker = context.Process(target=run, args=(backend, workload, path))
            worker.start()
            worker.join()
            if worker.exitcode:
                print(f"{workload} failed on {backend}, so rows are missing", file=sys.stderr)


def pick(rows: list[dict], **wanted: str) -> list[dict]:
    return [row for row in rows if wanted.items() <= row.items()]


def tabulate(rows: list[dict]) -> None:
    speed = ["| Workload | Recipe | Options | TE, ms | Ours, ms | Speedup |", "|---" * 6 + "|"]
    memory = ["| Workload | Options | TE saved | Ours | Ratio | TE peak | Ours |", "|---" * 7 + "|"]
    for workload, cases in CASES.items():
        for recipe, options in cases:
            theirs = pick(rows, backend="te", workload=workload, recipe=recipe)
            ours = pick(
                rows, backend="te_backend", workload=workload, recipe=recipe, options=options
            )
            if not (theirs and ours):
                continue
            their_ms, our_ms = min(row["ms"] for row in theirs), ours[0]["ms"]
            speed.append(
                f"| {workload} | {recipe} | {options} "
                f"| {their_ms:.1f} | {our_ms:.1f} | {their_ms / our_ms:.2f}x |"
            )
            if recipe == RECIPES[0]:
                saved, peak = ((theirs[0][key], ours[0][key]) for key in ("saved_gib", "peak_gib"))
                memory.append(
                    f"| {workload} | {options} | {saved[0]:.2f} | {saved[1]:.2f} "
                    f"| {saved[0] / saved[1]:.2f}x | {peak[0]:.2f} | {peak[1]:.2f} |"
                )
    print(*speed, "", *memory, sep="\n")


def main(arguments: list[str]) -> None:
    if not arguments or arguments[0].startswith("-") or set(arguments[1:]) - set(CASES):
        sys.exit(__doc__)
    path = Path(arguments[0])
    if not path.exists():
        path.touch()
        run_all(arguments[1:] or list(CASES), path)
    tabulate([json.loads(line) for line in path.read_text().splitlines()])


if __name__ == "__main__":
    main(sys.argv[1:])
