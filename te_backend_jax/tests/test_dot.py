"""`dot_general` against NumPy and the torch side, alone and under JAX's transformations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_backend_jax as te
from reference import SAMPLE, error, linear, random, stored_operands
from support import (
    BLOCKWISE,
    IS_OLD_JAX,
    MATMUL,
    SUM_ERROR,
    TENSORWISE,
    both_recipes,
    product,
    with_gradients,
)
from te_backend_jax import kernels
from te_backend_jax.quantized import E4M3, MatrixShape

# Sizes of the batch, of lhs's free axes, of the summed axes and of rhs's free axes.
SHAPES = [
    ((), (2, 128), (256,), (2, 64)),
    ((), (3, 50), (3, 48), (2, 3, 25)),
    ((2,), (5,), (130,), (129,)),
    ((), (), (7,), ()),
    ((), (3,), (), (4,)),
    ((), (0,), (5,), (4,)),
    ((), (3,), (0,), (4,)),
]
VARIANTS = {
    "e4m3": te.TensorwiseScaling(format="e4m3"),
    "plain-wgrad": te.TensorwiseScaling(fp8_wgrad=False),
    "hybrid-blocks": te.BlockwiseScaling(format="hybrid"),
}


def assert_close(results, expected, bound=SUM_ERROR):
    errors = [error(*pair) for pair in zip(results, expected, strict=True)]
    assert all(each <= bound for each in errors), errors


@pytest.mark.parametrize("name, recipe", [("tensorwise", TENSORWISE), ("blockwise", BLOCKWISE)])
def test_results_equal_the_torch_sides(torch_results, name, recipe):
    results = with_gradients(product(recipe))(*stored_operands())
    expected = [torch_results[f"{name}.0.{index}"] for index in range(3)]
    assert_close([np.asarray(result)[SAMPLE] for result in results], expected)


def interleaved(x, sides, generator):
    """Shuffles the axes of `x`, but keeps the order of the free ones, which is the result's."""
    places = np.split(generator.permutation(x.ndim), np.cumsum([len(side) for side in sides])[:2])
    batch, free, summed = places[0].tolist(), sorted(places[1].tolist()), places[2].tolist()
    order = [*batch, *free, *summed]
    return x.transpose(np.argsort(order)), batch, summed, order


@both_recipes
@pytest.mark.parametrize("batch, m, k, n", SHAPES)
def test_any_contraction_equals_numpy(recipe, batch, m, k, n):
    x, weight, grad = (
        random(0, *batch, *m, *k),
        random(1, *batch, *n, *k),
        random(2, *batch, *m, *n),
    )
    if batch and recipe == TENSORWISE:  # The reference takes one matrix, and so its own amax.
        x, weight, grad = (np.stack([each[0], -each[0, ::-1]]) for each in (x, weight, grad))
    generator = np.random.default_rng(0)
    lhs, lhs_batch, lhs_summed, lhs_order = interleaved(x, (batch, m, k), generator)
    rhs, rhs_batch, rhs_summed, rhs_order = interleaved(weight, (batch, n, k), generator)
    dimension_numbers = (lhs_summed, rhs_summed), (lhs_batch, rhs_batch)
    output, grad_lhs, grad_rhs = with_gradients(product(recipe, dimension_numbers))(lhs, rhs, grad)
    assert (output.shape, grad_lhs.shape, grad_rhs.shape) == (grad.shape, lhs.shape, rhs.shape)

    b, m, k, n = map(math.prod, (batch, m, k, n))
    results = (
        np.reshape(output, (b, m, n)),
        np.transpose(grad_lhs, lhs_order).reshape(b, m, k),
        np.transpose(grad_rhs, rhs_order).reshape(b, n, k).swapaxes(1, 2),
    )
    operands = x.reshape(b, m, k), weight.reshape(b, n, k).swapaxes(1, 2), grad.reshape(b, m, n)
    for i in range(b):
        assert_close([each[i] for each in results], linear(*(each[i] for each in operands), recipe))


@pytest.mark.parametrize("recipe", VARIANTS.values(), ids=VARIANTS)
def test_a_recipes_fields_are_honoured(recipe):
    operands = stored_operands()
    assert_close(with_gradients(product(recipe))(*operands), linear(*operands, recipe))


@pytest.mark.parametrize(
    "fields, k, fast",
    [
        ({}, 128, 0),
        ({"fast_forward": True}, 128, 1),
        ({"fast_backward": True}, 128, 2),
        ({"fast_forward": True}, 16385, 0),
    ],
)
def test_gemms_take_fp8_and_accumulate_fast_only_if_allowed(monkeypatch, fields, k, fast):
    monkeypatch.setenv("TE_BACKEND_JAX_KERNELS", "0")
    operands = [np.ones(shape, "f") for shape in ((128, k), (k, 256), (128, 256))]
    text = with_gradients(product(te.TensorwiseScaling(**fields))).lower(*operands).as_text()
    gemms = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(gemms) == 3
    # Old JAX widens operands of two FP8 formats.
    assert all("f8E4M3FN" in line for line in (gemms[:1] if IS_OLD_JAX else gemms))
    assert sum("HIGHEST" not in line for line in gemms) == fast


