"""Casts give the bytes and scales that the torch side and TE gave."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from reference import stored_operands
from support import ROOT
from te_backend_jax import plain
from te_backend_jax.quantized import E4M3, E5M2, Granularity, MatrixShape, Scaling
from te_backend_jax.rounding import scales_for, to_fp8

DTYPES = {"e4m3": E4M3, "e5m2": E5M2}
both_dtypes = pytest.mark.parametrize("name", DTYPES)
every_granularity = pytest.mark.parametrize("granularity", Granularity, ids=lambda one: one.name)


@functools.partial(jax.jit, static_argnums=(1, 2))
def cast(x, name, granularity):
    shape, scaling = MatrixShape((), x.shape[:1], x.shape[1:]), Scaling(DTYPES[name], granularity)
    return plain.quantize(x, shape, scaling, rowwise=True, transposed=True)


def bytes_of(data):
    return np.asarray(data).view(np.uint8)


@both_dtypes
@every_granularity
def test_bytes_and_scales_equal_the_torch_sides(torch_results, name, granularity):
    made, key = cast(stored_operands()[0], name, granularity), f"{name}.{granularity.name}"
    rowwise = torch_results[f"{key}.rowwise.bytes"]
    transposed = torch_results.get(f"{key}.transposed.bytes", rowwise.T)
    for form, data in (("rowwise", rowwise), ("transposed", transposed)):
        matrix, scale_inv = getattr(made, form), torch_results[f"{key}.{form}.scale_inv"]
        # The torch side pads both, and lays out the scales of 1 x 128 blocks by column.
        scale_inv = scale_inv.T if granularity is Granularity.ROW_BLOCK else scale_inv
        for ours, theirs in ((bytes_of(matrix.data), data), (matrix.scale_inv, scale_inv)):
            np.testing.assert_array_equal(ours, theirs[tuple(map(slice, ours.shape))])


def test_bytes_and_scales_equal_tes():
    te = load_file(ROOT / "tests/data/te-references/casts.safetensors")
    assert te["input"].dtype == jnp.bfloat16
    for name in DTYPES:
        made = cast(te["input"], name, Granularity.TENSOR).rowwise
        np.testing.assert_array_equal(bytes_of(made.data), te[f"tensorwise.{name}.bytes"])
        assert made.scale_inv == te[f"tensorwise.{name}.scale_inv"].item()
    for block, granularity in (("1x128", Granularity.ROW_BLOCK), ("128x128", Granularity.TILE)):
        made = cast(te["input"], "e4m3", granularity).rowwise
        np.testing.assert_array_equal(bytes_of(made.data), te[f"blockwise.{block}.bytes"])


@both_dtypes
def test_values_beside_every_tie_round_once(name):
    values = np.arange(128, dtype=np.uint8).view(DTYPES[name]).astype(np.float32)
    values = values[np.isfinite(values)]
    ties, codes = (values[1:] + values[:-1]) / 2, np.arange(len(values) - 1)
    x = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    expected = np.concatenate([codes, codes + codes % 2, codes + 1])
    made = jax.jit(to_fp8, static_argnums=2)(np.stack([x, -x]), np.float32(1), DTYPES[name])
    np.testing.assert_array_equal(bytes_of(made), [expected, expected + 128])


@both_dtypes
@pytest.mark.parametrize("power_of_two", [False, True])
def test_scales_equal_ieee_division_for_any_amax(name, power_of_two):
    top = np.float32(jnp.finfo(DTYPES[name]).max)
    bits = np.random.default_rng(0).integers(1 << 23, 255 << 23, 100_000, dtype=np.int32)
    near_top = top.view(np.int32) + np.arange(-2, 3, dtype=np.int32)
    amax = np.concatenate([bits, near_top]).view(np.float32)
    with np.errstate(over="ignore"):
        expected = np.minimum(top / amax, np.float32(2.0**126))
    if power_of_two:
        expected = (expected.view(np.int32) & 0x7F800000).view(np.float32)
    scale, scale_inv = jax.jit(scales_for, static_argnums=(1, 2))(amax, DTYPES[name], power_of_two)
    np.testing.assert_array_equal(scale, expected)
    np.testing.assert_array_equal(scale_inv, np.float32(1) / expected)


@both_dtypes
@every_granularity
def test_zeros_and_values_that_are_not_finite(name, granularity):
    x = np.zeros_like(stored_operands()[0])
    made = cast(x, name, granularity).rowwise
    assert not bytes_of(made.data).any() and (np.asarray(made.scale_inv) == 1).all()
    x[0, :3] = np.inf, -np.inf, np.nan
    data = np.asarray(cast(x, name, granularity).rowwise.data).astype(np.float32)
    np.testing.assert_array_equal(np.isnan(data), ~np.isfinite(x))
