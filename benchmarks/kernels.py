#!/usr/bin/env python3
"""Each memory-bound kernel's rate at Llama-8B shapes, as a share of the card's own copy rate.

A kernel's bytes are what it must read and write once. A pass that measures amax counts its read.
Calls rotate over several inputs, so that none is found in the cache, and are replayed in a graph.
With --held-sms N it gives what each loses while other kernels hold N SMs: see held_sms.py.
A second table then has the norms' backward at several widths, and attention.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from functools import partial

import clock
import held_sms
import torch

from te_backend import Attention
from te_backend.ops import latent_rope
from te_backend.ops.activation import Activation, Function, activation_backward, activation_forward
from te_backend.ops.cast import cast, sum_rows
from te_backend.ops.cross_entropy import cross_entropy_backward, softmax_statistics
from te_backend.ops.dropout import Dropout, bias_dropout_add
from te_backend.ops.norm import Norm, norm_backward, norm_forward, norm_rebuild
from te_backend.ops.operand import PLAIN, Request, Scaling
from te_backend.ops.qk_norm import qk_norm_backward, qk_norm_forward
from te_backend.ops.quantized import E4M3, Granularity
from te_backend.ops.rope import Rotation, gather_heads
from te_backend.optimizer import FusedAdam, l2_norm, scale

if clock.ON_GPU:
    TOKENS, HIDDEN, FFN, VOCABULARY, GROUPS, QUERIES, WIDTH = 8192, 4096, 14336, 128256, 8, 4, 128
    INPUT_SETS, COPIED = 4, 1 << 29
    NORM_WIDTHS = (768, 2048, 4096, 7168, 16384)
else:
    TOKENS, HIDDEN, FFN, VOCABULARY, GROUPS, QUERIES, WIDTH = 16, 32, 64, 128, 1, 2, 16
    INPUT_SETS, COPIED = 1, 1 << 16
    NORM_WIDTHS = (HIDDEN,)
SWIGLU = Activation(Function.SILU, gated=True)


def median_seconds(run) -> float:
    times = []
    for _ in range(9):
        run()
        start = clock.mark()
        run()
        times.append(clock.seconds_between(start, clock.mark()))
    return statistics.median(times)


def replayable(calls) -> Callable[[], object]:
    def run() -> list:
        return [call() for call in calls]  # all kept, so that no two share memory

    run()
    if not clock.ON_GPU:
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def random(*shape: int, dtype=torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device=clock.DEVICE, dtype=dtype)


def layer_kernels(scaling: Scaling | None):
    """(name, bytes, call) for one set of inputs."""
    rowwise, transposed, both = (
        Request(rowwise=r, transposed=t, scaling=scaling) if scaling else PLAIN
        for r, t in ((True, False), (False, True), (True, True))
    )
    one = 1 if scaling else 2  # bytes written for an element in one layout; both layouts take 2
    passes = 2 if scaling and scaling.measure and scaling.granularity is Granularity.TENSOR else 1
    x, addend, grad = (random(TOKENS, HIDDEN) for _ in range(3))
    hidden, grad_hidden = random(TOKENS, 2 * FFN), random(TOKENS, FFN)
    norm = Norm(random(HIDDEN), None, 1e-5, False)
    normalized, kept = norm_forward(x, norm, rowwise)
    again = transposed._replace(scaling=normalized.scaling)
    rebuild = again if scaling else PLAIN
    rotation = Rotation(random(TOKENS, WIDTH, dtype=torch.float32))
    packed = random(TOKENS, 1, GROUPS, QUERIES + 2, WIDTH)
    parts = packed.split((QUERIES, 1, 1), 3)
    grad_parts = [part.contiguous() for part in parts]
    qk_norms = [Norm(random(WIDTH), None, 1e-5, False)] * 2
    u, f, q = x.numel(), grad_hidden.numel(), packed.numel()
    qk = q - parts[2].numel()

    if scaling:
        yield "cast, both layouts", u * (2 * passes + 2), partial(cast, x, both)
    yield "norm", u * (2 * passes + one), partial(norm_forward, x, norm, rowwise)
    yield "add + norm", u * (4 + 2 * passes + one), partial(norm_forward, x, norm, rowwise, addend)
    yield "norm, rebuilt", u * (2 + one), partial(norm_rebuild, kept, norm, rebuild)
    yield "SwiGLU", f * (4 * passes + one), partial(activation_forward, hidden, SWIGLU, rowwise)
    _, kept_hidden = activation_forward(hidden, SWIGLU, rowwise)
    backward = partial(activation_backward, grad_hidden, kept_hidden, SWIGLU, both, rebuild)
    yield "SwiGLU backward", f * (6 + 2 * (passes - 1) + 4 + one), backward
    pack = partial(gather_heads, grad_parts, rotation, both, inverse=True, grouped=True)
    yield "RoPE backward", q * (2 * passes + 2), pack
    pack = partial(qk_norm_backward, grad_parts, parts, qk_norms, rotation, both)
    yield "QK norm + RoPE backward", (q + qk) * 2 * passes + q * 2, pack
    dropout = Dropout.draw(0.1, x.device)
    backward = partial(bias_dropout_add, grad, None, None, dropout, both._replace(column_sums=True))
    yield "dropout backward", u * (2 * passes + 2), backward
    if not scaling:
        forward = partial(bias_dropout_add, x, norm.weight, addend, dropout, PLAIN)
        yield "bias + dropout + add", u * 6, forward
        yield "QK norm + RoPE", qk * 4, partial(qk_norm_forward, parts, qk_norms, rotation)
        yield "RoPE", q * 4, partial(gather_heads, parts, rotation, PLAIN)
        yield "norm backward", u * 8, partial(norm_backward, grad, kept, norm, addend)
    yield from latent_kernels(both, passes)


def latent_kernels(request: Request, passes: int):
    """MLA's, with heads that are half as wide again for their rotary features."""
    heads, rotary = (TOKENS, 1, GROUPS * QUERIES), WIDTH // 2
    rotation = latent_rope.LatentRotation(random(TOKENS, rotary), random(TOKENS, rotary))
    queries, values = random(*heads, WIDTH + rotary), random(*heads, WIDTH)
    q, v = queries.numel(), values.numel()
    backward = partial(latent_rope.rotate_queries_backward, queries, rotation, request)
    yield "MLA queries backward", q * (2 * passes + 2), backward
    backward = partial(latent_rope.split_keys_backward, queries, values, rotation, request)
    yield "MLA keys backward", 2 * v * (2 * passes + 2) + 2 * (q - v), backward
    if not request.scaling:
        forward = partial(latent_rope.rotate_queries, queries, rotation, may_overwrite=True)
        yield "MLA queries", 4 * (q - v), forward
        packed, shared = random(*heads, 2 * WIDTH), random(TOKENS, 1, 1, rotary)
        forward = partial(latent_rope.split_keys, packed, shared, WIDTH, rotation)
        yield "MLA keys", 6 * v + 2 * q, forward


