#!/usr/bin/env python3
"""Times FlashAttention-4 beside the kernel that would otherwise run, forward and backward in BF16.

It runs even where the layer would not choose it, so that the limits in flash4.py can be checked.
"""

import sys
from functools import partial

import torch
from grouped_gemm import milliseconds

from te_backend import Attention
from te_backend.attention import flash4

CASES = {  # tokens, batch, heads, key heads, head dimensions, the layer's settings
    "8,192 x 1, head dimension 128": (8192, 1, 32, 8, (128, 128), {}),
    "4,096 x 2, head dimension 64": (4096, 2, 32, 8, (64, 64), {}),
    "4,096 x 1, MLA's 128 heads of 192/128": (4096, 1, 128, 128, (192, 128), {}),
    "8,192 x 1, window of 4,096": (8192, 1, 32, 8, (128, 128), {"window": (4095, 0)}),
    "8,192 x 1, deterministic": (8192, 1, 32, 8, (128, 128), {"deterministic": True}),
    "4,096 x 2, 16 heads of 256": (4096, 2, 16, 8, (256, 256), {}),
    "2,048 x 1, head dimension 128": (2048, 1, 32, 8, (128, 128), {}),
}


def step(layer: Attention, inputs: list[torch.Tensor], grad: torch.Tensor) -> None:
    torch.autograd.grad(layer(*inputs), inputs, grad)


def main() -> None:
    if not (torch.cuda.is_available() and flash4.is_installed()):
        sys.exit("error: this needs a GPU, and te-backend[flash4]")
    flash4._is_faster = lambda *_: True
    torch.autograd.set_multithreading_enabled(False)
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    print("| Case | Otherwise | FlashAttention-4 | Speedup |\n" + "|---" * 4 + "|")
    for name, (tokens, batch, heads, groups, (qk_dim, v_dim), settings) in CASES.items():
        shapes = (heads, qk_dim), (groups, qk_dim), (groups, v_dim)
        inputs = [draw(tokens, batch, *shape).requires_grad_() for shape in shapes]
        grad, steps = draw(tokens, batch, heads * v_dim), []
        for kernels in (("flash4",), ("cudnn", "flash")):
            layer = Attention(**settings)
            layer._kernels = kernels
            steps.append(partial(step, layer, inputs, grad))
        ours, other = milliseconds(steps, rounds=7, repeats=8)
        print(f"| {name} | {other:.2f} | {ours:.2f} | {other / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
