#!/usr/bin/env python3
"""How much of its transfers each schedule hides, and what cutting its GEMM up costs.

Usage: overlap.py ROWS.jsonl    (if that file exists, it is only tabulated)

Llama-70B shapes, in one process on one GPU, which is its own peers: see own_peers.py. Each site is
timed as its schedule with transfers, without them, and without signals too; as the whole GEMM with
its sum; and as the transfers alone. `te-backend check` measures the gain between real GPUs.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import clock
import torch
from own_peers import NVLINK_RATE, CopyEngine, OwnPeers, Puts
from torch import Tensor

from te_backend.ops.cast import cast
from te_backend.ops.gemm import BoundGemm, gemm
from te_backend.ops.gemm_plan import restart_tuning
from te_backend.ops.operand import PLAIN, Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity
from te_backend.parallel.tensor.comm import PendingInput, ReadyInput, TensorParallelComm
from te_backend.parallel.tensor.overlap import (
    OverlappedAllGather,
    ReduceScatter,
    gemm_reduce_scatter,
)
from te_backend.parallel.tensor.schedule import Schedule
from te_backend.parallel.tensor.shards import ROWWISE, cast_shard
from te_backend.parallel.tensor.userbuffers import BufferSlot

if clock.ON_GPU:
    TOKENS, HIDDEN, TP_SIZES, WARM_UP, REPEATS, ROUNDS = 8192, 8192, (4, 8), 4, 3, 5
else:
    TOKENS, HIDDEN, TP_SIZES, WARM_UP, REPEATS, ROUNDS = 256, 64, (2,), 0, 1, 1
FEATURES = {"qkv": 1.25, "fc1": 7, "proj": 1, "fc2": 3.5}  # those that ranks divide, over HIDDEN
RECIPES = {  # how activations and weights are scaled
    "bf16": None,
    "per-tensor": (Granularity.TENSOR, Granularity.TENSOR),
    "blockwise": (Granularity.ROW_BLOCK, Granularity.TILE),
}
MEMORY_RATE = 3.02e12  # bytes a second; only for the model
LEAST_HIDDEN, MOST_COST = 0.9, 1.1  # the targets
RING, PIPELINE, BULK = Schedule(), Schedule("pipeline"), Schedule("bulk")

Work = Callable[[], object]


class Works(NamedTuple):
    schedule: Work
    whole: Work  # the same with an uncut GEMM, and nothing sent
    common: Work  # what both do that is no part of the site, such as the cast


class Gather(TensorParallelComm):
    """The product decides which forms travel, and what is made of them on arrival."""

    def __init__(self, start: Callable[[Tensor, Request], PendingInput]) -> None:
        self._all_gather = start


class Site:
    def __init__(self, peers: OwnPeers, recipe: str, layer: str) -> None:
        self.peers, self.kinds = peers, RECIPES[recipe]
        self.features = int(FEATURES[layer] * HIDDEN) // peers.size

    def request(self, rowwise=True, transposed=False, weight=False) -> Request:
        if self.kinds is None:
            return PLAIN
        scaling = Scaling(E4M3, self.kinds[weight])
        if scaling.granularity is Granularity.TENSOR:
            amax = torch.full((1,), 6.0, device=clock.DEVICE)
            scaling = scaling._replace(measure=False, expected=amax)
        return Request(rowwise=rowwise, transposed=transposed, scaling=scaling)

    def product(self, rows: int, cols: int, forward: bool) -> BoundGemm:
        if forward:
            weight = cast(random(rows, cols), self.request(weight=True)).matrix()
        else:
            weight = cast(
                random(cols, rows), self.request(rowwise=False, transposed=True, weight=True)
            ).matrix_t()
        return BoundGemm(weight, torch.bfloat16, None, fast_accumulation=False, deterministic=False)

    def gather(
        self, schedule: Schedule, request: Request, multiply: Callable, kept: bool = True
    ) -> Works:
        """`kept` says that a weight gradient will want all tokens, this rank's among them."""
        peers, shard = self.peers, random(TOKENS // self.peers.size, HIDDEN)
        overlapped = partial(OverlappedAllGather, peers, schedule)
        arrived = whole = None

        def fill(shard: Tensor, forms: Request) -> PendingInput:
            """Writes the peers' tokens, which no put here does."""
            nonlocal arrived, whole
            arrived = overlapped(shard, forms)
            whole = arrived.wait()
            for form, filled in zip(whole[:3], cast(random(TOKENS, HIDDEN), forms), strict=False):
                if form is not None:
                    getattr(form, "buffer", form).copy_(getattr(filled, "buffer", filled))
            return ReadyInput(whole)

        def only_cast(shard: Tensor, forms: Request) -> PendingInput:
            cast_shard(shard, forms, peers.largest)
            return ReadyInput(whole)

        def run(start: Callable, multiply: Callable) -> None:
            pending = Gather(start).all_gather(shard, request)
            multiply(pending)
            if kept:
                pending.wait()

        def uncut() -> None:
            run(only_cast, multiply)
            for piece in arrived._assembly.pieces if kept else ():
                if piece.form != ROWWISE or whole.transposed is None:
                    arrived._put(0, [piece])

        run(fill, multiply)
        return Works(partial(run, overlapped, multiply), uncut, partial(run, only_cast, id))

    def ring_gather(self, schedule: Schedule, forward: bool) -> Works:
        product = self.product(self.features, HIDDEN, forward)
        request = self.request(transposed=not forward)
        return self.gather(schedule, request, lambda x: x.matmul(product), kept=not forward)

    def bulk_gather(self, schedule: Schedule) -> Works:
        grad = cast(random(TOKENS, self.features), self.request()).matrix()
        product = self.product(HIDDEN, self.features, False)
        return self.gather(
            schedule, self.request(rowwise=False, transposed=True), lambda _: product.of(grad)
        )

    def sum(self, schedule: Schedule, forward: bool) -> Works:
        peers, product = self.peers, self.product(HIDDEN, self.features, forward)
        a = cast(random(TOKENS, self.features), self.request()).matrix()
        output = product.new_output(TOKENS // peers.size)
        region = peers.reserve(BufferSlot.SUM, output.nbytes * len(peers.peers))
        beside = ahead = lambda: None
        if schedule.method == "bulk":  # beside the weight gradient, and after the input's
            request = self.request(rowwise=False, transposed=True)
            x, grad = (cast(random(TOKENS, n), request).matrix_t() for n in (HIDDEN, self.features))
            total = torch.zeros(self.features, HIDDEN, device=clock.DEVICE)
            beside = partial(gemm, grad, x, torch.float32, out=total, accumulate=True)
            ahead = partial(product.of, a)

        def overlapped() -> None:
            pending = gemm_reduce_scatter(peers, schedule, a, product)
            beside()
            pending.wait()

        def uncut() -> None:
            scatter = ReduceScatter(peers, region, 0, product.of(a))
            beside()
            scatter.add_up(output)

        return Works(overlapped, uncut, ahead)


def random(rows: int, cols: int) -> Tensor:
    return torch.randn(rows, cols, dtype=torch.bfloat16, device=clock.DEVICE)


def cases():
    """(buffer, what it does, schedule, how to set it up)"""
    for layer in FEATURES:
        column = layer in ("qkv", "fc1")
        gathers, sums = (f"{layer}_fprop", f"{layer}_dgrad")[:: 1 if column else -1]
        yield gathers, "gather", RING, partial(Site.ring_gather, forward=column)
        for schedule in (RING, PIPELINE):
            yield sums, "sum", schedule, partial(Site.sum, forward=not column)
        if column:
            yield f"{layer}_dgrad", "gather", BULK, Site.bulk_gather
            yield f"{layer}_wgrad", "sum", BULK, partial(Site.sum, forward=False)


def seconds_to_launch(work: Work) -> float:
    clock.synchronize()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def microseconds(works: dict[str, Work]) -> dict[str, float]:
    """Each one's median time on the GPU, taken in turns."""
    for work in [*works.values()] * WARM_UP:
        work()
    launches = {name: seconds_to_launch(work) for name, work in works.items()}
    times = {name: [] for name in works}
    for _, (name, work) in itertools.product(range(ROUNDS), works.items()):
        clock.pause(2 * launches[name] * REPEATS + 5e-4)  # until the host has launched it all
        start = clock.mark()
        for _ in range(REPEATS):
            work()
        times[name].append(clock.seconds_between(start, clock.mark()) * 1e6 / REPEATS)
    return {name: statistics.median(each) for name, each in times.items()}


def measure(
    peers: OwnPeers, recipe: str, buffer: str, does: str, schedule: Schedule, set_up: Callable
) -> dict:
    restart_tuning()
    works = set_up(Site(peers, recipe, buffer.split("_")[0]), schedule)

    def run(puts: Puts, signals: bool = True) -> None:
        peers.puts, peers.signals = puts, signals
        peers.sent.clear()
        works.schedule()
        peers.puts, peers.signals = Puts.LOCAL, True

    for _ in range(WARM_UP):
        run(Puts.LOCAL)
    host, sent = seconds_to_launch(partial(run, Puts.LOCAL)), list(peers.sent)
    times = microseconds(
        {
            "whole": works.whole,
            "unsignalled": partial(run, Puts.NONE, signals=False),
            "cut": partial(run, Puts.NONE),
            "overlapped": partial(run, Puts.PINNED),
            "common": works.common,
            "transfers": lambda: [peers.engine.stand_in_for(size) for size in sent],
        }
    )
    common, transfers = times.pop("common"), times.pop("transfers")
    return {
        "tp": peers.size,
        "recipe": recipe,
        "site": buffer,
        "schedule": f"{schedule.method} {does}",
        "bytes": sum(sent),
        **{name: round(time - common, 3) for name, time in times.items()},
        "transfers": round(transfers, 3),
        "host": round(host * 1e6),
    }


def hidden(row: dict) -> float:
    """The share of the transfers' time that the schedule does not wait for."""
    return 1 - (row["overlapped"] - row["cut"]) / row["transfers"]


def coverable(row: dict) -> float:
    """The most that `hidden` can be, since no schedule ends before its transfers do."""
    return min(1, row["cut"] / row["transfers"])


def cell(row: dict) -> str:
    bound = f" of {coverable(row):.0%}" if coverable(row) < 0.995 else ""
    return f"{hidden(row):.0%}{bound} / {row['cut'] / row['whole']:.2f}"


def is_default(row: dict) -> bool:
    optional = row["site"] in ("qkv_dgrad", "fc1_dgrad") and row["schedule"].endswith("sum")
    return not optional and not row["schedule"].startswith("pipeline")


def modelled(row: dict) -> tuple[float, float, float]:
    """The µs of the whole GEMM, of the transfers at NVLINK_RATE, and of both at once."""
    tp, transfers = row["tp"], row["bytes"] / NVLINK_RATE * 1e6
    shards = (tp + 1) / (tp - 1) * row["bytes"]  # what a sum reads and writes
    adding = shards / MEMORY_RATE * 1e6 * row["schedule"].endswith("sum")  # NCCL adds as it goes
    return row["whole"] - adding, transfers, row["overlapped"]


def print_table(heads: list[str], lines: list[list]) -> None:
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for cells in lines:
        print("|", " | ".join(map(str, cells)), "|")
    print()


def tabulate(rows: list[dict]) -> None:
    columns, sites = {}, {}
    for row in rows:
        columns.setdefault((row["tp"], row["recipe"]), []).append(row)
        sites.setdefault((row["site"], row["schedule"]), []).append(cell(row))
    print("The share of the transfers that is hidden, of the share that the GEMM lasts if less")
    print("/ the cut GEMM's time over the whole one's\n")
    heads = ["Site", "Schedule", *(f"TP={tp} {recipe}" for tp, recipe in columns)]
    print_table(heads, [[*site, *cells] for site, cells in sites.items()])

    lines = []
    for tp in dict.fromkeys(row["tp"] for row in rows):
        defaults = [row for row in rows if row["tp"] == tp and is_default(row)]
        counts = (
            sum(hidden(row) >= LEAST_HIDDEN for row in defaults),
            sum(hidden(row) >= LEAST_HIDDEN * coverable(row) for row in defaults),
            sum(row["cut"] <= MOST_COST * row["whole"] for row in defaults),
        )
        lines.append([tp, len(defaults), *counts])
    heads = [f"Hide {LEAST_HIDDEN:.0%} of {what}" for what in ("all", "what the GEMM can cover")]
    print_table(["TP", "Default cases", *heads, f"Cost at most {MOST_COST:.2f}x"], lines)

    print("Per-tensor sites that hide less, or cost more\n")
    steps = {"whole": "Whole, µs", "unsignalled": "In pieces", "cut": "With signals"}
    steps |= {"overlapped": "With transfers", "transfers": "Those alone", "host": "On the host"}
    lines = [
        [row["site"], row["schedule"], row["tp"], *(round(row[key]) for key in steps)]
        for row in rows
        if row["recipe"] == "per-tensor"
        and (hidden(row) < LEAST_HIDDEN or row["cut"] > MOST_COST * row["whole"])
    ]
    print_table(["Site", "Schedule", "TP", *steps.values()], lines)

    lines = []
    for (tp, recipe), column in columns.items():
        each = map(modelled, filter(is_default, column))
        gemms, transfers, overlapped = map(sum, zip(*each, strict=True))
        times = (f"{time:,.0f}" for time in (gemms, transfers, gemms + transfers, overlapped))
        lines.append([recipe, tp, *times, f"{(gemms + transfers) / overlapped:.2f}x"])
    heads = ["GEMMs, µs", "Transfers", "In turn", "Overlapped", "Gain"]
    print_table(["A model of one layer", "TP", *heads], lines)


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    path = Path(sys.argv[1])
    if not path.exists():
        if clock.ON_GPU:
            torch.cuda.set_stream(torch.cuda.Stream())
        else:
            print(clock.REHEARSAL)
        engine = CopyEngine()
        print(f"Copies to the host run at {engine.rate / 1e9:.1f} GB/s\n")
        groups = (OwnPeers(size, engine) for size in TP_SIZES)
        with path.open("w") as file:
            for peers, recipe, case in itertools.product(groups, RECIPES, cases()):
                print(json.dumps(measure(peers, recipe, *case)), file=file, flush=True)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    if not rows or not all("transfers" in row for row in rows):
        sys.exit(f"error: {path} has no times of copy-engine transfers; name a new file")
    tabulate(rows)


if __name__ == "__main__":
    main()
