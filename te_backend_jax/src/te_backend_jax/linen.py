"""The FP8 product as a Linen module, which can keep the history of delayed scaling."""

from typing import Any

from flax import linen as nn
from jax import Array

from te_backend_jax.dot import stateful_dot_general
from te_backend_jax.history import empty_state, read_history
from te_backend_jax.recipes import DelayedScaling, Recipe

__all__ = ["COLLECTION", "DotGeneral", "read_history"]

COLLECTION = "_overwrite_with_gradient"  # Flax's TrainState replaces it with its gradient.


class DotGeneral(nn.Module):
    """`jax.lax.dot_general` in FP8, for a layer's `dot_general_cls`.

    Attributes:
        recipe: Any recipe. Delayed scaling adds the variable `amax_history` to `COLLECTION`.
    """

    recipe: Recipe

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        state = None
        if isinstance(self.recipe, DelayedScaling):
            state = self.variable(COLLECTION, "amax_history", empty_state, self.recipe).value
        return stateful_dot_general(*args, **kwargs, recipe=self.recipe, state=state)
