#!/usr/bin/env python3
"""Times attention, forward and backward, beside Transformer Engine's, at 8,192 tokens.

Usage: attention.py [ROWS.jsonl]

Needs both installed. They take turns in one process, on the same tensors.
"""

import contextlib
import itertools
import json
import sys

import torch
from grouped_gemm import milliseconds
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch import DotProductAttention, autocast

from te_backend import Attention, Packing

TOKENS, HEADS = 8192, 32
DOCUMENTS = [2900, 130, 1500, 777, 2048, 41, 796]
CASES = {  # key heads, widths, window, lengths and slots of packed sequences
    "causal": (8, (128, 128), -1, None),
    "packed": (8, (128, 128), -1, (DOCUMENTS, DOCUMENTS)),
    "packed, with gaps": (8, (128, 128), -1, ([n - 7 for n in DOCUMENTS], DOCUMENTS)),
    "window of 1,024": (8, (128, 128), 1023, None),
    "window of 4,096": (8, (128, 128), 4095, None),
    "widths 192/128": (HEADS, (192, 128), -1, None),
}
FP8_CASES = {  # the same, and whether TE has FP8 attention for it on Hopper; if not, it runs BF16
    "FP8, causal": (CASES["causal"], True),
    "FP8, width 64": ((8, (64, 64), -1, None), False),
    "FP8, packed": (CASES["packed"], False),
    "FP8, window of 4,096": (CASES["window of 4,096"], False),
}


def both(case: tuple, fp8: bool, te_has_fp8: bool) -> tuple[Attention, list]:
    """Our layer, and functions that run it and TE's. Each returns the output and the gradients."""
    groups, widths, window, packed = case
    shapes = ((HEADS, widths[0]), (groups, widths[0]), (groups, widths[1]), (HEADS * widths[1],))
    *inputs, grad = (torch.randn(TOKENS, 1, *shape, device="cuda").bfloat16() for shape in shapes)
    ours, extras = Attention(window=(window, 0), fp8=fp8), {}
    theirs = DotProductAttention(HEADS, widths, num_gqa_groups=groups, window_size=(window, 0))
    their_inputs, their_grad, their_extras = inputs, grad, {}
    if packed:
        sums, slots = (
            torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device="cuda")
            for sizes in packed
        )
        longest = max(packed[0])
        extras["packing"] = Packing(sums, longest, slots)
        *their_inputs, their_grad = (x[:, 0] for x in (*inputs, grad))
        their_extras = dict(qkv_format="thd", attn_mask_type="padding_causal")
        their_extras["pad_between_seqs"] = packed[0] != packed[1]  # or TE waits for the GPU to see
        for side in ("q", "kv"):
            their_extras[f"cu_seqlens_{side}"], their_extras[f"max_seqlen_{side}"] = sums, longest
            their_extras[f"cu_seqlens_{side}_padded"] = slots

    def step(layer, tensors, grad, keywords, context=contextlib.nullcontext):
        leaves = [x.detach().requires_grad_() for x in tensors]

        def run():
            with context():
                output = layer(*leaves, **keywords)
            return output, *torch.autograd.grad(output, leaves, grad)

        return run

    recipe = DelayedScaling(fp8_dpa=True, amax_history_len=16)
    in_fp8 = [lambda: autocast(recipe=recipe)] * te_has_fp8
    return ours, [
        step(ours, inputs, grad, extras),
        step(theirs, their_inputs, their_grad, their_extras, *in_fp8),
    ]


def main() -> None:
    rows = []
    print("| Case | Kernel | TE | te-backend | Gain | Largest difference |\n" + "|---" * 6 + "|")
    cases = {name: (case, False) for name, case in CASES.items()} | FP8_CASES
    for name, (case, te_has_fp8) in cases.items():
        layer, steps = both(case, name in FP8_CASES, te_has_fp8)
        for _ in range(3):  # TE's delayed scales need a history.
            steps[1]()
        pairs = zip(*(step() for step in steps), strict=True)
        gaps = [(a.flatten() - b.flatten()).float().norm() / b.float().norm() for a, b in pairs]
        gap = torch.stack(gaps).max().item()
        ours, theirs = milliseconds(steps, rounds=15, repeats=8)
        rows.append(dict(case=name, kernel=layer.kernel, te_ms=theirs, ms=ours, difference=gap))
        times = f"{theirs:.3f} | {ours:.3f} | {theirs / ours:.2f}x"
        print(f"| {name} | {layer.kernel} | {times} | {gap:.1e} |", flush=True)
    if sys.argv[1:]:
        with open(sys.argv[1], "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    main()
