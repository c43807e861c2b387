"""The blocks of a matrix whose sides each span several axes, as if each side were flat.

No axes are merged, since XLA would gather a sharded one to do that.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from te_backend_jax.quantized import BLOCK, Granularity, MatrixShape


def block_amax(x: Array, shape: MatrixShape, granularity: Granularity) -> Array:
    # Magnitudes order as their bits do, and NaN then wins in every kind of reduction.
    bits = lax.bitcast_convert_type(jnp.abs(x).astype(jnp.float32), jnp.int32)
    for first, sizes in reversed(_blocked_sides(shape, granularity)):
        bits = _reduce_side(bits, first, sizes)
    return lax.bitcast_convert_type(bits, jnp.float32)


def spread(scales: Array, shape: MatrixShape, granularity: Granularity) -> Array:
    """Gives each element the scale of its block. `scales` is shaped like `block_amax`'s result."""
    for first, sizes in _blocked_sides(shape, granularity):
        if (box := _box(sizes)) is None:
            scales = jnp.take(scales, _block_numbers(sizes), first, mode="clip")
            continue
        for axis, (size, extent) in enumerate(zip(sizes, box, strict=True), first):
            if 1 < extent < size:
                scales = lax.slice_in_dim(jnp.repeat(scales, extent, axis), 0, size, axis=axis)
    return jnp.broadcast_to(scales, shape.sizes)


def _blocked_sides(
    shape: MatrixShape, granularity: Granularity
) -> list[tuple[int, tuple[int, ...]]]:
    """The first axis and the sizes of each side along which a block runs."""
    rows, cols = (len(shape.batch), shape.rows), (len(shape.batch + shape.rows), shape.cols)
    return [rows, cols] if granularity is Granularity.TILE else [cols]


def _reduce_side(bits: Array, first: int, sizes: tuple[int, ...]) -> Array:
    if (box := _box(sizes)) is None:  # XLA scatters each shard by itself, and then all-reduces.
        count = -(-math.prod(sizes) // BLOCK)
        reduced = (*bits.shape[:first], count, *bits.shape[first + len(sizes) :])
        place = (*[slice(None)] * first, _block_numbers(sizes))
        return jnp.zeros(reduced, bits.dtype).at[place].max(bits, mode="promise_in_bounds")
    window = [1] * bits.ndim
    for axis, (size, extent) in enumerate(zip(sizes, box, strict=True), first):
        # XLA splits a plain reduction over devices, but not a window that spans them all.
        if extent >= size > 0:
            bits = bits.max(axis, keepdims=True)
        else:
            window[axis] = extent
    padding = [(0, -size % extent) for size, extent in zip(bits.shape, window, strict=True)]
    return lax.reduce_window(bits, jnp.iinfo(bits.dtype).min, lax.max, window, window, padding)


def _box(sizes: tuple[int, ...]) -> list[int] | None:
    """A block's extent along each axis, or None if a block may wrap around the end of one."""
    box, room = [], BLOCK
    for axis, size in reversed([*enumerate(sizes)]):
        is_outermost = math.prod(sizes[:axis]) <= 1
        if size % room and room % size and not is_outermost:
            return None
        box.insert(0, room)
        room = 1 if is_outermost or size % room == 0 else room // size
    return box


def _block_numbers(sizes: tuple[int, ...]) -> Array:
    """Of each position on a side."""
    offsets = (
        lax.broadcasted_iota(jnp.int32, sizes, axis) * math.prod(sizes[axis + 1 :])
        for axis in range(len(sizes))
    )
    return sum(offsets, jnp.int32(0)) // BLOCK
