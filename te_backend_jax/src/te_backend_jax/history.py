"""The state of delayed scaling, which a training step replaces with its gradient.

A gradient's amax is known only in the backward pass, whose one way out is a gradient. JAX sums
those over all uses of a layer, and training loops sum or average them over microbatches and
devices. So the state is stored in a form whose reading no such rounding can change. It has a row
for the input and one for the output's gradient, each in three parts:

    uses      how many uses the last step made of the layer
    entries   the history that it used, newest first, as bytes, times the number of uses
    marks     a trie of the bytes of the amaxes that it met, in which only "zero or not" counts

The step's entry is the trie's largest path. A full trie is too big, so prefixes share rows. That
can only add paths, and so the entry is never below the largest amax. Exponents share a row only if
they are about 32 apart, which keeps the upper 16 bits, and so every BF16 amax, exact.
"""

import jax.numpy as jnp
from jax import Array, lax

from te_backend_jax.recipes import DelayedScaling
from te_backend_jax.rounding import is_usable

BYTES = 4  # of an amax
ROWS = 1, 16, 13, 13  # for each byte, from the highest: how many rows the bytes before it share
MARKS = 256 * sum(ROWS)


def state_shape(recipe: DelayedScaling) -> tuple[int, int]:
    return 2, 1 + BYTES * recipe.history_length + MARKS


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
    uses, entries, marks = jnp.split(state, [1, state.shape[-1] - MARKS], -1)
    parts = jnp.split(jnp.round(entries / jnp.where(uses > 0, uses, 1)), BYTES, -1)
    bits = sum((part.astype(jnp.int32) << 8 * n for n, part in enumerate(parts)), jnp.int32(0))
    entries = lax.bitcast_convert_type(bits, jnp.float32)
    newest = lax.bitcast_convert_type(_largest_path(marks), jnp.float32)
    shifted = jnp.concatenate([newest, entries[..., :-1]], -1)
    return jnp.where(is_usable(newest), shifted, entries)


def expected_amax(history: Array, recipe: DelayedScaling) -> Array:
    """It is zero until there is a history."""
    amax = history[:, 0] if recipe.algorithm == "most_recent" else history.max(-1)
    return amax * 2.0 ** int(recipe.margin)


def next_state(history: Array, amax: Array) -> Array:
    """An amax of zero, Inf or NaN counts as a use, but never enters the history."""
    amax, bits = amax[:, None], lax.bitcast_convert_type(history, jnp.int32)
    entries = [bits >> 8 * n & 255 for n in range(BYTES)]
    marks = [level & is_usable(amax) for level in _path(lax.bitcast_convert_type(amax, jnp.int32))]
    parts = jnp.ones_like(amax), *entries, *marks
    return jnp.concatenate([part.astype(jnp.float32) for part in parts], -1)


def _path(bits: Array) -> list[Array]:
    """One mark for each byte."""
    return [
        jnp.arange(256 * rows, dtype=jnp.int32)[None] == (bits >> 8 * n) % (256 * rows)
        for n, rows in zip(reversed(range(BYTES)), ROWS, strict=True)
    ]


def _largest_path(marks: Array) -> Array:
    """One reduction covers all rows, since a GPU launches a kernel for each."""
    marks = marks.reshape(*marks.shape[:-1], sum(ROWS), 256)
    places = lax.broadcasted_iota(jnp.int32, marks.shape, marks.ndim - 1)
    largest = jnp.split(jnp.where(marks > 0, places, 0).max(-1), sum(ROWS), -1)
    prefix = jnp.zeros_like(largest[0])
    for rows in ROWS:
        # Old XLA would gather a sharded stack of states to index it.
        prefix = prefix << 8 | lax.select_n(prefix % rows, *largest[:rows])
        largest = largest[rows:]
    return prefix
