#!/usr/bin/env python3
"""Times the GEMMs of a gated MLP with and without our kernel's gather and epilogues.

Usage: epilogues.py [ROWS.jsonl]

Each chain of kernels runs back to back, in turns with its rivals, so that the GPU is at its power
limit. A dense MLP's separate kernels follow cuBLASLt's GEMM. It needs a Hopper GPU.
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import clock
import torch

from te_backend import BlockwiseScaling, DelayedScaling, TensorwiseScaling
from te_backend.fp8 import recipes
from te_backend.ops.activation import Activation, Function, activation_backward, activation_forward
from te_backend.ops.cast import cast, cast_stack
from te_backend.ops.gemm import gemm
from te_backend.ops.groups import Groups
from te_backend.ops.moe.activated_gemm import gemm_activation, gemm_activation_backward
from te_backend.ops.moe.grouped_gemm import BoundGroupedGemm
from te_backend.ops.moe.permute import permute
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.ops.operand import PLAIN, Request

RECIPES = dict(
    blockwise=BlockwiseScaling(),
    tensorwise=TensorwiseScaling(),
    delayed=DelayedScaling(),
    bf16=None,
)
# name: tokens, experts, top-k, features, hidden features, and the recipes to time
MODELS = {
    "Qwen3-30B-A3B": (8192, 16, 8, 2048, 768, ["blockwise", "delayed", "bf16"]),
    "DeepSeek-V3": (4096, 16, 8, 7168, 2048, ["blockwise", "bf16"]),
    "gpt-oss-20b": (8192, 8, 4, 2880, 2880, ["tensorwise"]),
    "Llama 3.2 1B": (8192, 1, 1, 2048, 8192, ["tensorwise", "blockwise"]),
    "Llama 3 8B": (8192, 1, 1, 4096, 14336, ["delayed", "blockwise"]),
}
SWIGLU = Activation(Function.SILU, gated=True)
TURNS, TURN_SECONDS = 4, 0.04

Chains = dict[str, Callable[[], object]]


def microseconds(chains: Chains) -> dict[str, int]:
    def timed(chain: Callable[[], object], repeats: int) -> tuple[clock.Mark, clock.Mark]:
        start = clock.mark()
        for _ in range(repeats):
            chain()
        return start, clock.mark()

    first = next(iter(chains.values()))
    timed(first, 20)  # This also tunes cuBLASLt.
    repeats = round(5 * TURN_SECONDS / clock.seconds_between(*timed(first, 5))) + 1
    turns = [[timed(chain, repeats) for chain in chains.values()] for _ in range(1 + TURNS)]
    seconds = [[clock.seconds_between(*pair) for pair in turn] for turn in turns[1:]]
    medians = map(statistics.median, zip(*seconds, strict=True))
    return {name: round(time / repeats * 1e6) for name, time in zip(chains, medians, strict=True)}


def passes(
    recipe_name: str, tokens: int, experts: int, top_k: int, features: int, hidden: int
) -> Iterator[tuple[str, Chains]]:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    def request(scaling_of: Callable, rowwise: bool = True, transposed: bool = False) -> Request:
        if recipe is None:
            return PLAIN
        scaling = scaling_of(recipe)
        if recipe_name == "delayed" and scaling_of is not recipes.weight_scaling:
            amax = torch.full((experts,), 30.0, device="cuda")
            scaling = scaling._replace(measure=False, expected=amax, record=amax.clone())
        return Request(rowwise=rowwise, transposed=transposed, scaling=scaling)

    recipe, rows, x = RECIPES[recipe_name], tokens * top_k, draw(tokens, features)
    chosen = torch.rand(tokens, experts, device="cuda").argsort() < top_k
    order = TokenPermutation.of_choices(chosen, rows)
    groups, is_dense = Groups(order.counts, rows, x), experts == 1
    weights = None if is_dense else torch.rand(rows, device="cuda")
    grad_weights = None if is_dense else torch.empty_like(weights)
    of_input = request(recipes.input_scaling)
    of_grad = request(recipes.gradient_scaling, transposed=True)
    again = request(recipes.input_scaling, rowwise=False, transposed=True)
    of_weight = request(recipes.weight_scaling, transposed=True)
    first, second = (
        list(draw(experts, 2 * hidden, features) / 50),
        list(draw(experts, features, hidden)),
    )
    up, down = (
        BoundGroupedGemm(
            cast_stack(stack, of_weight)[1 + input_grad] if recipe else stack,
            stack[0].shape,
            input_grad,
            groups,
            x.dtype,
        )
        for stack, input_grad in ((first, False), (second, True))
    )
    forward = SWIGLU, of_input.within(groups), weights
    backward = SWIGLU, of_grad.within(groups), again.within(groups), weights, grad_weights

    def rows_of(wanted: Request) -> object:
        return permute(x, order, wanted.within(groups)).matrix()

    def gathered_grad() -> tuple[BoundGroupedGemm, object]:
        permute(x, order, of_grad._replace(rowwise=False, groups=groups))  # for the weight gradient
        own = cast(x, of_grad._replace(transposed=False)).matrix()
        return down._replace(token_of_row=order.token_of_row), own

    _, kept = activation_forward(up.of(rows_of(of_input)), *forward)
    if is_dense:
        w1, w2 = cast(first[0], of_weight).matrix(), cast(second[0], of_weight).matrix_t()
        a, grad = cast(x, of_input).matrix(), cast(x, of_grad).matrix()
        own_a, own_grad = rows_of(of_input), rows_of(of_grad)
        yield (
            "forward",
            {
                "separate": lambda: activation_forward(gemm(a, w1, x.dtype), SWIGLU, of_input),
                "epilogue": lambda: gemm_activation(up, own_a, *forward),
            },
        )
        if recipe_name != "tensorwise":
            yield (
                "backward",
                {
                    "separate": lambda: activation_backward(
                        gemm(grad, w2, x.dtype), kept, SWIGLU, of_grad, again
                    ),
                    "epilogue": lambda: gemm_activation_backward(down, own_grad, kept, *backward),
                },
            )
        return

    chains: Chains = {
        "separate": lambda: activation_forward(up.of(rows_of(of_input)), *forward),
        "epilogue": lambda: gemm_activation(up, rows_of(of_input), *forward),
    }
    gathering = up._replace(token_of_row=order.token_of_row)
    if recipe_name in ("blockwise", "bf16"):
        chains["gather"] = lambda: activation_forward(
            gathering.of(cast(x, of_input).matrix()), *forward
        )
        chains["both"] = lambda: gemm_activation(gathering, cast(x, of_input).matrix(), *forward)
    yield "forward", chains
    if recipe_name != "tensorwise":
        chains = {
            "separate": lambda: activation_backward(down.of(rows_of(of_grad)), kept, *backward),
            "epilogue": lambda: gemm_activation_backward(down, rows_of(of_grad), kept, *backward),
        }
        if recipe_name == "blockwise":
            chains["gather"] = lambda: activation_backward(
                BoundGroupedGemm.of(*gathered_grad()), kept, *backward
            )
            chains["both"] = lambda: gemm_activation_backward(*gathered_grad(), kept, *backward)
        yield "backward", chains


def main() -> None:
    if not clock.ON_GPU:
        sys.exit("This benchmark needs a Hopper GPU.")
    columns, rows = ("separate", "gather", "epilogue", "both"), []
    print(
        "| Model | Recipe | Pass | Separate, µs | Gather | Epilogue | Both |\n" + "|---" * 7 + "|"
    )
    for model, (*sizes, names) in MODELS.items():
        for recipe in names:
            for step, chains in passes(recipe, *sizes):
                times = microseconds(chains)
                rows.append(dict(model=model, recipe=recipe, step=step, **times))
                cells = " | ".join(str(times.get(column, "")) for column in columns)
                print(f"| {model} | {recipe} | {step} | {cells} |", flush=True)
    if sys.argv[1:]:
        Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
