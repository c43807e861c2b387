"""Puts the projections and feed-forward layers of Praxis's transformers in FP8.

The start-up hook calls the two `patch_` functions, each once its module has been imported.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging
from jax import Array
from praxis import base_layer, pax_fiddle

from te_backend_jax.dot import stateful_dot_general
from te_backend_jax.history import state_shape
from te_backend_jax.recipes import DelayedScaling

RECIPE = DelayedScaling(format="hybrid", history_length=1024)


class Fp8Einsum(base_layer.BaseLayer):
    """Stands in for Praxis's `EinsumOp`, on an input and a weight."""

    def setup(self) -> None:
        collections = base_layer.WeightHParamsCollection
        history = base_layer.WeightHParams(
            shape=state_shape(RECIPE),
            init=base_layer.WeightInit.Constant(0.0),
            dtype=jnp.float32,
            mesh_shape=self.mesh_shape,
            tensor_split_dims_mapping=None if self.mesh_shape is None else [None, None],
            collections=[
                collections.OVERWRITE_WITH_GRADIENT,
                collections.DISALLOW_BFLOAT16_CONVERSION,
            ],
        )
        self.create_variable("amax_history", history)

    def __call__(self, equation: str, x: Array, weight: Array) -> Array:
        state = self.get_variable(base_layer.PARAMS, "amax_history")  # `theta` might cast it.
        dimension_numbers, order = _parse(equation, x.ndim)
        product = stateful_dot_general(x, weight, dimension_numbers, recipe=RECIPE, state=state)
        return product.transpose(order)


def _parse(equation: str, input_axes: int) -> tuple[Any, list[int]]:
    """A projection's dimension numbers, and the order of its result's axes.

    `jnp.einsum` may swap its operands, which would scale the weight by the input's history.
    """
    named = len(equation.partition(",")[0].replace("...", ""))
    equation = equation.replace("...", "0123456789"[: input_axes - named])
    x, weight, result = equation.replace("->", ",").split(",")
    summed = [axis for axis in x if axis in weight]
    free = [axis for axis in x + weight if axis not in summed]
    if sorted(free) != sorted(result):
        raise ValueError(f"{equation} is no projection, and so ENABLE_FP8 cannot take it")
    contracted = [x.index(axis) for axis in summed], [weight.index(axis) for axis in summed]
    return (contracted, ((), ())), [free.index(axis) for axis in result]


def patch_layers(layers: ModuleType) -> None:
    """Changes the children as they are made, which covers every way to configure a model.

    `Linear` and `Einsum` change only where they are projections, and not as in the softmax.
    """

    def einsum(layer: Any, template: Any) -> Any:
        # Any other einsum is one that the experiment has chosen.
        return pax_fiddle.Config(Fp8Einsum) if template.cls is layers.EinsumOp else template

    def in_attention(layer: Any, template: Any) -> Any:
        attention = layers.grouped_query_attention.GroupedQueryAttention
        return einsum(layer, template) if isinstance(layer.parent, attention) else template

    def feed_forward(layer: Any, template: Any) -> Any:
        if hasattr(getattr(template, "linear_tpl", None), "einsum_tpl"):
            template = template.clone()
            template.linear_tpl.einsum_tpl = einsum(layer, template.linear_tpl.einsum_tpl)
        return template

    _change_children(layers.attentions.AttentionProjection, einsum)
    _change_children(layers.attentions.CombinedQKVProjectionLayer, einsum)
    _change_children(layers.multi_query_attention.OneHeadedAttentionProjection, einsum)
    _change_children(layers.Einsum, in_attention)
    _change_children(layers.TransformerFeedForward, feed_forward)
    logging.info("te-backend: projections and feed-forward layers run in FP8, with %s", RECIPE)


def _change_children(kind: Any, change: Callable[[Any, Any], Any]) -> None:
    original = kind.create_child

    @functools.wraps(original)
    def create_child(self: Any, name: str, params: Any, **options: Any) -> Any:
        return original(self, name, change(self, params), **options)

    kind.create_child = create_child


def patch_trainer(trainer: Any) -> None:
    """Keeps Paxml from treating an amax history as an ordinary weight or gradient."""
    _keep_noise_from_histories(trainer.tasks_lib.SingleTask)
    _keep_histories_from_optimizers(trainer.tasks_lib)
    _refuse_learners(trainer)


def _keep_histories_from_optimizers(tasks: Any) -> None:
    """`keep_optimizer_state_for_excluded_vars` would give them state that no update expects."""
    original = tasks.get_excluded_var_mask_for_opt

    @functools.wraps(original)
    def get_excluded_var_mask_for_opt(var_weight_hparams: Any, learner: Any) -> Any:
        return jax.tree.map(
            lambda kind, is_excluded: is_excluded or base_layer.var_overwrite_with_gradient(kind),
            var_weight_hparams,
            original(var_weight_hparams, learner),
        )

    tasks.get_excluded_var_mask_for_opt = get_excluded_var_mask_for_opt


def _keep_noise_from_histories(task: Any) -> None:
    """By default, variational noise is added to every variable."""
    original = task.maybe_adjust_train_state

    @functools.wraps(original)
    def maybe_adjust_train_state(
        self: Any, step: Array, mdl_vars: Any, var_weight_hparams: Any, prng_key: Array
    ) -> Any:
        noisy = original(self, step, mdl_vars, var_weight_hparams, prng_key)
        if noisy is mdl_vars:
            return mdl_vars
        is_history = base_layer.var_overwrite_with_gradient
        return jax.tree.map(
            lambda kind, old, new: old if is_history(kind) else new,
            var_weight_hparams,
            mdl_vars,
            noisy,
        )

    task.maybe_adjust_train_state = maybe_adjust_train_state


def _refuse_learners(trainer: Any) -> None:
    original = trainer.get_excluded_var_masks  # Every training step asks for these.

    @functools.wraps(original)
    def get_excluded_var_masks(var_weight_hparams: Any, learner: Any) -> Any:
        if any(map(base_layer.var_overwrite_with_gradient, jax.tree.leaves(var_weight_hparams))):
            if isinstance(learner, trainer.learners_lib.MultiOptimizerLearner):
                _refuse(learner, "passes the amax history to its optimizers")
            private = trainer.sgf.DpSgdStochasticGradient, trainer.sgf.PercoreClippedDpSgdGradient
            if isinstance(learner.stochastic_gradient, private):
                _refuse(learner.stochastic_gradient, "clips the amax history and adds noise to it")
        return original(var_weight_hparams, learner)

    trainer.get_excluded_var_masks = get_excluded_var_masks


def _refuse(culprit: object, reason: str) -> None:
    raise ValueError(f"{type(culprit).__name__} {reason}; use another, or unset ENABLE_FP8")
