import functools
from pathlib import Path

import jax
import pytest

import te_backend_jax as te

ROOT = Path(__file__).parents[2]
MATMUL = (((1,), (0,)), ((), ()))
TENSORWISE, BLOCKWISE = te.TensorwiseScaling(), te.BlockwiseScaling()
# The CPU sums in FP32. A GPU is held to docs/recipes.md's bound for precise accumulation.
SUM_ERROR = 2e-6 if jax.default_backend() == "cpu" else 1e-3
IS_OLD_JAX = jax.__version_info__ < (0, 5)  # as Paxml's is

both_recipes = pytest.mark.parametrize(
    "recipe", [TENSORWISE, BLOCKWISE], ids=["tensorwise", "blockwise"]
)


def product(recipe, dimension_numbers=MATMUL, **options):
    return functools.partial(
        te.dot_general, dimension_numbers=dimension_numbers, recipe=recipe, **options
    )


def with_gradients(function):
    """Takes the operands and then the output's gradient. Gives the output and their gradients."""

    def run(*arguments):
        output, backward = jax.vjp(function, *arguments[:-1])
        return output, *backward(arguments[-1])

    return jax.jit(run)
