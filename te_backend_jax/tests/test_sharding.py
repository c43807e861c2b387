"""Sharded products on four CPU devices: their results, and the collectives that XLA compiled."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import te_backend_jax as te
from reference import error, linear, random
from support import BLOCKWISE, IS_OLD_JAX, TENSORWISE, both_recipes, product, with_gradients
from te_backend_jax.dot import stateful_dot_general
from te_backend_jax.history import empty_state, read_history

DEVICES = np.reshape(jax.devices("cpu")[:4], (2, 2))
MESH = Mesh(DEVICES, ("data", "tensor"))
PROJECTION = (((2,), (0,)), ((), ()))
# How the input, the weight and the output are sharded.
LAYOUTS = {
    "column": (P("data"), P(None, "tensor"), P("data", None, "tensor")),
    "row": (P("data", None, "tensor"), P("tensor"), P("data")),
    "sequence": (P("data", "tensor"), P(), P("data", "tensor")),
}
needs_new_meshes = pytest.mark.skipif(
    not hasattr(jax.sharding, "auto_axes"), reason="this JAX has no explicit axes"
)


def operands_of(tokens, k, n):
    return random(0, 2, tokens, k), random(1, k, n), random(2, 2, tokens, n)


def compile_sharded(function, operands, specs, mesh=MESH):
    x, weight, output = shardings = jax.tree.map(
        functools.partial(NamedSharding, mesh), specs, is_leaf=lambda spec: isinstance(spec, P)
    )
    operands = jax.device_put(operands, shardings)
    step = jax.jit(with_gradients(function), out_shardings=(output, x, weight))
    return step.lower(*operands).compile(), operands


def run_sharded(function, operands, specs, mesh=MESH):
    """Its output and gradients, and the kinds of collective among them."""
    compiled, operands = compile_sharded(function, operands, specs, mesh)
    pattern = r" (all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\("
    return compiled(*operands), set(re.findall(pattern, compiled.as_text()))


def assert_equal_numpy(results, operands, recipe):
    def flat(arrays):
        return [np.reshape(np.asarray(x), (-1, x.shape[-1])) for x in arrays]

    for result, expected in zip(flat(results), linear(*flat(operands), recipe), strict=True):
        assert error(result, expected) < 2e-6


@both_recipes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_gathered(recipe, layout):
    operands = operands_of(512, 256, 768)
    results, collectives = run_sharded(product(recipe, PROJECTION), operands, LAYOUTS[layout])
    assert collectives == {"all-reduce"}
    assert_equal_numpy(results, operands, recipe)


GATHERING_LAYOUTS = {
    "FSDP": (P("data"), P("data"), P("data")),
    "FSDP, column": (P("data"), P("data", "tensor"), P("data", None, "tensor")),
    "FSDP, row": (P("data", None, "tensor"), P("tensor", "data"), P("data")),
    "sequence, column": (P("data", "tensor"), P(None, "tensor"), P("data", None, "tensor")),
    "sequence, row": (P("data", None, "tensor"), P("tensor"), P("data", "tensor")),
}


def moved_whole(function, operands, specs):
    """The sizes of what XLA gathers or deals out anew, forward and backward."""
    text = compile_sharded(function, operands, specs)[0].as_text()
    shapes = re.findall(r"\[([\d,]*)\]\S* all-(?:gather|to-all)(?:-start)?\(", text)
    return sorted(np.prod(np.int64(shape.split(","))) for shape in shapes)


@both_recipes
@pytest.mark.parametrize("layout", GATHERING_LAYOUTS)
def test_it_gathers_what_jaxs_own_product_does(recipe, layout):
    operands, specs = operands_of(512, 256, 384), GATHERING_LAYOUTS[layout]
    theirs = functools.partial(jax.lax.dot_general, dimension_numbers=PROJECTION)
    expected = moved_whole(theirs, operands, specs)
    # Blocks of activations run one way for one GEMM and the other way for the next.
    has_two_forms = recipe == BLOCKWISE and layout.startswith("sequence")
    times = 2 if has_two_forms or IS_OLD_JAX else 1  # Old XLA gathers once for each pass.
    assert expected
    assert moved_whole(product(recipe, PROJECTION), operands, specs) == expected * times


@both_recipes
def test_arrays_of_one_shape_may_be_sharded_differently(recipe):
    def column_then_row(x, weights):
        layer = product(recipe, PROJECTION)
        return layer(layer(x, weights[0]), weights[1])

    x, weight, grad = operands_of(128, 256, 256)
    weight_spec = LAYOUTS["column"][1], LAYOUTS["row"][1]
    assert not moved_whole(
        column_then_row, (x, (weight, weight), grad), (P("data"), weight_spec, P("data"))
    )


def test_the_check_sees_a_gather():
    specs = P("data", "tensor"), P(), P()
    _, collectives = run_sharded(jax.numpy.matmul, operands_of(8, 4, 4), specs)
    assert "all-gather" in collectives


@pytest.mark.parametrize(
    "recipe, sizes, expected",
    [
        (TENSORWISE, (6, 10, 14), {"all-reduce"}),
        (BLOCKWISE, (128, 128, 2752), {"all-reduce", "collective-permute"}),
    ],
    ids=["tensorwise", "blockwise"],
)
def test_shards_need_not_hold_whole_blocks(recipe, sizes, expected):
    operands = operands_of(*sizes)
    results, collectives = run_sharded(product(recipe, PROJECTION), operands, LAYOUTS["column"])
    assert collectives == expected
    assert_equal_numpy(results, operands, recipe)


INNER_AXES = {  # the input's shape and the weight's, and how they and the output are sharded
    "sequence first": ((256, 8, 128), (128, 256), P(None, "data"), P(None, "tensor")),
    "ragged sequence": ((4, 1000, 128), (128, 128), P("data", "tensor"), P()),
    "gate and up": ((2, 128, 128), (128, 2, 2752), P("data"), P(None, None, "tensor")),
    "odd batch, sequence first": ((256, 24, 128), (128, 256), P(None, "data"), P(None, "tensor")),
    "short sequence": ((8, 200, 128), (128, 128), P("data", "tensor"), P()),
    "combined QKV": ((2, 128, 128), (128, 3, 12, 96), P("data"), P(None, None, "tensor")),
    "few heads": ((2, 128, 128), (128, 3, 6, 32), P("data"), P(None, None, "tensor")),
}


@pytest.mark.parametrize("layout", INNER_AXES)
def test_a_sharded_inner_axis_is_not_gathered(layout):
    x_shape, weight_shape, x_spec, weight_spec = INNER_AXES[layout]
    output_spec = P(*(*x_spec, None)[:2], *weight_spec[1:])
    shapes = x_shape, weight_shape, (*x_shape[:2], *weight_shape[1:])
    operands = tuple(random(seed, *shape) for seed, shape in enumerate(shapes))
    function = product(BLOCKWISE, PROJECTION)
    results, collectives = run_sharded(function, operands, (x_spec, weight_spec, output_spec))
    assert collectives <= {"all-reduce", "collective-permute"}

    def flat(x):
        is_weight = x.shape == weight_shape
        return x.reshape(len(x) if is_weight else x.shape[0] * x.shape[1], -1)

    assert_equal_numpy(map(flat, results), map(flat, operands), BLOCKWISE)


@pytest.mark.skipif(IS_OLD_JAX, reason="this JAX has no batched scatter")
def test_batch_shards_exchange_only_the_block_that_they_share():
    operands = random(0, 6, 200, 128), random(1, 128, 128), random(2, 6, 200, 128)
    shardings = [NamedSharding(MESH, spec) for spec in (P("data"), P(), P("data"))]
    step = with_gradients(product(BLOCKWISE, PROJECTION))
    text = step.lower(*jax.device_put(list(operands), shardings)).compile().as_text()
    reduced = re.findall(r"= \(?(\w+\[[\d,]*\]).* all-\w+\(", text)
    assert reduced == ["f32[128,128]"], "only the weight's gradient"


def test_blocks_may_span_sharded_heads():
    x, weight, grad = operands = operands_of(128, 256, 128)
    by_head = x.reshape(2, 128, 4, 64), weight.reshape(4, 64, 128), grad
    function = product(BLOCKWISE, (((2, 3), (0, 1)), ((), ())))
    (output, grad_x, grad_weight), collectives = run_sharded(function, by_head, LAYOUTS["row"])
    assert collectives == {"all-reduce"}
    results = output, np.reshape(grad_x, x.shape), np.reshape(grad_weight, weight.shape)
    assert_equal_numpy(results, operands, BLOCKWISE)


@needs_new_meshes
@both_recipes
@pytest.mark.parametrize("layout, out_sharding", [("column", None), ("row", P("data"))])
def test_explicit_axes(recipe, layout, out_sharding):
    mesh = Mesh(DEVICES, MESH.axis_names, axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    operands = operands_of(128, 256, 256)
    function = product(recipe, PROJECTION, out_sharding=out_sharding)
    with jax.set_mesh(mesh):
        results, collectives = run_sharded(function, operands, LAYOUTS[layout], mesh)
    assert collectives == {"all-reduce"}
    assert_equal_numpy(results, operands, recipe)


@pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="this JAX has no varying axes")
def test_shard_map_sums_the_gradients_of_shared_operands():
    operands, specs = operands_of(128, 128, 256), LAYOUTS["column"]
    per_shard = functools.partial(jax.shard_map, mesh=MESH, in_specs=specs[:2], out_specs=specs[2])
    results, collectives = run_sharded(per_shard(product(BLOCKWISE, PROJECTION)), operands, specs)
    assert collectives == {"all-reduce"}
    assert_equal_numpy(results, operands, BLOCKWISE)


@needs_new_meshes
@pytest.mark.parametrize("axes", ["Auto", "Explicit", "Manual"])
def test_all_devices_keep_one_history_of_the_whole_tensors(axes):
    recipe, specs = te.DelayedScaling(history_length=2), LAYOUTS["column"]
    kind = getattr(jax.sharding.AxisType, axes.replace("Manual", "Auto"))
    mesh = Mesh(DEVICES, MESH.axis_names, axis_types=(kind, kind))
    x, weight, grad = operands_of(8, 8, 8)
    x[1, 2, 3], grad[0, 1, 7] = 1000, -3000

    def layer(x, weight, state):
        return stateful_dot_general(x, weight, PROJECTION, recipe=recipe, state=state)

    if axes == "Manual":
        layer = jax.shard_map(layer, mesh=mesh, in_specs=(*specs[:2], P()), out_specs=specs[2])
    shardings = [NamedSharding(mesh, spec) for spec in (*specs[:2], P(), specs[2])]
    operands = jax.device_put([x, weight, empty_state(recipe), grad], shardings)
    with jax.set_mesh(mesh):
        compiled = with_gradients(layer).lower(*operands).compile()
        *_, state = compiled(*operands)
        np.testing.assert_array_equal(read_history(state), [[1000, 0], [3000, 0]])
    assert "all-gather" not in compiled.as_text()