@both_recipes
@pytest.mark.parametrize(
    "lhs, rhs, preferred", [("bfloat16", "bfloat16", None), ("float16", "bfloat16", "float32")]
)
def test_each_result_is_rounded_once_to_its_dtype(recipe, lhs, rhs, preferred):
    dtypes = [jnp.dtype(name) for name in (lhs, rhs, preferred or lhs)]
    operands = [(x / 64).astype(dtype) for x, dtype in zip(stored_operands(), dtypes, strict=True)]
    results = with_gradients(product(recipe, preferred_element_type=preferred))(*operands)
    assert [result.dtype for result in results] == [dtypes[2], *dtypes[:2]]
    for result, exact in zip(results, linear(*operands, recipe), strict=True):
        assert error(result, exact) <= error(exact.astype(result.dtype), exact) + SUM_ERROR


@both_recipes
def test_vmap_scales_each_example_by_itself(recipe):
    x, weight, grad = random(0, 3, 5, 130), random(1, 130, 6), random(2, 3, 5, 6)
    results = with_gradients(jax.vmap(product(recipe), (0, None)))(x, weight, grad)
    outputs, grad_inputs, grad_weights = zip(
        *(linear(x[i], weight, grad[i], recipe) for i in range(3)), strict=True
    )
    assert_close(results, (outputs, grad_inputs, sum(grad_weights)))


@pytest.mark.parametrize(
    "m, k, n", [(1, 1, 1), (2, 8, 4), (1, 8, 20000), (1, 20000, 1), (9000, 2, 2)]
)
def test_the_largest_values_do_not_overflow_in_a_thin_product(m, k, n):
    ones = [np.ones(shape, "f") for shape in ((m, k), (k, n), (m, n))]
    results = jax.jit(with_gradients(product(TENSORWISE)))(*ones)
    for found, terms in zip(results, (k, n, m), strict=True):
        np.testing.assert_allclose(found, terms, rtol=1e-3)


def test_vmap_takes_a_numpy_array_that_jit_closes_over():
    x, dot = np.ones((2, 4, 8), np.float32), jax.vmap(product(TENSORWISE), (0, None))
    np.testing.assert_allclose(jax.jit(lambda weight: dot(x, weight))(x[0].T), 8, rtol=1e-6)


@both_recipes
def test_scan_equals_numpy_and_remat_changes_no_bit(recipe):
    x, weights, grad = random(0, 3, 5, 130), random(1, 3, 130, 6), random(2, 3, 5, 6)

    def scanned(layer):
        return lambda *operands: jax.lax.scan(lambda _, pair: (_, layer(*pair)), None, operands)[1]

    results = with_gradients(scanned(product(recipe)))(x, weights, grad)
    expected = [linear(*step, recipe) for step in zip(x, weights, grad, strict=True)]
    assert_close(results, zip(*expected, strict=True))
    recomputed = with_gradients(scanned(jax.checkpoint(product(recipe))))(x, weights, grad)
    assert_close(recomputed, results, bound=0)


@both_recipes
def test_one_copy_of_each_operand_is_kept_for_backward(recipe):
    x, weight = jnp.ones((256, 384), jnp.bfloat16), jnp.ones((384, 512), jnp.bfloat16)
    kept = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(product(recipe), x, weight)[1]))
    copies = [each.dtype for each in kept if each.size in (x.size, weight.size)]
    if recipe == TENSORWISE or kernels.are_chosen(MatrixShape((), (256,), (384,))):
        expected = [E4M3] * 2
    else:  # The weight is kept as the GEMM takes it, so that it is gathered once.
        expected = [E4M3, jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16]
    assert copies == expected


@both_recipes
def test_an_infinity_reaches_the_output_as_nan(recipe):
    x, weight, grad = stored_operands()
    x[3, 5] = np.inf
    output, _, grad_weight = with_gradients(product(recipe))(x, weight, grad)
    assert np.isnan(output[3]).all() and np.isnan(grad_weight[5]).all()


def test_a_second_derivative_is_refused():
    x, weight, _ = stored_operands()
    grad = jax.grad(lambda x: jnp.sum(product(TENSORWISE)(x, weight) ** 2))
    with pytest.raises(TypeError, match="no second derivative"):
        jax.eval_shape(jax.grad(lambda x: grad(x).sum()), x)


@pytest.mark.parametrize(
    "change, kind, message",
    [
        ({"lhs": np.ones((2, 3), np.int32)}, TypeError, "lhs is int32"),
        ({"rhs": np.ones((3, 4), jnp.float8_e4m3fn)}, TypeError, "rhs is float8_e4m3fn"),
        ({"preferred_element_type": jnp.int8}, TypeError, "preferred_element_type is int8"),
        ({"rhs": np.ones((5, 4), "f")}, TypeError, "contracting dimensions to have the same shape"),
        (
            {"dimension_numbers": (((2,), (0,)), ((), ()))},
            TypeError,
            "less than the number of axes",
        ),
        ({"precision": "highest"}, ValueError, "precision is 'highest'"),
        ({"recipe": te.DelayedScaling()}, TypeError, "linen.DotGeneral"),
        ({"recipe": te.TensorwiseScaling}, TypeError, r"pass TensorwiseScaling\(\)"),
    ],
)
def test_bad_input_is_refused(change, kind, message):
    good = {"lhs": np.ones((2, 3), "f"), "rhs": np.ones((3, 4), "f"), "dimension_numbers": MATMUL}
    with pytest.raises(kind, match=message):
        te.dot_general(**{**good, "recipe": TENSORWISE, **change})


@pytest.mark.parametrize(
    "fields", [{"format": "e5m2"}, {"history_length": 0}, {"algorithm": "mean"}, {"margin": 33}]
)
def test_a_bad_recipe_is_refused(fields):
    with pytest.raises(ValueError, match=str(*fields.values())):
        te.DelayedScaling(**fields)
