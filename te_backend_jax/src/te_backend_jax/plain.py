"""The cast and the GEMM in plain JAX, which XLA compiles and partitions for any device."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from te_backend_jax import blocks
from te_backend_jax.quantized import (
    E4M3,
    E5M2,
    Fp8Matrix,
    Granularity,
    MatrixShape,
    Operand,
    Scaling,
    transpose,
)
from te_backend_jax.rounding import scales_for, to_fp8

HIGHEST = lax.Precision.HIGHEST
# On a GPU, XLA multiplies FP8 matrices of under 100 elements in FP16, which overflows. Operands
# with fewer elements than this are widened, which leaves room for a shard to be that small.
SMALL = 2**14


def cast(
    x: Array,
    shape: MatrixShape,
    scaling: Scaling,
    *,
    rowwise: bool,
    transposed: bool,
    expected_amax: Array | None = None,
) -> Operand:
    """What `quantize` gives, but with both forms on one array where they have the same values.

    If two GEMMs need a sharded array whole, XLA gathers it once. It would gather a transpose or a
    second widened copy again.
    """
    forms = functools.partial(quantize, x, shape, scaling, expected_amax=expected_amax)
    if scaling.granularity is Granularity.ROW_BLOCK:
        return forms(rowwise=rowwise, transposed=transposed)
    made = forms(rowwise=True, transposed=False)
    assert made.rowwise is not None
    by_row = _widen(made.rowwise)
    by_column = replace(by_row, shape=shape.transposed, is_view=True)
    return Operand(by_row if rowwise else None, by_column if transposed else None, made.amax)


def quantize(
    x: Array,
    shape: MatrixShape,
    scaling: Scaling,
    *,
    rowwise: bool,
    transposed: bool,
    expected_amax: Array | None = None,
) -> Operand:
    """`x` in the forms asked for. A positive `expected_amax` sets the scale in place of its own."""
    if scaling.granularity is not Granularity.TENSOR:
        return Operand(
            _cast_blocks(x, shape, scaling) if rowwise else None,
            _cast_blocks(transpose(x, shape), shape.transposed, scaling) if transposed else None,
            amax=None,
        )
    amax = chosen = jnp.max(jnp.abs(x), initial=0).astype(jnp.float32)
    if expected_amax is not None:
        chosen = jnp.where(expected_amax > 0, expected_amax, amax)
    scale, scale_inv = scales_for(chosen, scaling.dtype, power_of_two=False)
    data = to_fp8(x, scale, scaling.dtype)
    by_row = Fp8Matrix(data, scale_inv, shape, scaling.granularity)
    by_column = Fp8Matrix(transpose(data, shape), scale_inv, shape.transposed, scaling.granularity)
    return Operand(by_row if rowwise else None, by_column if transposed else None, amax)


def gemm(a: Fp8Matrix, b: Fp8Matrix, dtype: DTypeLike, *, fast: bool) -> Array:
    """[batch, M, K] @ [batch, N, K].T, summed in FP32 and rounded once."""
    a, b, batch = _widen(a), _widen(b), tuple(range(len(a.shape.batch)))
    axes = (_summed_axes(a), _summed_axes(b)), (batch, batch)
    if a.granularity is not Granularity.TENSOR:
        return _wide_dot(a.data, b.data, axes).astype(dtype)
    # For FP8 operands, XLA takes the default precision as leave to accumulate fast.
    precision = lax.Precision.DEFAULT if fast else HIGHEST
    operands = a.data, b.data
    if a.data.size + b.data.size < SMALL * math.prod(a.shape.batch):
        operands, precision = (a.data.astype(jnp.float32), b.data.astype(jnp.float32)), HIGHEST
    product = lax.dot_general(*operands, axes, precision, jnp.float32)
    return (product * (a.scale_inv * b.scale_inv)).astype(dtype)


def weight_gradient(x: Array, grad: Array, shape: MatrixShape) -> Array:
    """x.T @ grad in FP32, of operands that are not FP8. `shape` is that of `x`."""
    batch, rows = tuple(range(len(shape.batch))), _axes(len(shape.batch), shape.rows)
    return _wide_dot(x, grad, ((rows, rows), (batch, batch)))


def _wide_dot(a: Array, b: Array, axes: lax.DotDimensionNumbers) -> Array:
    dot = functools.partial(
        lax.dot_general, dimension_numbers=axes, preferred_element_type=jnp.float32
    )
    # On the CPU, XLA fails on some layouts of BF16 operands with an FP32 result.
    return lax.platform_dependent(
        a, b, cpu=lambda a, b: dot(a.astype(jnp.float32), b.astype(jnp.float32)), default=dot
    )


def _summed_axes(matrix: Fp8Matrix) -> tuple[int, ...]:
    batch, rows, cols = matrix.shape
    return _axes(len(batch if matrix.is_view else batch + rows), cols)


def _axes(first: int, side: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(range(first, first + len(side)))


def _cast_blocks(x: Array, shape: MatrixShape, scaling: Scaling) -> Fp8Matrix:
    amax = blocks.block_amax(x, shape, scaling.granularity)
    scale, scale_inv = scales_for(amax, scaling.dtype, power_of_two=True)
    data = to_fp8(x, blocks.spread(scale, shape, scaling.granularity), scaling.dtype)
    return Fp8Matrix(data, scale_inv, shape, scaling.granularity)


def _widen(matrix: Fp8Matrix) -> Fp8Matrix:
    """The matrix as XLA's GEMM takes it. BF16 holds its values, as block scales are powers of 2."""
    if matrix.granularity is Granularity.TENSOR or matrix.data.dtype not in (E4M3, E5M2):
        return matrix
    scale_inv = blocks.spread(matrix.scale_inv, matrix.shape, matrix.granularity)
    data = matrix.data.astype(jnp.float32) * scale_inv
    if jax.default_backend() != "cpu":  # There `_wide_dot` would widen it again for each GEMM.
        data = data.astype(jnp.bfloat16)
    return replace(matrix, data=data, scale_inv=jnp.ones((), jnp.float32))
