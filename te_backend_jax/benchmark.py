"""Times a Llama-8B MLP, forward and backward, beside JAX in BF16 and Flax's own FP8.

It prints a line of JSON for each variant. Those on our kernels are left out where they cannot run.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.linen.fp8_ops import Fp8DirectDotGeneralOp
from jax import Array

import te_backend_jax as te
from te_backend_jax import kernels
from te_backend_jax.linen import COLLECTION, DotGeneral

RECIPES = {
    "tensorwise": te.TensorwiseScaling(),
    "tensorwise, fast_forward": te.TensorwiseScaling(fast_forward=True),  # as Flax accumulates
    "delayed": te.DelayedScaling(),
    "blockwise": te.BlockwiseScaling(),
}


class Mlp(nn.Module):
    hidden: int
    dot_general_cls: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = functools.partial(
            nn.Dense, use_bias=False, param_dtype=x.dtype, dot_general_cls=self.dot_general_cls
        )
        gate, up = jnp.split(dense(2 * self.hidden)(x), 2, axis=-1)
        return dense(x.shape[-1])(nn.silu(gate) * up)


def variants() -> Iterator[tuple[str, Any, bool]]:
    """Each has a name and a `dot_general_cls`, and says whether it runs on our kernels."""
    yield "bf16", None, False
    yield "flax fp8", Fp8DirectDotGeneralOp, False
    has_kernels = bool(kernels.library_path()) and not kernels.why_not_on_this_machine()
    for name, recipe in RECIPES.items():
        yield name, functools.partial(DotGeneral, recipe), False
        if has_kernels:
            yield f"{name}, kernels", functools.partial(DotGeneral, recipe), True


def trace_step(model: Mlp, x: Array, grad: Array, weights: Any) -> tuple[Any, Any]:
    """The step before it is compiled, and its variables."""

    def step(variables: Any, x: Array, grad: Array) -> Any:
        output, backward = jax.vjp(model.apply, variables, x)
        return output, *backward(grad)

    def scaling_state(x: Array) -> Any:
        return {
            name: part
            for name, part in model.init(jax.random.key(0), x).items()
            if name != "params"
        }

    variables = {**jax.jit(scaling_state)(x), "params": weights}
    return jax.jit(step).lower(variables, x, grad), variables


def warm_step(compiled: Any, variables: Any, x: Array, grad: Array) -> Callable[[], Any]:
    for _ in range(3 if COLLECTION in variables else 0):  # Delayed scales need a history.
        variables[COLLECTION] = compiled(variables, x, grad)[1][COLLECTION]
    return functools.partial(compiled, variables, x, grad)


def milliseconds(step: Callable[[], Any], repeats: int) -> float:
    jax.block_until_ready(step())
    start = time.perf_counter()
    for _ in range(repeats):
        results = step()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) * 1000 / repeats


def largest_error(results: Any, reference: Any) -> float:
    """The relative L2 error, of the output or of a gradient."""
    ours, theirs = (
        [each.astype(jnp.float32) for each in (output, grad_x, *jax.tree.leaves(grads["params"]))]
        for output, grads, grad_x in (results, reference)
    )
    errors = [
        jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)
    ]
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"tokens": 8192, "width": 4096, "hidden": 14336, "rounds": 7, "repeats": 10}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    if min(vars(flags).values()) < 1:
        parser.error("every number must be 1 or more")

    x, grad = jax.random.normal(jax.random.key(1), (2, flags.tokens, flags.width), jnp.bfloat16)
    weights = jax.jit(Mlp(flags.hidden, None).init)(jax.random.key(0), x)["params"]
    steps = {}
    for name, dot_general_cls, on_kernels in variants():  # XLA times GEMMs, so one at a time.
        os.environ[kernels.SWITCH] = str(int(on_kernels))
        start = time.perf_counter()
        lowered, variables = trace_step(Mlp(flags.hidden, dot_general_cls), x, grad, weights)
        steps[name] = warm_step(lowered.compile(), variables, x, grad)
        print(f"compiled {name} in {time.perf_counter() - start:.0f} s", file=sys.stderr)

    # The variants take turns, so that a drifting clock hits them all.
    rounds = [
        {name: milliseconds(step, flags.repeats) for name, step in steps.items()}
        for _ in range(flags.rounds)
    ]
    times = {name: statistics.median(each[name] for each in rounds) for name in steps}
    for name, step in steps.items():
        line = {
            "variant": name,
            "milliseconds": round(times[name], 3),
            "speed_over_bf16": round(times["bf16"] / times[name], 3),
            "speed_over_flax_fp8": round(times["flax fp8"] / times[name], 3),
            "error_from_bf16": round(largest_error(step(), steps["bf16"]()), 4),
            "device": jax.devices()[0].device_kind,
            "jax": jax.__version__,
        }
        print(json.dumps({**line, **vars(flags)}), flush=True)


if __name__ == "__main__":
    main()
