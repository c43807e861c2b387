#!/usr/bin/env python3
"""Times whole Megatron `pretrain` iterations with Transformer Engine and with te-backend.

Usage: whole_jobs.py ROWS.jsonl [JOB ...] [--expert-ranks N] [--only BACKEND] [-- Megatron flags]

JOB             A name in jobs/, or a file of flags. The default is all of jobs/.
--expert-ranks  Also runs each MoE job as one of N expert-parallel ranks, each of which holds as
                many experts as the job has. The exchange is a local copy on both sides.
--only          te or te_backend.

Needs both installed, and one GPU. All processes import at once, and then take turns on the card.
If ROWS.jsonl exists, it is only tabulated.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from backends import BACKENDS

HERE = Path(__file__).resolve().parent
JOBS = {path.stem: path for path in sorted((HERE / "jobs").glob("*.flags"))}
PROGRAM = [sys.executable, str(HERE / "timed_job.py")]
PATIENCE = 300  # seconds, for the imports and then for each run


def read_flags(path: Path) -> list[str]:
    return " ".join(line.partition("#")[0] for line in path.read_text().splitlines()).split()


def variants(flags: list[str], expert_ranks: int) -> Iterator[tuple[int, list[str]]]:
    """(expert-parallel ranks, flags). The rank's own experts, and so its rows, stay as many."""
    yield 1, flags
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--num-experts", type=int)
    experts = parser.parse_known_args(flags)[0].num_experts
    if experts and expert_ranks > 1:
        spread = f"--num-experts {experts * expert_ranks} --expert-model-parallel-size"
        yield expert_ranks, [*flags, *spread.split(), str(expert_ranks)]


class Run:
    """A process that imports at once, and trains when `finish` is called."""

    def __init__(self, row: dict, flags: list[str], stem: Path) -> None:
        self._row = row
        self._result, self._log = stem.with_suffix(".json"), stem.with_suffix(".log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*PROGRAM, row["backend"], self._result, *flags],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def is_importing(self) -> bool:
        return self.process.poll() is None and not self._result.exists()

    def finish(self) -> dict:
        self.process.stdin.close()
        try:
            status = self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            return {**self._row, "error": f"still running after {PATIENCE} s"}
        if status == 0 and (text := self._result.read_text()):
            return {**self._row, **json.loads(text)}
        log = self._log.read_text(errors="replace")
        print(log[-2500:], file=sys.stderr)
        reasons = [line for line in log.splitlines() if "Error" in line or "error: " in line]
        return {**self._row, "error": reasons[-1] if reasons else f"exit status {status}"}


def measure(path: Path, wanted: list[tuple[dict, list[str]]]) -> None:
    """Each row is written as it comes, so that a run that is cut short leaves the earlier ones."""
    with tempfile.TemporaryDirectory() as folder, path.open("w") as file:
        runs = [Run(*each, Path(folder, str(index))) for index, each in enumerate(wanted)]
        try:
            deadline = time.monotonic() + PATIENCE
            while any(run.is_importing() for run in runs) and time.monotonic() < deadline:
                time.sleep(0.1)  # nobody is timed while others still import
            for run in runs:
                row = run.finish()
                print(json.dumps(row), file=file, flush=True)
                outcome = row.get("error") or f"{row['ms']} ms"
                print(f"{name_of(row)} on {row['backend']}: {outcome}", file=sys.stderr)
        finally:
            for run in runs:
                run.process.kill()


def name_of(row: dict) -> str:
    ranks = row["expert_ranks"]
    return row["job"] + (f", one rank of EP={ranks}" if ranks > 1 else "")


def ratio(pair: list[dict], key: str) -> float | None:
    """TE's over ours."""
    theirs, ours = (side.get(key) for side in pair)
    return theirs / ours if theirs and ours else None


def loss_gap(pair: list[dict]) -> float | None:
    if not all("losses" in side for side in pair):
        return None
    gaps = [abs(a - b) for a, b in zip(*(side["losses"] for side in pair), strict=True)]
    return math.nan if any(map(math.isnan, gaps)) else max(gaps)


def cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def tabulate(rows: list[dict]) -> None:
    pairs = {}
    for row in rows:
        pairs.setdefault(name_of(row), [{}, {}])[BACKENDS.index(row["backend"])] = row
    times, memory = "TE, ms | te-backend | Gain", "TE's peak, GiB | Peak | Gain"
    print(f"| Job | {times} | {memory} | Largest loss gap | Of one rank's gain |")
    print("|---" * 9 + "|")
    for name, pair in pairs.items():
        row, gain = pair[0] or pair[1], ratio(pair, "ms")
        alone = row["expert_ranks"] > 1 and ratio(pairs.get(row["job"], [{}, {}]), "ms")
        cells = [
            *("failed" if "error" in side else cell(side.get("ms"), "{:,.0f}") for side in pair),
            cell(gain, "{:.2f}x"),
            *(cell(side.get("peak_gib"), "{:.1f}") for side in pair),
            cell(ratio(pair, "peak_gib"), "{:.2f}x"),
            cell(loss_gap(pair), "{:.4f}"),
            cell(gain / alone if gain and alone else None, "{:.0%}"),
        ]
        print("|", " | ".join([name, *cells]), "|")
    for card in {row["card"] for row in rows if "card" in row}:
        print(f"\nOn {card}" + (", as a rehearsal: the times mean nothing." * (card == "CPU")))


def main(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("rows", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--expert-ranks", type=int, default=1)
    parser.add_argument("--only", choices=BACKENDS)
    args, extra = parser.parse_intermixed_args(arguments[:end]), arguments[end + 1 :]
    paths = [JOBS.get(job, Path(job)) for job in args.jobs]
    if missing := [path for path in paths if not path.is_file()]:
        sys.exit(f"error: {missing[0]} is neither a file nor one of {', '.join(JOBS)}")
    if not args.rows.exists():
        # What a reader of the rows needs in order to tell them from the default run's.
        changes = {"extra": extra, "options": os.environ.get("TE_BACKEND_CONFIG")}
        wanted = [
            ({"job": path.stem, "expert_ranks": ranks, "backend": backend, **changes}, flags)
            for path in paths
            for ranks, flags in variants(read_flags(path) + extra, args.expert_ranks)
            for backend in ([args.only] if args.only else BACKENDS)
        ]
        measure(args.rows, wanted)
    rows = [json.loads(line) for line in args.rows.read_text().splitlines()]
    tabulate(rows)
    if failed := [f"{name_of(row)} on {row['backend']}" for row in rows if "error" in row]:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
