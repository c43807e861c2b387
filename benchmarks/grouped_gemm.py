#!/usr/bin/env python3
"""Times the grouped GEMM beside one dense cuBLASLt GEMM of the same total size and scaling.

Usage: grouped_gemm.py [ROWS.jsonl] [--held-sms N]

Both sides promote their sums to FP32, and the weight gradient adds into FP32. Its dense twin has
the same operands and one output; "wide" is a second twin, which writes as much as the grouped one.
With --held-sms it gives what each loses while other kernels hold N SMs: see held_sms.py.
"""

import argparse
import json
import statistics
from pathlib import Path

import clock
import held_sms
import torch

from te_backend import BlockwiseScaling, TensorwiseScaling
from te_backend.fp8 import recipes
from te_backend.ops.cast import cast, cast_stack
from te_backend.ops.gemm import gemm
from te_backend.ops.groups import Groups
from te_backend.ops.moe.grouped_gemm import BoundGroupedGemm, grouped_weight_grad
from te_backend.ops.operand import PLAIN, Request

# Experts, input features and output features.
SHAPES = [(8, 4096, 14336), (32, 7168, 2048)] if clock.ON_GPU else [(2, 32, 64)]
RECIPES = {"tensorwise": TensorwiseScaling(), "blockwise": BlockwiseScaling(), "bf16": None}
AVERAGE_TOKENS, BF16 = 2048 if clock.ON_GPU else 16, torch.bfloat16


def uneven_counts(experts: int) -> list[int]:
    """From about a third of the average to five thirds of it."""
    shares = 0.25 + torch.rand(experts, generator=torch.Generator().manual_seed(0))
    counts = (shares / shares.mean() * AVERAGE_TOKENS).long()
    counts[0] += experts * AVERAGE_TOKENS - counts.sum()
    return counts.tolist()


def milliseconds(functions: list, rounds: int = 7, repeats: int = 4) -> list[float]:
    """In turns, since the card's clock follows its power draw."""
    marks = []
    for _ in range(1 + rounds):  # the first round tunes cuBLASLt
        for function in functions:
            function()
            start = clock.mark()
            for _ in range(repeats):
                function()
            marks.append((start, clock.mark()))
    times = [clock.seconds_between(*pair) * 1e3 / repeats for pair in marks[len(functions) :]]
    return [statistics.median(times[index :: len(functions)]) for index in range(len(functions))]


def passes(recipe, experts: int, k: int, n: int) -> dict[str, list]:
    """For each pass, the grouped GEMM and then its dense twins."""
    rows = experts * AVERAGE_TOKENS
    x, grad = (torch.randn(rows, cols, device=clock.DEVICE, dtype=BF16) for cols in (k, n))
    weights = list(torch.randn(experts, n, k, device=clock.DEVICE, dtype=BF16))
    totals = torch.zeros(experts, n, k, device=clock.DEVICE)
    groups = Groups(torch.tensor(uneven_counts(experts), device=clock.DEVICE), rows, x)
    for_x, for_weight, for_grad = (
        Request(rowwise=True, transposed=True, scaling=scaling(recipe)) if recipe else PLAIN
        for scaling in (recipes.input_scaling, recipes.weight_scaling, recipes.gradient_scaling)
    )
    xs, grads = cast(x, for_x.within(groups)), cast(grad, for_grad.within(groups))
    stack = cast_stack(weights, for_weight)
    forward = BoundGroupedGemm(stack.rowwise or weights, (n, k), False, groups, BF16)
    backward = BoundGroupedGemm(stack.transposed or weights, (n, k), True, groups, BF16)
    dense_x, dense_grad, weight = cast(x, for_x), cast(grad, for_grad), cast(weights[0], for_weight)
    wide_x, wide_grad = cast(x[:AVERAGE_TOKENS], for_x), cast(grad.view(-1, experts * n), for_grad)
    outputs = list(totals)

    def dense_weight_grad(a, b, out):
        return lambda: gemm(a.matrix_t(), b.matrix_t(), out.dtype, out=out, accumulate=True)

    return {
        "forward": [
            lambda: forward.of(xs.matrix()),
            lambda: gemm(dense_x.matrix(), weight.matrix(), BF16),
        ],
        "input gradient": [
            lambda: backward.of(grads.matrix()),
            lambda: gemm(dense_grad.matrix(), weight.matrix_t(), BF16),
        ],
        "weight gradient": [
            lambda: grouped_weight_grad(grads.matrix_t(), xs.matrix_t(), groups, outputs, True),
            dense_weight_grad(dense_grad, dense_x, totals[0]),
            dense_weight_grad(wide_grad, wide_x, totals.view(-1, k)),
        ],
    }


def rates(functions: list, operations: int) -> tuple[dict, list[str]]:
    """A row's figures, and its cells."""
    ours, *dense = found = [operations / 1e9 / ms for ms in milliseconds(functions)]
    twins = [f"{rate:.0f} | {ours / rate:.0%}" for rate in dense]
    return {"tflops": list(map(round, found))}, [f"{ours:.0f}", *twins]


def slowdowns(functions: list, sms: int) -> tuple[dict, list[str]]:
    pairs = [held_sms.alone_and_held(function, sms) for function in functions[:2]]
    alone, held = ([round(time * 1e6, 1) for time in side] for side in zip(*pairs, strict=True))
    cells = [f"{a:.0f} | {b / a:.2f}x" for a, b in zip(alone, held, strict=True)]
    return {"held_sms": sms, "alone_us": alone, "held_us": held}, cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="?", type=Path, metavar="ROWS.jsonl")
    held_sms.add_option(parser)
    args, rows = parser.parse_args(), []
    if not clock.ON_GPU:
        print(clock.REHEARSAL)
    heads = ["TFLOP/s", "Dense", "Share", "Wide", "Share"]
    if sms := args.held_sms:
        heads = ["Alone, µs", f"{sms} SMs held", "Dense", f"{sms} SMs held"]
    print("| Experts | Weight | Scaling | Pass |", " | ".join(heads), "|")
    print("|---" * (4 + len(heads)) + "|")
    for experts, k, n in SHAPES:
        operations = 2 * experts * AVERAGE_TOKENS * k * n
        for name, recipe in RECIPES.items():
            for step, functions in passes(recipe, experts, k, n).items():
                figures, cells = slowdowns(functions, sms) if sms else rates(functions, operations)
                rows.append(dict(experts=experts, k=k, n=n, recipe=name, step=step, **figures))
                print(f"| {experts} | {k} x {n} | {name} | {step} |", " | ".join(cells), "|")
    if args.rows:
        args.rows.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
