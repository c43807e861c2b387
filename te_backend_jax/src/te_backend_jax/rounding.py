"""Scales and FP8 rounding, written so that XLA cannot change a bit of them."""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

LARGEST_SCALE = 2.0**126  # its inverse is still a normal number
MANTISSA = 23  # bits of FP32


def is_usable(amax: Array) -> Array:
    return (amax > 0) & jnp.isfinite(amax)


def scales_for(amax: Array, dtype: DTypeLike, power_of_two: bool) -> tuple[Array, Array]:
    """The scale that takes `amax` to the top of the FP8 range, and its inverse.

    It is 1 for an amax of zero, Inf or NaN.
    """
    top = float(jnp.finfo(dtype).max)
    amax = jnp.where(is_usable(amax), jnp.maximum(amax, top / LARGEST_SCALE), top)
    if not power_of_two:
        scale = _divide(top, amax)
        return scale, _divide(1.0, scale)
    exponent = (_bits(top) - _bits(amax)) >> MANTISSA
    return _float((127 + exponent) << MANTISSA), _float((127 - exponent) << MANTISSA)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def to_fp8(x: Array, scale: Array, dtype: DTypeLike) -> Array:
    """`x * scale`, saturated and rounded to the nearest. Inf becomes NaN, so it cannot hide."""
    fp8 = jnp.finfo(dtype)
    top, step = float(fp8.max), float(fp8.smallest_subnormal)
    scaled = jnp.clip(x.astype(jnp.float32) * scale, -top, top)
    # XLA's own conversion may round twice, through FP16, or be dropped beside its inverse.
    rounded = jnp.where(
        jnp.abs(scaled) < float(fp8.smallest_normal),
        jnp.round(scaled * (1 / step)) * step,
        lax.reduce_precision(scaled, exponent_bits=8, mantissa_bits=fp8.nmant),
    )
    return jnp.where(jnp.isfinite(x), rounded, jnp.nan).astype(dtype)


def refuse_derivative(*_: object) -> NoReturn:
    """A second derivative would otherwise go through the rounding, and be wrong in silence."""
    raise TypeError("an FP8 product has no second derivative; use jax.lax.dot_general for that")


to_fp8.defjvp(refuse_derivative)


def _divide(numerator: float, denominator: Array) -> Array:
    """The correctly rounded quotient of positive normal numbers. A GPU's may be two bits off."""
    one = 1 << MANTISSA
    upper, lower = _bits(numerator), _bits(denominator)
    dividend, divisor = (upper & (one - 1)) | one, (lower & (one - 1)) | one
    borrows = (dividend < divisor).astype(jnp.int32)
    dividend <<= borrows
    guess = (dividend.astype(jnp.float32) / divisor.astype(jnp.float32) * one).astype(jnp.int32)
    remainder = (dividend << MANTISSA) - guess * divisor  # It is small, so overflows cancel.
    mantissa = guess + (2 * remainder + divisor) // (2 * divisor)
    exponent = (upper >> MANTISSA) - (lower >> MANTISSA) - borrows
    return _float(((126 + exponent) << MANTISSA) + mantissa)


def _bits(x: Array | float) -> Array:
    return lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