def other_kernels():
    logits, labels = (
        random(TOKENS, VOCABULARY),
        torch.randint(VOCABULARY, (TOKENS,), device=clock.DEVICE),
    )
    yield "cross entropy", logits.nbytes, partial(softmax_statistics, logits, labels, 0)
    logsumexp = softmax_statistics(logits, labels, 0)[0]
    backward = partial(
        cross_entropy_backward, logits.clone(), labels, 0, logsumexp, logsumexp, PLAIN
    )
    yield "cross entropy backward", 2 * logits.nbytes, backward

    shapes = [
        (GROUPS * (QUERIES + 2) * WIDTH, HIDDEN),
        (HIDDEN, HIDDEN),
        (2 * FFN, HIDDEN),
        (HIDDEN, FFN),
        (HIDDEN,),
    ]
    parameters, grads = ([random(*s, dtype=torch.float32) for s in shapes] for _ in range(2))
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    size = sum(parameter.nbytes for parameter in parameters)
    yield "Adam", 7 * size, FusedAdam(parameters).step
    narrow = [parameter.bfloat16() for parameter in parameters]
    for parameter, grad in zip(narrow, grads, strict=True):
        parameter.grad = grad.bfloat16()
    moments = dict(exp_avg_dtype=torch.bfloat16, exp_avg_sq_dtype=torch.bfloat16)
    precision_aware = FusedAdam(narrow, master_weights=True, store_param_remainders=True, **moments)
    yield "Adam, all in 16 bits", 9 * size // 2, precision_aware.step
    yield "gradient norm", size, partial(l2_norm, grads)
    yield (
        "gradient scaling",
        2 * size,
        partial(scale, grads, grads, torch.ones(1, device=clock.DEVICE)),
    )


