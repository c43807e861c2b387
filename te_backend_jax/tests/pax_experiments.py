"""Paxml's stock language models at a tiny size, on one batch. Nothing here knows of FP8."""

import jax.numpy as jnp
import numpy as np
from paxml import experiment_registry, learners, sgf
from paxml.tasks.lm.params import lm_cloud, nvidia
from praxis import base_input, layers, pax_fiddle, py_utils, schedules


class OneBatch(base_input.BaseInput):
    def get_next(self):
        tokens = np.random.RandomState(0).randint(64, size=(self.batch_size, 17), dtype=np.int32)
        ones = np.ones_like(tokens[:, 1:])
        return py_utils.NestedMap(
            ids=tokens[:, :-1],
            labels=tokens[:, 1:],
            paddings=np.zeros(ones.shape, np.float32),
            weights=np.ones(ones.shape, np.float32),
            segment_ids=ones,
            segment_pos=ones.cumsum(1, dtype=np.int32) - 1,
        )


class Tiny:
    NUM_LAYERS, MODEL_DIMS, HIDDEN_DIMS, NUM_HEADS, DIMS_PER_HEAD = 2, 64, 128, 4, 16
    VOCAB_SIZE, LEARNING_RATE, FPROP_DTYPE = 64, 1e-3, jnp.bfloat16

    def datasets(self):
        return [pax_fiddle.Config(OneBatch, batch_size=8, is_training=True)]

    def task(self):
        task = super().task()
        task.train.learner.optimizer.lr_schedule = pax_fiddle.Config(schedules.Constant, value=1.0)
        task.train.num_train_steps, task.train.save_interval_steps = 40, 20
        task.train.summary_interval_steps, task.train.eval_interval_steps = 1, 0
        task.train.profiler_num_steps, task.train.variable_norm_summary = 0, False
        return task


@experiment_registry.register
class Spmd(Tiny, lm_cloud.LmCloudSpmdTest):
    """Scanned and recomputed layers, with data and tensor parallelism."""

    ICI_MESH_SHAPE = (1, 2, 2)


@experiment_registry.register
class Pipeline(Tiny, lm_cloud.LmCloudSpmdPipeline):
    """It uses each layer once for each microbatch."""

    NUM_STAGES, MICROBATCH_SIZE, ICI_MESH_SHAPE = 2, 2, (2, 1, 2, 1)
    COMBINE_QKV, USE_GATED_ACTIVATION = False, True


@experiment_registry.register
class Pmap(Tiny, lm_cloud.LmCloudTransformerAdam):
    """It sums every gradient over the devices, and here has multi-query attention."""

    def task(self):
        task = super().task()
        layer = task.model.lm_tpl.stacked_transformer_tpl.transformer_layer_params_tpl
        attention = layers.multi_query_attention.MultiQueryDotProductAttention
        layer.tr_atten_tpl = pax_fiddle.Config(attention)
        return task


@experiment_registry.register
class Llama(Tiny, nvidia.Llama2_7B):
    """Its grouped-query attention makes its projections in another way."""

    NUM_KV_HEADS, ICI_MESH_SHAPE, DCN_MESH_SHAPE = 2, (1, 1, 1), (1, 1, 1)

    def task(self):
        task = super().task()
        task.vn.vn_scale = 1e-6  # Variational noise must not reach the histories.
        task.train.learner.keep_optimizer_state_for_excluded_vars = True  # Nor may the optimizer.
        return task


@experiment_registry.register
class ManyOptimizers(Spmd):
    def task(self):
        task = super().task()
        task.train.learner = pax_fiddle.Config(
            learners.MultiOptimizerLearner,
            name="learner",
            loss_name="total_loss",
            optimizer=task.train.learner.optimizer,
            auxiliary_optimizers=[task.train.learner.optimizer.clone()],
            auxiliary_regex=[".*softmax.*"],
            auxiliary_names=["softmax"],
        )
        return task


@experiment_registry.register
class Private(Spmd):
    def task(self):
        task = super().task()
        task.train.learner.stochastic_gradient = pax_fiddle.Config(sgf.DpSgdStochasticGradient)
        return task
