#!/usr/bin/env python3
"""What cutting a GEMM up and signalling cost, at Llama-70B shapes, in one process on one GPU.

Usage: overlap.py ROWS.jsonl    (if that file exists, it is only tabulated)

Every peer is this process itself, so all signals and waits run, and none has to wait. That shows
the price of each schedule, and nothing of its gain: `te-backend check` measures that.

A schedule is set against the whole GEMM, its copies and its sum, run one after another. It is timed
twice: with the transfers as local copies on both sides, and with them left out of both. A third
run leaves out the signals too, which shows how much of the cost is the cut GEMM's.
"""

import itertools
import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch

from te_backend.ops.cast import cast
from te_backend.ops.gemm import BoundGemm, gemm
from te_backend.ops.gemm_plan import Plan
from te_backend.ops.operand import PLAIN, Request, Scaling
from te_backend.ops.quantized import E4M3, Granularity
from te_backend.parallel.tensor.bootstrap import Bootstrap
from te_backend.parallel.tensor.overlap import (
    OverlappedAllGather,
    ReduceScatter,
    gemm_reduce_scatter,
)
from te_backend.parallel.tensor.schedule import Schedule
from te_backend.parallel.tensor.shards import ROWWISE, cast_shard
from te_backend.parallel.tensor.userbuffers import BufferSlot, Userbuffers

TOKENS, HIDDEN, REPEATS, ROUNDS = 8192, 8192, 3, 4
FEATURES = {"qkv": 10240, "fc1": 57344, "proj": 8192, "fc2": 28672}  # those that ranks divide
RECIPES = {  # how activations and weights are scaled
    "bf16": None,
    "per-tensor": (Granularity.TENSOR, Granularity.TENSOR),
    "blockwise": (Granularity.ROW_BLOCK, Granularity.TILE),
}
MODES = {"with_copies": (True, True), "without": (False, True), "unsignalled": (False, False)}
NVLINK_RATE, MEMORY_RATE = 360e3, 3.02e6  # bytes a µs; the first is assumed, and only for the model
RING, PIPELINE, BULK = Schedule(), Schedule("pipeline"), Schedule("bulk")


