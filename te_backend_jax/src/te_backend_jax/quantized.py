"""The FP8 matrix, and what a cast is asked for."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
BLOCK = 128


class Granularity(enum.IntEnum):
    """What shares a scale, numbered as in csrc/kernels/api.h. Block scales are powers of two."""

    TENSOR = 0
    ROW_BLOCK = 1  # 1 x 128
    TILE = 2  # 128 x 128


class Scaling(NamedTuple):
    dtype: DTypeLike
    granularity: Granularity


class MatrixShape(NamedTuple):
    """An array's axes, read as a batch of matrices.

    Each side may span several axes. Merging them would make XLA gather those that are sharded.
    """

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    cols: tuple[int, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.batch + self.rows + self.cols

    @property
    def transposed(self) -> "MatrixShape":
        return MatrixShape(self.batch, self.cols, self.rows)


@struct.dataclass
class Fp8Matrix:
    """FP8 bytes with the scales that made them. Only the path that made it knows their layout."""

    data: Array
    scale_inv: Array
    shape: MatrixShape = struct.field(pytree_node=False)
    granularity: Granularity = struct.field(pytree_node=False)
    is_view: bool = struct.field(pytree_node=False, default=False)  # on its transpose's arrays


class Operand(NamedTuple):
    """What a cast wrote. Only a cast with one scale reports an amax."""

    rowwise: Fp8Matrix | None
    transposed: Fp8Matrix | None
    amax: Array | None


def transpose(x: Array, shape: MatrixShape) -> Array:
    first_row, first_col = len(shape.batch), len(shape.batch) + len(shape.rows)
    return x.transpose(*range(first_row), *range(first_col, x.ndim), *range(first_row, first_col))