def norm_gradients():
    """Each norm's whole backward, with the sums of its parameters' gradients."""

    def backward(total: torch.Tensor, *arguments: object) -> torch.Tensor:
        grad_input, *partial_sums = norm_backward(*arguments)
        for each in partial_sums:
            if each is not None:
                sum_rows(each, total, accumulate=True)
        return grad_input

    for width, name in itertools.product(NORM_WIDTHS, ("RMSNorm", "LayerNorm")):
        norm = Norm(random(width), random(width) if name == "LayerNorm" else None, 1e-5, False)
        x, grad, addend = (random(TOKENS, width) for _ in range(3))
        total, (_, kept) = torch.zeros(width, device=x.device), norm_forward(x, norm, PLAIN)
        call = partial(backward, total, grad, kept, norm, addend)
        yield f"{name} backward, {width:,} features", 4 * x.nbytes, call


def attention_kernels():
    """Causal, forward and backward."""

    def both_passes(layer: Attention, heads: list[torch.Tensor], grad: torch.Tensor) -> object:
        return torch.autograd.grad(layer(*heads), heads, grad)

    for name, fp8 in (("attention in BF16", False), ("attention in FP8", True)):
        counts = (GROUPS * QUERIES, GROUPS, GROUPS)
        heads = [random(TOKENS, 1, count, WIDTH).requires_grad_() for count in counts]
        grad = random(TOKENS, 1, counts[0] * WIDTH)
        yield name, partial(both_passes, Attention(fp8=fp8), heads, grad)


def share_of(copy_rate: float, run: Callable[[], object], size: int) -> str:
    time = median_seconds(run) / INPUT_SETS
    return f"{size / time / copy_rate:.0%} ({time * 1e6:.0f} µs)"


def slowdown(sms: int, run: Callable[[], object], _: int = 0, calls: int = INPUT_SETS) -> str:
    alone, held = held_sms.alone_and_held(run, sms)
    return f"{held / alone:.2f}x ({alone / calls * 1e6:.0f} µs)"


def measure(make_kernels, cell: Callable[..., str]) -> dict[str, str]:
    cells = {}
    for sets in zip(*(make_kernels() for _ in range(INPUT_SETS)), strict=True):
        name, size, _ = sets[0]
        cells[name] = cell(replayable([call for *_, call in sets]), size)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    held_sms.add_option(parser)
    sms = parser.parse_args().held_sms
    print(torch.cuda.get_device_name() if clock.ON_GPU else clock.REHEARSAL)
    if sms:
        print(f"The time while {sms} SMs are held, over the time alone, which is in brackets\n")
        cell = partial(slowdown, sms)
    else:
        # Timed outside a graph, inside which a copy goes to a slower engine.
        source, target = random(COPIED), random(COPIED)
        copy_rate = 2 * source.nbytes / median_seconds(partial(target.copy_, source))
        print(f"It copies {copy_rate / 1e12:.2f} TB/s\n")
        cell = partial(share_of, copy_rate)
    amax = torch.full((1,), 5.0, device=clock.DEVICE)
    scalings = {
        "BF16": None,
        "delayed": Scaling(E4M3, measure=False, expected=amax, record=amax.clone()),
        "tensorwise": Scaling(E4M3),
        "blockwise": Scaling(E4M3, Granularity.ROW_BLOCK),
    }
    columns = {name: measure(partial(layer_kernels, s), cell) for name, s in scalings.items()}
    columns["BF16"].update(measure(other_kernels, cell))
    print("| Kernel |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    for name in {**columns["delayed"], **columns["BF16"]}:
        print(f"| {name} |", " | ".join(column.get(name, "") for column in columns.values()), "|")
    if sms:
        cells = measure(norm_gradients, cell)
        cells |= {name: slowdown(sms, call, calls=1) for name, call in attention_kernels()}
        print(f"\n| Kernel | {sms} SMs held |\n|---|---|")
        for name, text in cells.items():
            print(f"| {name} | {text} |")


if __name__ == "__main__":
    main()
