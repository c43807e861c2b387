"""The FP8 product as an NNX module, which can keep the history of delayed scaling."""

from typing import Any

import flax
from jax import Array

from te_backend_jax.dot import check_recipe, stateful_dot_general
from te_backend_jax.history import empty_state, read_history
from te_backend_jax.recipes import DelayedScaling, Recipe

if tuple(map(int, flax.__version__.split(".")[:2])) < (0, 11):
    raise ImportError(f"NNX layers need Flax 0.11 or newer, and this is {flax.__version__}")

from flax import nnx

__all__ = ["AmaxHistory", "DotGeneral", "read_history"]


class AmaxHistory(nnx.Variable):
    """The state of delayed scaling. A training step replaces it with its gradient."""


class DotGeneral(nnx.Module):
    """`jax.lax.dot_general` in FP8, for a layer's `dot_general`. It takes any recipe."""

    def __init__(self, recipe: Recipe) -> None:
        check_recipe(recipe)
        self.recipe = recipe
        if isinstance(recipe, DelayedScaling):
            self.amax_history = AmaxHistory(empty_state(recipe))

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        state = self.amax_history[...] if isinstance(self.recipe, DelayedScaling) else None
        return stateful_dot_general(*args, **kwargs, recipe=self.recipe, state=state)
