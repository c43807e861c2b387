"""The state of delayed scaling, which a training step replaces with its gradient.

A gradient's amax is known only in the backward pass, whose one way out is a gradient. JAX sums
those over all uses of a layer, and training loops sum or average them over microbatches and
devices. So the state is stored in a form that still reads right after that. It has a row for the
input and one for the output's gradient, each in four parts:

    entries   the history that the last step used, newest first, times the number of uses
    counts    for each FP32 exponent, how many uses in that step met an amax with it
    sums      for each FP32 exponent, the sum of those amaxes
    squares   for each FP32 exponent, the sum of their mantissas' squares

The step's entry comes from the amaxes with the highest exponent. If they are equal within
rounding, it is their mean. Otherwise it is the next power of two, which none of them exceeds.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from te_backend_jax.recipes import DelayedScaling
from te_backend_jax.rounding import MANTISSA, is_usable

EXPONENTS = 256
# The power of two at which each exponent's values begin. The first and last hold no usable amax.
BASES = np.ldexp(np.float32(1), np.arange(EXPONENTS).clip(1, 254) - 127)
NO_SPREAD = 4e-6  # the variance of equal mantissas, after the rounding of their sums


def state_shape(recipe: DelayedScaling) -> tuple[int, int]:
    return 2, recipe.history_length + 3 * EXPONENTS


def empty_state(recipe: DelayedScaling) -> Array:
    return jnp.zeros(state_shape(recipe), jnp.float32)


def check_state(state: Array, recipe: DelayedScaling) -> None:
    if state.dtype != jnp.float32:
        raise TypeError(f"the amax history is in {state.dtype}; keep it in float32")
    if state.shape != state_shape(recipe):
        raise ValueError(
            f"the amax history has the shape {state.shape}, but history_length="
            f"{recipe.history_length} needs {state_shape(recipe)}; use the length that it was "
            "saved with, or start from a new history"
        )


def read_history(state: Array) -> Array:
    """The amax of past steps, newest first, as [2, history_length]: input, then gradient."""
    length = state.shape[-1] - 3 * EXPONENTS
    entries, (counts, sums, squares) = state[..., :length], jnp.split(state[..., length:], 3, -1)
    uses = counts.sum(-1, keepdims=True)
    entries = entries / jnp.where(uses > 0, uses, 1)
    means, mean_squares = (total / jnp.where(counts > 0, counts, 1) for total in (sums, squares))
    bases = BASES.reshape(*[1] * (state.ndim - 1), -1)
    differ = mean_squares - (means / bases) ** 2 > NO_SPREAD
    newest = jnp.max(jnp.where(differ, 2 * jnp.asarray(bases), means), -1, keepdims=True)
    shifted = jnp.concatenate([newest, entries[..., :-1]], -1)
    return jnp.where(is_usable(newest), shifted, entries)


def expected_amax(history: Array, recipe: DelayedScaling) -> Array:
    """It is zero until there is a history."""
    amax = history[:, 0] if recipe.algorithm == "most_recent" else history.max(-1)
    return amax * 2.0 ** int(recipe.margin)


def next_state(history: Array, amax: Array) -> Array:
    """An amax of zero, Inf or NaN counts as a use, but never enters the history."""
    amax = jnp.where(is_usable(amax), amax, 0)[:, None]
    exponent = lax.bitcast_convert_type(amax, jnp.int32) >> MANTISSA
    counts = (exponent == jnp.arange(EXPONENTS, dtype=jnp.int32)[None]).astype(jnp.float32)
    sums = counts * amax
    return jnp.concatenate([history, counts, sums, (sums / BASES[None]) ** 2], -1)
