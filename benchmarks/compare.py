#!/usr/bin/env python3
"""Runs step.py for Transformer Engine and for te-backend on one card, and tabulates the rows.

Usage: compare.py ROWS.jsonl [WORKLOAD ...]

Needs both installed. Each backend and workload gets a process of its own, so that the first row's
peak memory can be compared. If ROWS.jsonl exists, it is only tabulated.
"""

import contextlib
import io
import itertools
import json
import multiprocessing
import sys
from pathlib import Path

DENSE = ("llama8b-layers", "llama1b", "gpt124m")
WORKLOADS = (*DENSE, "moe-layers")
RECIPES = ("tensorwise", "delayed", "blockwise", "bf16")
MEMORY = ("saved_gib", "peak_gib")
OPT_INS = {
    "fast": {"fp8_output_head": True, "fast_forward": True, "fast_backward": True},
    "all": {
        "fp8_output_head": True,
        "fast_forward": True,
        "fast_backward": True,
        "fp8_fc1_output": True,
        "loss_chunk_tokens": 2048,
    },
}


def jobs():
    """(backend, opt-ins, workload, rows)"""
    plain = [recipe + mode for recipe in RECIPES for mode in ("", "+graph")]
    for workload in DENSE:
        yield "te", "", workload, [*plain, *(f"{recipe}+fuser+graph" for recipe in RECIPES)]
        yield "te_backend", "", workload, plain
    yield (
        "te",
        "",
        "moe-layers",
        list(RECIPES),
    )  # its experts read counts back, so no graph holds them
    yield "te_backend", "", "moe-layers", plain
    yield "te_backend", "all", "llama8b-layers", ["tensorwise"]
    for name in OPT_INS:
        yield "te_backend", name, "llama1b", [f"{recipe}+graph" for recipe in RECIPES[:3]]


def run(job, imported, turn, path: Path) -> None:
    import step

    backend, opt_ins, workload, rows = job
    try:
        if backend == "te":
            step.provide_apex_wgrad()
        else:
            sys.modules["transformer_engine"] = None  # as on a machine that does not have it
            import megatron_plugin

            megatron_plugin.enable(megatron_plugin.Options(**OPT_INS.get(opt_ins, {})))
        import megatron.core.models.gpt  # noqa: F401
    finally:
        imported.wait()  # nobody is timed while others still import
    sys.argv[1:] = [backend, workload, ",".join(rows)]
    output = io.StringIO()
    turn.wait()
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(output):
        step.main()
    with path.open("a") as file:
        for line in output.getvalue().splitlines():
            if line.startswith("{"):
                print(json.dumps({**json.loads(line), "opt_ins": opt_ins}), file=file)


def measure(path: Path, workloads) -> None:
    context = multiprocessing.get_context("spawn")
    everything = [job for job in jobs() if job[2] in workloads]
    imported, turns = context.Barrier(len(everything)), [context.Event() for _ in everything]
    workers = [
        context.Process(target=run, args=(job, imported, turn, path))
        for job, turn in zip(everything, turns, strict=True)
    ]
    for worker in workers:
        worker.start()
    for worker, turn in zip(workers, turns, strict=True):
        turn.set()
        worker.join()
    if any(worker.exitcode for worker in workers):
        print("some processes failed, and their rows are missing", file=sys.stderr)


def read_rows(path: Path) -> list[dict]:
    return [row for row in map(json.loads, path.read_text().splitlines()) if "error" not in row]


def pick(
    rows: list[dict], backend: str, workload: str, recipe: str, opt_ins: str = ""
) -> list[dict]:
    """The rows of one recipe in all its modes, eager first."""
    wanted = (backend, workload, recipe, opt_ins)
    return [
        row
        for row in rows
        if (row["backend"], row["workload"], row["recipe"].split("+")[0], row["opt_ins"]) == wanted
    ]


def tabulate(rows: list[dict]) -> None:
    print("| Workload | Recipe | TE eager | TE best | Eager | Best | Eager gain | Best gain |")
    print("|---" * 8 + "|")
    memory = []
    for workload, opt_ins, recipe in itertools.product(WORKLOADS, ("", *OPT_INS), RECIPES):
        theirs, ours = (
            pick(rows, "te", workload, recipe),
            pick(rows, "te_backend", workload, recipe, opt_ins),
        )
        if not (theirs and ours):
            continue
        name = f"| {workload} | {recipe}{f', {opt_ins} opt-ins' if opt_ins else ''} |"
        eager = [side[0]["ms"] if "+" not in side[0]["recipe"] else None for side in (theirs, ours)]
        best = [min(row["ms"] for row in side) for side in (theirs, ours)]
        times = [f"{ms:.1f}" if ms else "" for ms in (eager[0], best[0], eager[1], best[1])]
        gains = [f"{pair[0] / pair[1]:.2f}x" if all(pair) else "" for pair in (eager, best)]
        print(name, " | ".join(times + gains), "|")
        if recipe == RECIPES[0]:
            kept, peak = ([side[0][key] for side in (theirs, ours)] for key in MEMORY)
            sizes = [f"{kept[0]:.2f}", f"{kept[1]:.2f}", f"{kept[0] / kept[1]:.2f}x"]
            memory.append(f"{name} {' | '.join(sizes)} | {peak[0]:.2f} | {peak[1]:.2f} |")
    print("\n| Workload | Recipe | TE keeps | Kept | Gain | TE's peak | Peak |")
    print("|---" * 7 + "|", *memory, sep="\n")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or {*sys.argv[2:]} - {*WORKLOADS}:
        sys.exit(__doc__)
    if not Path(sys.argv[1]).exists():
        measure(Path(sys.argv[1]), sys.argv[2:] or WORKLOADS)
    tabulate(read_rows(Path(sys.argv[1])))
