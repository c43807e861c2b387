"""The linear core: forward, input gradient and weight gradient, written once.

output      = input @ weight        [batch, M, K] @ [batch, K, N]
grad_input  = grad @ weight.T
grad_weight = input.T @ grad
"""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from te_backend_jax import history, plain, recipes
from te_backend_jax.quantized import Fp8Matrix, Granularity, MatrixShape
from te_backend_jax.recipes import DelayedScaling, Recipe

# Fast accumulation drops low bits at every step, so its error grows with the length of the sum.
LONGEST_FAST_SUM = 16384


class Problem(NamedTuple):
    """All that is fixed when a product is traced."""

    recipe: Recipe
    ops: ModuleType  # supplies `cast` and `gemm`
    input_shape: MatrixShape
    weight_shape: MatrixShape
    input_dtype: DTypeLike
    weight_dtype: DTypeLike
    output_dtype: DTypeLike


class Residuals(NamedTuple):
    input: Any  # its FP8 transpose, or itself without `fp8_wgrad`
    weight: Fp8Matrix
    input_amax: Array | None
    state: Array | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def linear(problem: Problem, x: Array, weight: Array, state: Array | None) -> Array:
    """Under delayed scaling, the gradient of `state` is the next step's state."""
    return _forward(problem, x, weight, state, differentiated=False)[0]


# Both passes are jitted, so that layers of one shape share a trace.
@functools.partial(jax.jit, static_argnames=("problem", "differentiated"))
def _forward(
    problem: Problem, x: Array, weight: Array, state: Array | None, differentiated: bool = True
) -> tuple[Array, Residuals]:
    recipe = problem.recipe
    fp8_input = problem.ops.cast(
        x,
        problem.input_shape,
        recipes.input_scaling(recipe),
        rowwise=True,
        transposed=differentiated and recipe.fp8_wgrad,
        expected_amax=_expected_amax(state, recipe, row=0),
    )
    fp8_weight = problem.ops.cast(
        weight,
        problem.weight_shape,
        recipes.weight_scaling(recipe),
        rowwise=differentiated,
        transposed=True,
    )
    output = _gemm(
        problem, fp8_input.rowwise, fp8_weight.transposed, problem.output_dtype, recipe.fast_forward
    )
    kept = fp8_input.transposed if recipe.fp8_wgrad else x
    return output, Residuals(kept, fp8_weight.rowwise, fp8_input.amax, state)


@functools.partial(jax.jit, static_argnames="problem")
def _backward(problem: Problem, saved: Residuals, grad: Array) -> tuple[Array, Array, Array | None]:
    recipe, fast = problem.recipe, problem.recipe.fast_backward
    grad_shape = problem.input_shape._replace(cols=problem.weight_shape.cols)
    fp8_grad = problem.ops.cast(
        grad,
        grad_shape,
        recipes.gradient_scaling(recipe),
        rowwise=True,
        transposed=recipe.fp8_wgrad,
        expected_amax=_expected_amax(saved.state, recipe, row=1),
    )
    grad_input = _gemm(problem, fp8_grad.rowwise, saved.weight, problem.input_dtype, fast)
    if recipe.fp8_wgrad:
        grad_weight = _gemm(problem, saved.input, fp8_grad.transposed, problem.weight_dtype, fast)
    else:
        product = plain.weight_gradient(saved.input, grad, problem.input_shape)
        grad_weight = product.astype(problem.weight_dtype)
    if saved.state is None:
        return grad_input, grad_weight, None
    amax = jnp.array([saved.input_amax, fp8_grad.amax])
    return grad_input, grad_weight, history.next_state(history.read_history(saved.state), amax)


linear.defvjp(_forward, _backward)


def _gemm(problem: Problem, a: Fp8Matrix, b: Fp8Matrix, dtype: DTypeLike, fast: bool) -> Array:
    is_short = math.prod(a.shape.cols) <= LONGEST_FAST_SUM
    fast = fast and is_short and a.granularity is Granularity.TENSOR
    return problem.ops.gemm(a, b, dtype, fast=fast)


def _expected_amax(state: Array | None, recipe: Recipe, row: int) -> Array | None:
    if state is None:
        return None
    assert isinstance(recipe, DelayedScaling)
    return history.expected_amax(history.read_history(state), recipe)[row]
