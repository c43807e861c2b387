"""The cast and the GEMM in plain JAX, which XLA compiles and partitions for any device."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from te_backend_jax import blocks
from te_backend_jax.quantized import (
    Fp8Matrix,
    Granularity,
    MatrixShape,
    Operand,
    Scaling,
    transpose,
)
from te_backend_jax.rounding import scales_for, to_fp8


def cast(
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
    if a.granularity is not Granularity.TENSOR:
        return matmul(_dequantize(a), _dequantize(b), a.shape).astype(dtype)
    # For FP8 operands, XLA takes the default precision as leave to accumulate fast.
    precision = lax.Precision.DEFAULT if fast else lax.Precision.HIGHEST
    return (_dot(a.data, b.data, a.shape, precision) * (a.scale_inv * b.scale_inv)).astype(dtype)


def matmul(a: Array, b: Array, a_shape: MatrixShape) -> Array:
    """[batch, M, K] @ [batch, N, K].T in FP32, of operands that are not FP8."""
    dot = functools.partial(_dot, a_shape=a_shape, precision=None)
    # On the CPU, XLA fails on some layouts of BF16 operands with an FP32 result.
    return lax.platform_dependent(
        a, b, cpu=lambda a, b: dot(a.astype(jnp.float32), b.astype(jnp.float32)), default=dot
    )


def _dot(a: Array, b: Array, a_shape: MatrixShape, precision: lax.Precision | None) -> Array:
    batch = tuple(range(len(a_shape.batch)))
    a_summed, b_summed = (tuple(range(x.ndim - len(a_shape.cols), x.ndim)) for x in (a, b))
    return lax.dot_general(a, b, ((a_summed, b_summed), (batch, batch)), precision, jnp.float32)


def _cast_blocks(x: Array, shape: MatrixShape, scaling: Scaling) -> Fp8Matrix:
    amax = blocks.block_amax(x, shape, scaling.granularity)
    scale, scale_inv = scales_for(amax, scaling.dtype, power_of_two=True)
    data = to_fp8(x, blocks.spread(scale, shape, scaling.granularity), scaling.dtype)
    return Fp8Matrix(data, scale_inv, shape, scaling.granularity)


def _dequantize(matrix: Fp8Matrix) -> Array:
    """XLA has no blockwise GEMM. The scales are powers of two, so BF16 holds these values."""
    scale_inv = blocks.spread(matrix.scale_inv, matrix.shape, matrix.granularity)
    return (matrix.data.astype(jnp.float32) * scale_inv).astype(jnp.bfloat16)
