"""Delayed scaling in Linen and NNX: the torch side's results, and a history that lasts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.training.train_state import TrainState

import te_backend_jax as te
import te_backend_jax.linen as te_linen
import te_backend_jax.nnx as te_nnx
from reference import SAMPLE, error, random, stored_operands
from support import BLOCKWISE, MATMUL, SUM_ERROR, product, with_gradients
from te_backend_jax.history import empty_state, next_state, read_history

RECIPE = te.DelayedScaling(history_length=3)
X, WEIGHT = random(0, 4, 8), random(1, 8, 8)


def delayed(recipe=RECIPE):
    def layer(x, weight, state):
        variables = {te_linen.COLLECTION: {"amax_history": state}}
        return te_linen.DotGeneral(recipe).apply(variables, x, weight, MATMUL)

    return layer


step = with_gradients(delayed())


def state_after(*amaxes):
    state = empty_state(RECIPE)
    for amax in amaxes:
        *_, state = step(np.full_like(X, amax), WEIGHT, state, np.full_like(X, -2 * amax))
    return state


def assert_same_bits(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("algorithm, margin", [("max", 1), ("most_recent", 0)])
def test_five_steps_equal_the_torch_sides(torch_results, algorithm, margin):
    recipe = te.DelayedScaling(history_length=2, algorithm=algorithm, margin=margin)
    run, state = with_gradients(delayed(recipe)), empty_state(recipe)
    for index in range(5):
        x, weight, grad = stored_operands(index)
        *results, state = run(x, weight, state, grad)
        for which, result in enumerate(results):
            expected = torch_results[f"{algorithm}.{index}.{which}"]
            assert error(np.asarray(result)[SAMPLE], expected) < SUM_ERROR


def test_the_history_keeps_the_newest_usable_amaxes():
    state = state_after(1, 5, 0, 3, np.inf, 7, np.nan)
    assert_same_bits(read_history(state), np.float32([[7, 3, 5], [14, 6, 10]]))


def test_a_layer_used_many_times_adds_one_entry():
    def microbatches(xs, weight, state):
        layer = jax.checkpoint(delayed())
        return jax.lax.map(lambda x: layer(x, weight, state), xs)

    xs = np.stack([np.full_like(X, amax) for amax in (0, 9, 2, 1)])
    *_, state = with_gradients(microbatches)(xs, WEIGHT, state_after(5, 3), -xs)
    assert_same_bits(read_history(state), np.float32([[9, 3, 5], [9, 6, 10]]))


@pytest.mark.parametrize("combine", [jnp.sum, jnp.mean])
def test_the_history_survives_a_reduction_over_devices(combine):
    states = jnp.stack([state_after(5.1, 3.3, amax) for amax in (1, 8, 12)])
    expected = np.float32([[12, 3.3, 5.1], [24, 6.6, 10.2]])
    assert_same_bits(read_history(combine(states, 0)), expected)


@jax.jit
def history_after_uses(history, amaxes):
    """As a loop does it that adds up each microbatch's share of the mean."""

    def add(total, amax):
        return total + next_state(history, jnp.stack([amax, amax])) / len(amaxes), None

    return read_history(jax.lax.scan(add, empty_state(RECIPE), amaxes)[0])


OLDER = np.float32([[3e38, 0.1, 7], [2e-38, 1.9999, 7]])


@pytest.mark.parametrize("amax", np.float32([2e-38, 0.1, 1.3, 1.9999, 777.7, 3e38]), ids=str)
def test_one_slightly_larger_among_hundreds_of_equal_amaxes_is_found(amax):
    for largest in (amax, np.nextafter(amax, np.float32(np.inf)), amax * np.float32(1.001)):
        amaxes = np.full(999, amax)
        amaxes[500] = largest
        expected = np.concatenate([[[largest]] * 2, OLDER[:, :2]], 1)
        assert_same_bits(history_after_uses(OLDER, amaxes), expected)


