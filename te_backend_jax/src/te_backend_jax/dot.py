"""`dot_general`: checks a contraction, and puts its axes in the order that the core takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from te_backend_jax import core, history, kernels, meshes, plain
from te_backend_jax.quantized import MatrixShape
from te_backend_jax.recipes import DelayedScaling, Recipe

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.dot_general` in FP8, and so are both of its gradients.

    Args:
        lhs: The activations, in bfloat16, float16 or float32.
        rhs: The weights, in one of the same dtypes.
        dimension_numbers: As in JAX.
        precision: None or JAX's default, since the recipe sets the precision.
        preferred_element_type: The result's dtype, which is otherwise that of the operands.
        recipe: `TensorwiseScaling()` or `BlockwiseScaling()`.
        out_sharding: As in JAX, for a mesh with explicit axes.
    """
    if isinstance(recipe, DelayedScaling):
        raise TypeError(
            "DelayedScaling has state, which a function cannot keep; use "
            "te_backend_jax.linen.DotGeneral or te_backend_jax.nnx.DotGeneral"
        )
    return stateful_dot_general(
        lhs,
        rhs,
        dimension_numbers,
        precision,
        preferred_element_type,
        recipe=recipe,
        state=None,
        out_sharding=out_sharding,
    )


def stateful_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe,
    state: Array | None,
    out_sharding: Any = None,
) -> Array:
    """`dot_general` under any recipe. Only delayed scaling has a `state`."""
    check_recipe(recipe)
    if isinstance(recipe, DelayedScaling):
        assert state is not None
        history.check_state(state, recipe)
    _check_precision(precision)
    lhs, rhs = _as_array(lhs), _as_array(rhs)
    _check_dtype("lhs", lhs.dtype)
    _check_dtype("rhs", rhs.dtype)
    if preferred_element_type is None:
        preferred_element_type = jnp.promote_types(lhs.dtype, rhs.dtype)
    _check_dtype("preferred_element_type", dtype := jnp.dtype(preferred_element_type))

    # JAX's own product refuses a bad contraction, and says how the result is sharded.
    options = {} if out_sharding is None else {"out_sharding": out_sharding}
    result = jax.eval_shape(
        lambda a, b: lax.dot_general(
            a.astype(dtype), b.astype(dtype), dimension_numbers, **options
        ),
        lhs,
        rhs,
    )
    product = functools.partial(_contract, dimension_numbers, recipe, dtype)
    return meshes.call(product, (lhs, rhs, state), result)


def _as_array(x: ArrayLike) -> Array:
    """Under `jit` and `vmap`, a custom gradient fails on a NumPy array unless it is copied."""
    return jnp.array(x, copy=isinstance(x, jax.core.Tracer))


def check_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"the recipe is {recipe!r}; pass TensorwiseScaling(), BlockwiseScaling() or "
            "DelayedScaling() from te_backend_jax"
        )


def _check_precision(precision: Any) -> None:
    for each in precision if isinstance(precision, tuple | list) else [precision]:
        if each not in (None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT):
            raise ValueError(
                f"precision is {precision!r}, which an FP8 product cannot give; leave it out, "
                "or keep this layer on jax.lax.dot_general"
            )


def _check_dtype(name: str, dtype: DTypeLike) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype}; an FP8 product takes bfloat16, float16 or float32")


def _contract(
    dimension_numbers: lax.DotDimensionNumbers,
    recipe: Recipe,
    dtype: DTypeLike,
    lhs: Array,
    rhs: Array,
    state: Array | None,
) -> Array:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    lhs_free = [axis for axis in range(lhs.ndim) if axis not in (*lhs_batch, *lhs_summed)]
    rhs_free = [axis for axis in range(rhs.ndim) if axis not in (*rhs_batch, *rhs_summed)]
    x, input_shape = _as_matrices(lhs, lhs_batch, lhs_free, lhs_summed)
    weight, weight_shape = _as_matrices(rhs, rhs_batch, rhs_summed, rhs_free)
    ops = kernels if kernels.are_chosen(input_shape, weight_shape) else plain
    problem = core.Problem(recipe, ops, input_shape, weight_shape, x.dtype, weight.dtype, dtype)
    return core.linear(problem, x, weight, state)


def _as_matrices(x: Array, *sides: Any) -> tuple[Array, MatrixShape]:
    """`sides` are the axes of the batch, the rows and the columns."""
    shape = MatrixShape(*(tuple(x.shape[axis] for axis in side) for side in sides))
    return x.transpose([axis for side in sides for axis in side]), shape