class Loopback(Userbuffers):
    transfers = signals = True

    def __init__(self, size):
        bootstrap = Bootstrap(size // 2, tuple(range(size)), lambda value: [value] * size)
        super().__init__(bootstrap, torch.device("cuda", 0), 20)

    def put(self, region, distance, *others):
        if self.transfers or distance == 0:
            super().put(region, distance, *others)

    def _meet(self, *args):
        if self.signals:
            super()._meet(*args)


class Site:
    """Each method returns the schedule, its parts in turn, and the work that comes before both."""

    def __init__(self, userbuffers, recipe, layer):
        self.userbuffers, self.kinds = userbuffers, RECIPES[recipe]
        self.features = FEATURES[layer] // userbuffers.size

    def request(self, rowwise=True, transposed=False, weight=False):
        if self.kinds is None:
            return PLAIN
        scaling = Scaling(E4M3, self.kinds[weight])
        if scaling.granularity is Granularity.TENSOR:
            scaling = scaling._replace(measure=False, expected=torch.full((1,), 6.0, device="cuda"))
        return Request(rowwise=rowwise, transposed=transposed, scaling=scaling)

    def product(self, rows, cols, forward):
        if forward:
            weight = cast(random(rows, cols), self.request(weight=True)).matrix()
        else:
            weight = cast(random(cols, rows), self.request(False, True, weight=True)).matrix_t()
        return BoundGemm(weight, torch.bfloat16, None, forward, False)

    def gather(self, schedule, request, gemm_of, overlapped, kept=True):
        """`kept` says that a weight gradient will want this rank's shard within the whole."""
        userbuffers, shard = self.userbuffers, random(TOKENS // self.userbuffers.size, HIDDEN)
        start = partial(OverlappedAllGather, userbuffers, schedule, shard, request)
        gather = start()
        whole = gather.wait()
        # The peers' data, which puts to oneself leave alone.
        for form, filled in zip(whole[:3], cast(random(TOKENS, HIDDEN), request), strict=False):
            if form is not None:
                getattr(form, "buffer", form).copy_(getattr(filled, "buffer", filled))

        def in_turn():
            with on_transfers(userbuffers):
                for distance in userbuffers.peers:
                    gather._send(distance)
            for piece in gather._assembly.pieces if kept else ():
                if piece.form != ROWWISE:
                    gather._put(piece, 0, piece.target)
            gemm_of(whole)

        return lambda: overlapped(start()), in_turn, partial(cast_shard, shard, request, None)

    def ring_gather(self, schedule, forward):
        product = self.product(self.features, HIDDEN, forward)
        request = self.request(transposed=not forward)
        return self.gather(
            schedule,
            request,
            lambda x: product.of(x.matrix()),
            lambda x: (x.matmul(product), forward or x.wait()),
            kept=not forward,
        )

    def bulk_gather(self, schedule):
        grad = cast(random(TOKENS, self.features), self.request()).matrix()
        input_grad = partial(self.product(HIDDEN, self.features, False).of, grad)
        return self.gather(
            schedule,
            self.request(False, True),
            lambda _: input_grad(),
            lambda x: (input_grad(), x.wait()),
        )

    def sum(self, schedule, forward):
        userbuffers, product = self.userbuffers, self.product(HIDDEN, self.features, forward)
        a = cast(random(TOKENS, self.features), self.request()).matrix()
        output = product.new_output(TOKENS // userbuffers.size)
        region = userbuffers.reserve(BufferSlot.SUM, output.nbytes * len(userbuffers.peers))
        beside = ahead = lambda: None
        if schedule.method == "bulk":  # beside the weight gradient, and after the input's
            request = self.request(False, True)
            x, grad = (cast(random(TOKENS, n), request).matrix_t() for n in (HIDDEN, self.features))
            total = torch.zeros(self.features, HIDDEN, device="cuda")
            beside = partial(gemm, grad, x, torch.float32, out=total, accumulate=True)
            ahead = partial(product.of, a)

        def overlapped():
            pending = gemm_reduce_scatter(userbuffers, schedule, a, product)
            beside()
            pending.wait()

        def in_turn():
            scatter = ReduceScatter(userbuffers, region, 0, product.of(a))
            with on_transfers(userbuffers):
                scatter.put(userbuffers.peers)
            beside()
            scatter.add_up(output)

        return overlapped, in_turn, ahead


class on_transfers:
    """Makes puts go to the current stream, so that the baseline pays for no change of stream."""

    def __init__(self, userbuffers):
        self.userbuffers, self.stream = userbuffers, userbuffers._stream

    def __enter__(self):
        self.userbuffers._stream = torch.cuda.current_stream().cuda_stream

    def __exit__(self, *_):
        self.userbuffers._stream = self.stream


def random(rows, cols):
    return torch.randn(rows, cols, dtype=torch.bfloat16, device="cuda")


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


def microseconds(works):
    """Each one's median time on the GPU, taken in turns, and the first one's time on the host."""
    for work in (*works, *works, *works, *works):
        work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    works[0]()
    host, marks = time.perf_counter() - start, []
    for _ in range(ROUNDS):
        # Holds the GPU back until the host has launched a round.
        torch.cuda._sleep(int((2 * host * REPEATS + 5e-4) * 2e9))
        for work in works:
            marks.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            marks[-1][0].record()
            for _ in range(REPEATS):
                work()
            marks[-1][1].record()
        works = works[::-1]  # whichever runs first after the pause has the higher clock
        torch.cuda.synchronize()
    times = [start.elapsed_time(end) * 1e3 / REPEATS for start, end in marks]
    count = len(works)
    rounds = [
        times[at : at + count][:: -1 if at // count % 2 else 1]
        for at in range(0, len(times), count)
    ]
    return [statistics.mean(each) for each in zip(*rounds, strict=True)], host * 1e6


def measure(userbuffers, recipe, buffer, does, schedule, set_up):
    Plan.tunings = 0
    works = set_up(Site(userbuffers, recipe, buffer.split("_")[0]), schedule)
    row = {
        "tp": userbuffers.size,
        "recipe": recipe,
        "site": buffer,
        "schedule": f"{schedule.method} {does}",
    }
    for name, (userbuffers.transfers, userbuffers.signals) in MODES.items():
        (overlapped, in_turn, ahead), host = microseconds(works)
        shared_by_both = ahead if does == "sum" else 0
        row[name] = [round(overlapped - ahead, 1), round(in_turn - shared_by_both, 1)]
        row.setdefault("host", round(host))
    userbuffers.transfers = userbuffers.signals = True
    return row


def main():
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    path = Path(sys.argv[1])
    if not path.exists():
        torch.cuda.set_stream(torch.cuda.Stream())
        runs = itertools.product(map(Loopback, (4, 8)), RECIPES, cases())
        rows = [measure(userbuffers, recipe, *case) for userbuffers, recipe, case in runs]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    tabulate(rows)
    print("\n| A model of one layer | TP | GEMMs, µs | Transfers | In turn | Overlapped | Gain |")
    print("|---" * 7 + "|")
    for recipe, tp in itertools.product(("bf16", "per-tensor"), (4, 8)):
        chosen = [
            row for row in rows if (row["recipe"], row["tp"]) == (recipe, tp) and is_default(row)
        ]
        gemms, transfers, overlapped = map(sum, zip(*map(modelled, chosen), strict=True))
        times = (f"{time:,.0f}" for time in (gemms, transfers, gemms + transfers, overlapped))
        print(
            f"| {recipe} | {tp} | {' | '.join(times)} | {(gemms + transfers) / overlapped:.2f}x |"
        )


def is_default(row):
    optional = row["site"] in ("qkv_dgrad", "fc1_dgrad") and row["schedule"].endswith("sum")
    return not optional and not row["schedule"].startswith("pipeline")


def modelled(row):
    """The µs of the whole GEMM, of the transfers at NVLINK_RATE, and of both at once."""
    (cut, whole), tp, sums = row["without"], row["tp"], row["schedule"].endswith("sum")
    one_fp8_form = not sums and row["recipe"] != "bf16" and row["site"][:3] in ("qkv", "fc1")
    shard = TOKENS * HIDDEN / tp * (1 if one_fp8_form else 2)
    transfers = (tp - 1) * shard / NVLINK_RATE
    adding = (tp + 1) * shard / MEMORY_RATE if sums else 0  # NCCL adds as it goes
    # A ring's transfers end before its last GEMM, or begin after its first.
    share = 0 if row["schedule"].startswith("bulk") else RING.ranks_per_gemm(tp, TOKENS // tp) / tp
    return whole - adding, transfers, max(cut - adding, transfers + share * (cut - adding)) + adding


def tabulate(rows):
    columns = list(dict.fromkeys((row["tp"], row["recipe"]) for row in rows))
    print("| Site | Schedule |", " | ".join(f"TP={tp} {recipe}" for tp, recipe in columns), "|")
    print("|---" * (2 + len(columns)) + "|")
    for site in dict.fromkeys((row["site"], row["schedule"]) for row in rows):
        cells = [
            " / ".join(f"{row[name][0] / row[name][1]:.2f}" for name in ("with_copies", "without"))
            for row in rows
            if (row["site"], row["schedule"]) == site
        ]
        print("|", " | ".join((*site, *cells)), "|")

    steps = "Whole, µs | In pieces | With signals | Whole and copies | With copies | On the host"
    print(f"\n| Site | Schedule | TP | {steps} |\n" + "|---" * 9 + "|")
    for row in rows:
        (cut, whole), (copying, in_turn) = row["without"], row["with_copies"]
        if row["recipe"] == "per-tensor" and max(cut / whole, copying / in_turn) > 1.1:
            times = (whole, row["unsignalled"][0], cut, in_turn, copying, row["host"])
            cells = (row["site"], row["schedule"], row["tp"], *map(round, times))
            print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
