#!/usr/bin/env python3
"""Times attention, forward and backward, beside Transformer Engine's, at 8,192 tokens in BF16.

Usage: attention.py [ROWS.jsonl]

Needs both installed. They take turns in one process, on the same tensors.
"""

import itertools
import json
import sys

import torch
from grouped_gemm import milliseconds
from transformer_engine.pytorch import DotProductAttention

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


def both(groups: int, widths: tuple[int, int], window: int, packed) -> tuple[Attention, list]:
    """Our layer, and functions that run it and TE's. Each returns the output and the gradients."""
    shapes = ((HEADS, widths[0]), (groups, widths[0]), (groups, widths[1]), (HEADS * widths[1],))
    *inputs, grad = (torch.randn(TOKENS, 1, *shape, device="cuda").bfloat16() for shape in shapes)
    ours, extras = Attention(window=(window, 0)), {}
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

    def step(layer, tensors, grad, keywords):
        leaves = [x.detach().requires_grad_() for x in tensors]

        def run():
            output = layer(*leaves, **keywords)
            return output, *torch.autograd.grad(output, leaves, grad)

        return run

    return ours, [
        step(ours, inputs, grad, extras),
        step(theirs, their_inputs, their_grad, their_extras),
    ]


def main() -> None:
    rows = []
    print("| Case | Kernel | TE | te-backend | Gain | Largest difference |\n" + "|---" * 6 + "|")
    for name, case in CASES.items():
        layer, steps = both(*case)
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
