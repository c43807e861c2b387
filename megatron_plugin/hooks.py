"""Every name in Megatron that `enable` replaces, and why."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from megatron.core import tensor_parallel

from megatron_plugin.config import options, overlap_settings, validation
from megatron_plugin.modules import config_recipe, overlap
from megatron_plugin.modules.fused_layer import TransformerLayer
from megatron_plugin.modules.norm import build_norm
from megatron_plugin.modules.specs import SpecProvider
from megatron_plugin.patches import (
    attention,
    cpu_emulation,
    cuda_graphs,
    fp8_params,
    installed_te,
    models,
    moe,
    offload,
    optimizer,
    trainer,
    wgrad,
)
from megatron_plugin.patches import checkpoints as checkpoint_hooks
from megatron_plugin.patches import debug as watching_hooks
from megatron_plugin.runtime import compat, patching
from megatron_plugin.runtime.patching import Hook, Original, around, by, do_nothing
from te_backend.layers.owner import announce_step, share_amax
from te_backend.optimizer import FusedAdam


def _check_config(original: Original, config: Any) -> None:
    if config.transformer_impl != validation.OUR_NAME:
        return original(config)
    validation.check_config(config)  # first, or Megatron would ask for TE by name
    with validation.lifted_refusals(config):
        return original(config)


def _check_flags(original: Original, args: Any, *others: Any, **kwargs: Any) -> Any:
    if args.transformer_impl == validation.OUR_NAME:
        validation.check_flags(compat.flags_to_check(args))
        if args.fine_grained_activation_offloading:  # Megatron insists; only TE would read it
            os.environ["NVTE_CPU_OFFLOAD_V1"] = "1"
    return original(args, *others, **kwargs)


def _check_optimizer(original: Original, config: Any) -> None:
    validation.check_optimizer(config)
    original(config)


def _use_our_layer(original: Original, *args: Any, **kwargs: Any) -> Any:
    spec = original(*args, **kwargs)
    spec.module = TransformerLayer
    return spec


def _choose_final_norm(original: Original) -> Original:
    def build(config: Any, **kwargs: Any) -> Any:
        ours = config.transformer_impl == validation.OUR_NAME
        return (build_norm if ours else original)(config=config, **kwargs)

    return build


def _begin_step(original: Original, model: Any) -> None:
    original(model)
    announce_step(model, options.selected().async_amax_reduction)
    offload.begin_step(model)


def _finalize_grads(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    share_amax(model)
    return original(model, *args, **kwargs)


def _checkpoint(
    function: Original, distribute: bool, rng_tracker: Any, group: Any, *args: Any, **kwargs: Any
) -> Any:
    return tensor_parallel.checkpoint(functools.partial(function, **kwargs), distribute, *args)


def _compile_helpers(original: Original) -> None:
    if Path(original.__code__.co_filename).with_name("Makefile").exists():
        original()


def _select_overlap_file(config: Any, *, tp_comm_overlap_cfg: Any = None, **sizes: int) -> None:
    overlap_settings.select(tp_comm_overlap_cfg)


def _allow_overlap(required: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in required.items() if name != "tp_comm_overlap"}


def _any_version(*args: Any, **kwargs: Any) -> bool:
    return True


_REFUSAL = "what we lack is refused before anything is built"
_TE_VERSION = "`check_config` decides what is supported, not TE's version"
_ADAM = "without TE or Apex, Adam is unfused and the distributed optimizer resumes wrongly"
_NORMS = "without TE or Apex, gradient norm and clipping go tensor by tensor"
_WARM_UP = "it compiles activations that our kernels replace"
_GRAPHS = "under FP8, per-layer CUDA graphs reach for TE's global state"

_NEWEST = (
    Hook(
        "core.extensions.transformer_engine_spec_provider:TESpecProvider",
        by(SpecProvider),
        "every spec builder gets its modules from this provider",
        everywhere=True,
    ),
    Hook(
        "core.models.gpt.gpt_layer_specs:get_gpt_layer_with_transformer_engine_spec",
        around(_use_our_layer),
        "the provider has no slot for the layer, where the blocks are fused",
        everywhere=True,
    ),
    Hook(
        "core.transformer.transformer_block:LayerNormImpl",
        _choose_final_norm,
        "a spec for one layer does not name the final norm",
    ),
    Hook(
        "core.transformer.transformer_config:TransformerConfig.__post_init__",
        around(_check_config),
        _REFUSAL,
    ),
    Hook("training.arguments:validate_args", around(_check_flags), _REFUSAL, everywhere=True),
    Hook(
        "core.optimizer.optimizer_config:OptimizerConfig.validate",
        around(_check_optimizer),
        _REFUSAL,
    ),
    *(
        Hook(f"{module}:is_te_min_version", by(_any_version), _TE_VERSION)
        for module in (
            "core.transformer.transformer_config",
            "core.transformer.attention",
            "core.models.bert.bert_model",
            "training.arguments",
        )
    ),
    Hook(
        "core.fp8_utils:get_fp8_context",
        by(validation.fp8_context),
        "it carries `first_last_layers_bf16` to the layers",
        everywhere=True,
    ),
    Hook(
        "core.transformer.module:MegatronModule.set_is_first_microbatch",
        around(_begin_step),
        "it is the one point in a step that every rank passes",
    ),
    Hook(
        "core.distributed.finalize_model_grads:finalize_model_grads",
        around(_finalize_grads),
        "a rank that scores before the next step needs that step's scales, without a collective",
        everywhere=True,
    ),
    *(
        Hook(
            f"{block}.__init__",
            around(config_recipe.build_block),
            "its config decides the recipe of all its layers, on every pass",
        )
        for block in patching.BLOCKS
    ),
    Hook(
        "training.initialize:_initialize_tp_communicators",
        by(_select_overlap_file),
        "it would set up TE's buffers; ours are registered at first use",
    ),
    *(
        Hook(
            f"{block}.__init__",
            around(overlap.build_block),
            "all ranks must start MPI together, and all build a block",
        )
        for block in patching.BLOCKS
    ),
    Hook(
        "training.determinism:ARG_VALUES_REQUIRED_FOR_DETERMINISM",
        _allow_overlap,
        "our overlap sums in a fixed order",
    ),
    Hook(
        "core.extensions.transformer_engine:te_checkpoint",
        by(_checkpoint),
        "scales hold still within a step, so Megatron's own recompute is exact under FP8",
    ),
    Hook("core.optimizer:Adam", by(FusedAdam), _ADAM),
    Hook("core.optimizer:SGD", by(torch.optim.SGD), "it would be TE's or Apex's, if one is there"),
    Hook("core.optimizer:USING_PYTORCH_OPTIMIZER", by(False), _ADAM),
    Hook("core.optimizer.distrib_optimizer:Adam", by(FusedAdam), _ADAM),
    Hook("core.optimizer.distrib_optimizer:HAVE_APEX_OR_TE", by(True), _ADAM),
    Hook("core.optimizer.distrib_optimizer:USING_APEX_OPTIMIZER", by(True), _ADAM),
    *(
        Hook(target, by(optimizer.multi_tensor_l2norm), _NORMS)
        for target in (
            "core.optimizer.clip_grads:l2_norm_impl",
            "training.utils.common_utils:multi_tensor_l2norm",
        )
    ),
    *(
        Hook(target, by(optimizer.multi_tensor_scale), _NORMS)
        for target in (
            "core.optimizer.clip_grads:multi_tensor_scale_impl",
            "core.optimizer.clip_grads:multi_tensor_scale_tensor_impl",
            "core.optimizer.optimizer:multi_tensor_scale_impl",
        )
    ),
    Hook(
        "core.datasets.utils:compile_helpers",
        around(_compile_helpers),
        "the wheel has the dataset helper built, but exits for want of its Makefile",
    ),
    Hook("training.initialize:_warmup_jit_function", by(do_nothing), _WARM_UP),
    Hook("training.kernel_warmup:_warmup_training_kernels", by(do_nothing), _WARM_UP),
    Hook(
        "core.transformer.cuda_graphs:FP8GlobalStateManager",
        by(cuda_graphs.no_global_state),
        _GRAPHS,
        absent=True,
    ),
    Hook(
        "core.transformer.cuda_graphs:_set_skip_fp8_weight_update_tensor", by(do_nothing), _GRAPHS
    ),
    Hook(
        "core.transformer.cuda_graphs:_CudaGraphRunner.__init__",
        around(cuda_graphs.build_runner),
        _GRAPHS,
    ),
    Hook(
        "core.transformer.cuda_graphs:_CudaGraphRunner.replay_graph_capture",
        around(cuda_graphs.replay),
        "weights are cast once a step, outside the graph",
    ),
    Hook(
        "core.transformer.cuda_graphs:create_cudagraphs",
        around(cuda_graphs.capture),
        "warming up must not enter the amax history",
        everywhere=True,
    ),
    *attention.HOOKS,
    *checkpoint_hooks.HOOKS,
    *fp8_params.HOOKS,
    *wgrad.HOOKS,
    *models.HOOKS,
    *moe.HOOKS,
    *offload.HOOKS,
    *trainer.HOOKS,
    *watching_hooks.HOOKS,
)
HOOKS = compat.adapt(_NEWEST)


@functools.cache
def install() -> None:
    installed_te.install()
    if torch.cuda.is_available():
        patching.install(HOOKS)
    else:
        cpu_emulation.install(HOOKS)
