"""The blocks of a matrix whose sides each span several axes, as if each side were flat.

No axes are merged, since XLA would gather a sharded one to do that.
"""

import functools
import math

import jax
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
            scales = _gather_side(scales, first, sizes)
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
    if (box := _box(sizes)) is None:
        return _scatter_side(bits, first, sizes)
    window = [1] * bits.ndim
    for axis, (size, extent) in enumerate(zip(sizes, box, strict=True), first):
        # XLA splits a plain reduction over devices, but not a window that spans them all.
        if extent >= size > 0:
            bits = bits.max(axis, keepdims=True)
        else:
            window[axis] = extent
    padding = [(0, -size % extent) for size, extent in zip(bits.shape, window, strict=True)]
    return lax.reduce_window(bits, jnp.iinfo(bits.dtype).min, lax.max, window, window, padding)


def _scatter_side(bits: Array, first: int, sizes: tuple[int, ...]) -> Array:
    """XLA scatters each shard by itself. If the side's rows are long, each numbers its own blocks,
    so that shards of the first axis exchange only the block that they share."""

    def scatter(part: Array, numbers: Array, count: int) -> Array:
        reduced = (*part.shape[:first], count, *part.shape[first + numbers.ndim :])
        place = (*[slice(None)] * first, numbers)
        return jnp.zeros(reduced, part.dtype).at[place].max(part, mode="promise_in_bounds")

    if not _goes_by_row(sizes):
        return scatter(bits, _positions(sizes) // BLOCK, -(-math.prod(sizes) // BLOCK))
    length = math.prod(sizes[1:])
    by_row = functools.partial(scatter, count=length // BLOCK + 2)
    amax = jax.vmap(by_row, (first, 0), first)(bits, _numbers_in_rows(sizes))
    axes = first, first + 1
    return jnp.moveaxis(_join_rows(jnp.moveaxis(amax, axes, (-2, -1)), length), (-2, -1), axes)


def _goes_by_row(sizes: tuple[int, ...]) -> bool:
    """Older JAX has no batched scatter, and XLA would gather the operands of what it has."""
    is_batched = hasattr(lax.ScatterDimensionNumbers, "operand_batching_dims")
    return is_batched and math.prod(sizes[1:]) >= BLOCK


def _join_rows(amax: Array, length: int) -> Array:
    """Of [..., row, block]: a block that runs on into the next row gets the larger of its parts."""
    row, block = (lax.broadcasted_iota(jnp.int32, amax.shape, amax.ndim - n) for n in (2, 1))
    start = row * length % BLOCK
    is_head = (block == 0) & (start > 0)
    is_tail = (block == (start + length) // BLOCK) & ((start + length) % BLOCK > 0)

    def from_neighbour(is_part: Array, shift: int) -> Array:
        parts = jnp.where(is_part, amax, 0).max(-1, keepdims=True)
        widths = [*[(0, 0, 0)] * (amax.ndim - 2), (shift, -shift, 0), (0, 0, 0)]
        return lax.pad(parts, jnp.int32(0), widths)

    joined = jnp.where(is_head, from_neighbour(is_tail, 1), 0)
    return jnp.maximum(amax, jnp.where(is_tail, from_neighbour(is_head, -1), joined))


def _gather_side(scales: Array, first: int, sizes: tuple[int, ...]) -> Array:
    take = functools.partial(jnp.take, axis=first, mode="clip")
    if not _goes_by_row(sizes):
        return take(scales, _positions(sizes) // BLOCK)
    return jax.vmap(take, (first, 0), first)(scales, _numbers_in_rows(sizes))


def _box(sizes: tuple[int, ...]) -> list[int] | None:
    """A block's extent along each axis, or None if a block may wrap around the end of one."""
    box: list[int] = []
    room = BLOCK
    for axis, size in reversed([*enumerate(sizes)]):
        is_outermost = math.prod(sizes[:axis]) <= 1
        if size % room and room % size and not is_outermost:
            return None
        box.insert(0, room)
        room = 1 if is_outermost or size % room == 0 else room // size
    return box


def _numbers_in_rows(sizes: tuple[int, ...]) -> Array:
    """Each position's block, counted from the one in which its row begins."""
    row_starts = lax.broadcasted_iota(jnp.int32, sizes, 0) * math.prod(sizes[1:])
    return _positions(sizes) // BLOCK - row_starts // BLOCK


def _positions(sizes: tuple[int, ...]) -> Array:
    offsets = (
        lax.broadcasted_iota(jnp.int32, sizes, axis) * math.prod(sizes[axis + 1 :])
        for axis in range(len(sizes))
    )
    return sum(offsets, jnp.int32(0))