@pytest.mark.parametrize("dtype, excess", [(jnp.bfloat16, 0), (np.float32, 2**-7)])
def test_the_entry_of_many_different_amaxes_is_their_largest(dtype, excess):
    generator = np.random.default_rng(0)
    for spread in (1e-4, 0.01, 0.3, 3):
        for uses in (2, 30, 999):
            amaxes = np.zeros(999, np.float32)
            amaxes[:uses] = generator.lognormal(generator.normal(0, 9), spread, uses).astype(dtype)
            entry = history_after_uses(OLDER, amaxes)[0, 0]
            assert amaxes.max() <= entry <= amaxes.max() * (1 + excess)


def test_the_largest_of_several_uses_does_not_saturate():
    xs = np.stack([np.full_like(X, amax) for amax in (250, *[130] * 7)])
    run, state = with_gradients(jax.vmap(delayed(), (0, None, None))), empty_state(RECIPE)
    for _ in range(2):
        outputs, *_, state = run(xs, np.eye(8, dtype=np.float32), state, xs)
    assert error(outputs[0], xs[0]) < 0.04


@pytest.mark.parametrize(
    "state, kind, message",
    [
        (empty_state(RECIPE).astype(jnp.bfloat16), TypeError, "keep it in float32"),
        (empty_state(te.DelayedScaling()), ValueError, "history_length=3"),
    ],
)
def test_a_history_that_does_not_fit_is_refused(state, kind, message):
    with pytest.raises(kind, match=message):
        delayed()(X, WEIGHT, state)


def test_linen_trains_and_resumes():
    model = nn.Dense(8, dot_general_cls=functools.partial(te_linen.DotGeneral, RECIPE))
    fresh = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=optax.adam(0.1)
    )

    @jax.jit
    def train(state, x):
        grads = jax.grad(lambda variables: jnp.mean(model.apply(variables, x) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    trained = train(train(fresh, 3 * X), X)
    [history] = jax.tree.leaves(trained.params[te_linen.COLLECTION])
    assert_same_bits(read_history(history)[0], np.abs(X).max() * np.float32([1, 3, 0]))
    restored = serialization.from_bytes(fresh, serialization.to_bytes(trained))
    assert_same_bits(train(restored, X), train(trained, X))
    forgetful = {**fresh.params, "params": trained.params["params"]}
    assert (model.apply(forgetful, X) != model.apply(restored.params, X)).any()


def test_nnx_trains_and_resumes(tmp_path):
    def build():
        model = nnx.Linear(8, 8, dot_general=te_nnx.DotGeneral(RECIPE), rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer, x):
        wrt = nnx.DiffState(0, (nnx.Param, te_nnx.AmaxHistory))
        grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2), argnums=wrt)(model)
        grads, histories = nnx.split_state(grads, nnx.Param, te_nnx.AmaxHistory)
        optimizer.update(model, grads)
        nnx.update(model, histories)

    trained, restored = build(), build()
    train(*trained, 3 * X)
    train(*trained, X)
    history = read_history(trained[0].dot_general.amax_history[...])
    assert_same_bits(history[0], np.abs(X).max() * np.float32([1, 3, 0]))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(trained[0]))
        checkpointer.wait_until_finished()
        nnx.update(restored[0], checkpointer.restore(tmp_path / "model", nnx.state(restored[0])))
    train(*trained, X)
    train(*restored, X)
    assert_same_bits(nnx.state(restored[0]), nnx.state(trained[0]))


def test_a_recipe_without_state_fits_flaxs_layers():
    function = functools.partial(te.dot_general, recipe=BLOCKWISE)
    expected, variables = product(BLOCKWISE)(X, WEIGHT), {"params": {"kernel": WEIGHT}}
    module = functools.partial(te_linen.DotGeneral, BLOCKWISE)
    for choice in ({"dot_general": function}, {"dot_general_cls": module}):
        assert_same_bits(nn.Dense(8, use_bias=False, **choice).apply(variables, X), expected)
    for choice in (function, te_nnx.DotGeneral(BLOCKWISE)):
        layer = nnx.Linear(8, 8, use_bias=False, dot_general=choice, rngs=nnx.Rngs(0))
        layer.kernel[...] = WEIGHT
        assert_same_bits(layer(X), expected)
