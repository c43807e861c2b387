"""Every difference between the releases of megatron-core that the plugin runs on.

The rest of the plugin is written for the newest. Here are, for the old one: what it cannot do, the
few calls that differ, and how its hook table differs. The old release's rows import the plugin's
modules late, since those import this file.
"""

import argparse
import dataclasses
import fnmatch
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

from megatron.core import package_info
from torch import Tensor, nn

from megatron_plugin.runtime.patching import Hook, Original, Replacer, around, by

OLD, NEW = "0.16.1", "0.21.0"
INSTALLED = package_info.__version__.partition("+")[0]  # a checkout appends its commit
IS_OLD = (package_info.MAJOR, package_info.MINOR) <= (0, 16)
ADVICE = f"install megatron-core {NEW}, or {OLD} on Python 3.11"

if INSTALLED not in (OLD, NEW):
    warnings.warn(f"te-backend is untested on megatron-core {INSTALLED}; {ADVICE}", stacklevel=1)

if not IS_OLD:
    try:
        from megatron.core import tensor_observation
        from megatron.core.dist_checkpointing.mapping import set_checkpoint_parameter_id
        from megatron.core.ops.loss.backends import select_cross_entropy
        from megatron.core.utils import ensure_params_ready
    except ImportError as error:
        raise ImportError(f"te-backend needs what this Megatron lacks: {error}; {ADVICE}") from None


# What the old release cannot do

LACKING = {
    "te-backend pretrain": "its wheel has no megatron.training; run Megatron-LM's pretrain_gpt.py "
    "with TE_BACKEND=1",
    "hybrid_stack_spec": "it has no HybridModel; use GPTModel with get_gpt_layer_spec",
    "MambaModel": "its spec names TE's classes; use GPTModel with get_gpt_layer_spec",
}


def require(feature: str) -> None:
    if IS_OLD:
        raise ValueError(
            f"{feature} does not work on megatron-core {INSTALLED}: {LACKING[feature]}, "
            f"or install megatron-core {NEW}"
        )


def problems(config: Any) -> Iterator[str]:
    """What `settings.check_config` refuses."""
    if not IS_OLD:
        return
    where = f"on megatron-core {INSTALLED}"
    if config.cuda_graph_impl != "none" or config.enable_cuda_graph or config.external_cuda_graph:
        yield f"CUDA graphs {where}, which keeps FP8 state for them in TE (turn them off)"
    if config.context_parallel_size > 1 and isinstance(config.cp_comm_type, list):
        yield f"a list as cp_comm_type {where}, which reads it one layer off (give one type)"
    if config.hybrid_context_parallel:
        yield "hybrid_context_parallel=True (set it to False)"
    if config.num_moe_experts and config.moe_use_legacy_grouped_gemm:
        yield "moe_use_legacy_grouped_gemm=True (set it to False)"


def head_obstacles(model: Any) -> dict[str, bool]:
    """The old release computes MTP's losses amid the code that the fused head stands in for."""
    return {f"MTP on megatron-core {INSTALLED}": IS_OLD and bool(model.config.mtp_num_layers)}


def flags_to_check(args: Any) -> Any:
    """Megatron's flags, with those that came later turned off."""
    if not IS_OLD:
        return args
    if getattr(args, "use_legacy_models", False):
        raise ValueError("te-backend does not support --use-legacy-models; leave it out")
    later = "sequence_packing_scheduler dataloader_inter_document_masking stream_ckpt_dequant"
    return argparse.Namespace(**{**dict.fromkeys(later.split()), **vars(args)})


# Calls that differ


def wait_for_parameters(*modules: nn.Module) -> None:
    """For a block that skips these modules' `forward`, and so DDP's wait for their gather."""
    if not IS_OLD:
        ensure_params_ready([p for module in modules for p in module._parameters.values()])
        return
    for module in modules:  # `is_unmodified` has seen that the hooks are DDP's
        for hook in module._forward_pre_hooks.values():
            hook(module)


def wait_for_output_weight(output_layer: nn.Module, weight: Tensor) -> None:
    if IS_OLD:  # a tied weight has been waited for by the embedding
        wait_for_parameters(output_layer)
    else:
        ensure_params_ready([weight])


def observes_logits() -> bool:
    return not IS_OLD and tensor_observation.is_observing_tensor("output_logits")


def stock_cross_entropy(fused: bool, kind: str) -> Any:
    """Only the new release asks a spec provider for its loss."""
    return select_cross_entropy(fused, kind)


def expert_arguments(
    first: Original, second: Original, pg_collection: Any, name: str | None
) -> tuple[Any, ...]:
    """What `TEGroupedMLP` takes after its config, from the builders of its two layers."""
    from megatron.core.transformer.moe import experts

    if IS_OLD:
        layers = experts.MLPSubmodules(linear_fc1=_as_class(first), linear_fc2=_as_class(second))
        return layers, pg_collection
    return experts.GroupedMLPSubmodules(first, second), pg_collection, name


def stand_in_for_parameter(plain: Tensor, parameter: Tensor) -> None:
    """Lets the optimizer find `parameter` in a state dict that holds `plain` in its place."""
    if IS_OLD:
        vars(plain)["_stands_in_for"] = parameter
    else:
        set_checkpoint_parameter_id(plain, parameter)


def loading_group(arguments: dict[str, Any]) -> Any:
    """The ranks that take part in a call of `dist_checkpointing.load`."""
    return None if IS_OLD else arguments["process_group"]


# Further functions that go by names such as 'torch.cuda.FloatTensor'.
READ_TYPE_NAMES = ("core.optimizer.clip_grads:clip_grad_by_total_norm_fp32",) if IS_OLD else ()


# The old release's hook table

_OFFLOAD = "fine_grained_activation_offload:FineGrainedActivationOffloadingInterface"
_GPT = "core.models.gpt.gpt_model:GPTModel"

# Rows that it has no use for. `_old_hooks` has other rows for the last two.
DROPPED = (
    "core.models.hybrid.*",
    "core.transformer.cuda_graphs:*",
    "core.tensor_parallel.layers:*Embedding*",
    "core.optimizer.clip_grads:multi_tensor_scale_tensor_impl",
    "core.transformer.attention:TENorm",
    "core.transformer.multi_latent_attention:TELayerNormColumnParallelLinear",
    "core.transformer.multi_latent_attention:QuantizedTensor",
    "core.transformer.multi_latent_attention:_prepare_mla_core_attention_value",
    "core.transformer.multi_token_prediction:is_inference_column_parallel_linear",
    "core.extensions.transformer_engine:te_supports_deterministic_moe_aux_loss",
    "core.models.backends:require",
    "training.determinism:*",
    "training.global_vars:*",
    "training.models.*",
    "training.checkpointing:_*",
    "training.checkpointing:resolve_*",
    "training.checkpointing:load_checkpoint",
    "training.kernel_warmup:*",
    "core.models.bert.bert_lm_head:LocalSpecProvider",
    f"{_GPT}._postprocess",
)

# Parts of a target, and what they were.
RENAMED = {
    "OptimizerConfig.validate": "OptimizerConfig.__post_init__",
    "core.activation_policy.offload.": "core.pipeline_parallel.",
    "mark_not_offload": "mark_not_offloadable",
    "training.utils.common_utils:": "training.utils:",
}

# Fields that the plugin reads, at the values under which they do nothing.
LATER_FIELDS = {
    "activation_func_tanh_clamp_scale": None,
    "activation_offload_fraction": 1.0,
    "cpu_offloading_retain_pinned_cpu_buffers": False,
    "delay_offload_until_cuda_graph": False,
    "delta_offload_bytes_across_pp_ranks": 0,
    "fine_grained_offloading_buffer_size_gib": 0.0,
    "fine_grained_offloading_max_inflight_offloads": None,
    "mlp_chunks_for_training": 1,
    "use_mup": False,
    "wide_residual": None,
}


def adapt(hooks: Sequence[Hook]) -> tuple[Hook, ...]:
    """The hook table for the installed release. Later rows wrap earlier ones."""
    if not IS_OLD:
        return tuple(hooks)
    kept = []
    for hook in hooks:
        if not any(fnmatch.fnmatchcase(hook.target, pattern) for pattern in DROPPED):
            target = functools.reduce(lambda t, to: t.replace(*to), RENAMED.items(), hook.target)
            kept.append(hook._replace(target=target))
    return (*kept, *_old_spec_hooks(), *_old_hooks())


def _as_class(build: Callable[..., Any]) -> type:
    """Its `build_module` calls a class, but takes a function as it is."""
    return type(build.__name__, (), {"__new__": lambda _, *args, **kwargs: build(*args, **kwargs)})


def _with_attributes(**attributes: Any) -> Replacer:
    def add(kind: type) -> type:
        for name, value in attributes.items():
            setattr(kind, name, value)
        return kind

    return add


def _old_spec_hooks() -> Iterator[Hook]:
    from megatron.core.transformer.identity_op import IdentityOp

    from megatron_plugin.config.validation import OUR_NAME
    from megatron_plugin.modules import linear
    from megatron_plugin.modules.attention import CoreAttention
    from megatron_plugin.modules.fused_mlp import MLP
    from megatron_plugin.modules.norm import build_norm
    from megatron_plugin.modules.specs import SpecProvider

    norm = _as_class(build_norm)

    class Provider(SpecProvider):
        def layer_norm(self, *args: Any, **kwargs: Any) -> type:
            return norm

        def grouped_mlp_modules(self, grouped: bool, legacy: bool = False) -> tuple[type, None]:
            if legacy:
                raise ValueError("te-backend does not support moe_use_legacy_grouped_gemm=True")
            return _as_class(super().grouped_mlp_modules(grouped)), None

    def use_our_mlp(original: Original, backend: Any, *args: Any, **kwargs: Any) -> Any:
        spec = original(backend, *args, **kwargs)
        if isinstance(backend, Provider) and issubclass(MLP, spec.module):
            spec.module = MLP
        return spec

    def name_no_qk_norm(original: Original, *args: Any, **kwargs: Any) -> Any:
        spec = original(*args, **kwargs)
        parts = spec.submodules.self_attention.submodules
        if getattr(parts, "k_layernorm", None) is IdentityOp:  # MLA has no such part
            parts.q_layernorm = parts.k_layernorm = None
        return spec

    def choose_head_norm(original: Original) -> Original:
        def build(config: Any, **sizes: Any) -> Any:
            if config.transformer_impl == OUR_NAME:
                return build_norm(config, **sizes, extra_state=False)
            return original(config=config, **sizes)

        return build

    gpt, block = "core.models.gpt.gpt_layer_specs", "core.transformer.transformer_block"
    classes = {
        "TEColumnParallelLinear": linear.ColumnParallelLinear,
        "TEDotProductAttention": CoreAttention,
        "TEFusedMLP": MLP,
        "TELayerNormColumnParallelLinear": linear.NormLinear,
        "TENorm": norm,
        "TERowParallelLinear": linear.RowParallelLinear,
        "TESpecProvider": Provider,
        "HAVE_TE": True,
    }
    layer = "HAVE_TE TEDotProductAttention TELayerNormColumnParallelLinear TERowParallelLinear"
    for module, names in {
        gpt: "TEFusedMLP TENorm TESpecProvider",
        "core.extensions.transformer_engine": "TEFusedMLP",  # only known MLPs get their group
        "core.transformer.multi_token_prediction": "TESpecProvider",
        "core.models.bert.bert_layer_specs": layer,
        "core.models.T5.t5_spec": f"{layer} TEColumnParallelLinear TENorm",
    }.items():
        for name in names.split():
            yield Hook(f"{module}:{name}", by(classes[name]), "it names TE's classes", absent=True)
    yield from (
        Hook(
            "core.extensions.transformer_engine_spec_provider:TESpecProvider",
            by(Provider),
            "its specs hold classes, and experts come with their submodules",
            everywhere=True,
        ),
        Hook(f"{block}:LayerNormImpl", _as_class, "its specs hold classes"),
        Hook(
            f"{gpt}:get_mlp_module_spec_for_backend",
            around(use_our_mlp),
            "the provider has no slot for the MLP",
            everywhere=True,
        ),
        Hook(
            f"{gpt}:get_gpt_layer_with_transformer_engine_spec",
            around(name_no_qk_norm),
            "the fused block takes any QK norm for a real one",
            everywhere=True,
        ),
        Hook(f"{gpt}:is_te_min_version", by(lambda *_: True), "the op fuser asks for TE's version"),
        Hook(f"{block}:_get_block_submodules", around(_call_spec), _UNCALLED),
        Hook(f"{gpt}:get_gpt_mtp_block_spec_for_backend", around(_call_spec_for_mtp), _UNCALLED),
        Hook(
            "core.models.bert.bert_lm_head:LNImpl",
            choose_head_norm,
            "without Apex, the head's norm refuses sequence parallelism",
        ),
    )


_UNCALLED = "`--spec` passes the named object on uncalled"


def _called(config: Any, spec: Any, vp_stage: int | None) -> Any:
    from megatron_plugin import get_gpt_layer_spec

    return spec(config, vp_stage) if spec is get_gpt_layer_spec else spec


def _call_spec(
    original: Original, config: Any, spec: Any, vp_stage: int | None = None, pp_rank: Any = None
) -> Any:
    return original(config, _called(config, spec, vp_stage), vp_stage, pp_rank)


def _call_spec_for_mtp(original: Original, config: Any, spec: Any, *args: Any, **kw: Any) -> Any:
    return original(config, _called(config, spec, kw.get("vp_stage")), *args, **kw)


def _old_hooks() -> Iterator[Hook]:
    from megatron.core.extensions import transformer_engine as extensions
    from megatron.core.models.common.embeddings.yarn_rotary_pos_embedding import (
        _yarn_get_concentration_factor_from_config as yarn_factor,
    )

    from megatron_plugin.config.validation import OUR_NAME
    from megatron_plugin.modules.fused_layer import TransformerLayer
    from megatron_plugin.modules.head import head_of
    from te_backend.layers.dense.loss import cross_entropy

    def our_loss(model: Any) -> Any:
        config = model.config
        is_ours = config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl == "te"
        return cross_entropy if is_ours else None

    def run_head(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        head = None if args else head_of(model, kwargs.get("labels"))
        if head is None:
            return original(model, *args, **kwargs)
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else None
        return head(kwargs["hidden_states"], model.output_layer, weight, kwargs["labels"])

    def pass_input_first(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, TransformerLayer) and not args:
            args = (kwargs.pop("hidden_states"),)
        return original(layer, *args, **kwargs)

    def refuse_mamba(original: Original, model: Any, config: Any, *args: Any, **kw: Any) -> None:
        if config.transformer_impl == OUR_NAME:
            require("MambaModel")
        original(model, config, *args, **kw)

    later, transformer = "the plugin reads what the new release has", "core.transformer"
    layer = f"{transformer}.transformer_layer:TransformerLayer"
    additions: dict[str, dict[str, Any]] = {
        f"{transformer}.transformer_config:TransformerConfig": LATER_FIELDS,
        "core.optimizer.optimizer_config:OptimizerConfig": {"optimizer_cuda_graph": False},
        _GPT: {"logit_dtype": None, "vocab_parallel_cross_entropy": property(our_loss)},
        f"{transformer}.attention:Attention": {
            "_yarn_concentration_factor": property(lambda self: yarn_factor(self.config))
        },
        f"{transformer}.moe.experts:TEGroupedMLP": {"_unfused_forward": _unfused_experts},
    }
    for target, attributes in additions.items():
        yield Hook(target, _with_attributes(**attributes), later)
    for module in ("transformer_block", "moe.moe_layer"):
        yield Hook(
            f"{transformer}.{module}:te_checkpoint",
            by(lambda *args, **kwargs: extensions.te_checkpoint(*args, **kwargs)),
            "without TE, it is not imported",
            absent=True,
        )
    yield from (
        Hook(f"{_GPT}._postprocess", around(run_head), "there is no `output_processor`"),
        Hook(
            "core.models.common.language_module.language_module:te_parallel_cross_entropy",
            by(lambda logits, labels, group, capturable: cross_entropy(logits, labels, group)),
            "the provider has no slot for the loss",
        ),
        Hook(f"{layer}.__call__", around(pass_input_first), "the block passes it by keyword"),
        Hook(f"{layer}._forward_mlp", around(_drop_packing), "it takes no `packed_seq_params`"),
        Hook(
            "core.models.mamba.mamba_model:MambaModel.__init__",
            around(refuse_mamba),
            "its spec would build mocks, or TE's layers without FP8",
        ),
        Hook(
            f"{transformer}.moe.shared_experts:is_te_min_version",
            by(lambda *_: False),
            "without TE, asking for its version raises",
        ),
        Hook(
            "core.utils:get_thd_batch_on_this_cp_rank",
            around(_with_any_te_version),
            "it asks for TE's version before it calls our `tex`",
            everywhere=True,
        ),
        Hook(
            f"{transformer}.moe.token_dispatcher:permute",
            around(lambda original, *args, **kwargs: original(*args, **kwargs)[:3]),
            "it returns three values, not five",
        ),
        Hook(
            "core.tensor_parallel.random:CheckpointWithoutOutput.__init__",
            around(lambda original, checkpoint, fp8=None: original(checkpoint, None)),
            "it takes even False for FP8, and then reaches for TE's global state",
        ),
        Hook(
            f"{transformer}.multi_token_prediction:MultiTokenPredictionLayer._checkpointed_forward",
            around(_recompute_prediction),
            "under FP8 it passes tensors by keyword, where they would get no gradient",
        ),
        Hook(
            f"core.pipeline_parallel.{_OFFLOAD}.group_commit",
            by(staticmethod(lambda tensor, *args, **kwargs: tensor)),
            "Megatron's layers call it even where the interface does not offload",
        ),
        Hook(
            "core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_param_sync",
            around(_report_forced_gather),
            "a forced gather would leave FP8 weights with their old transposes",
        ),
        Hook(
            "core.optimizer.distrib_optimizer:DistributedOptimizer.__init__",
            around(_release_initial_values),
            "a rank that has no shard of an FP8 weight would keep its initial values on the host",
        ),
        Hook(
            "core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_state_dict",
            around(_shard_optimizer),
            "it looks for the FP8 parameters themselves in the model's state dict",
        ),
        Hook(
            "core.dist_checkpointing.strategies.filesystem_async:_process_memory",
            by(lambda: 0),
            "for a debug line it wants psutil, without which a save waits for ever",
        ),
        Hook(
            "training.initialize:_initialize_tp_communicators",
            around(_pass_overlap_file),
            "it is given no arguments, and reads the flags",
        ),
    )


def _unfused_experts(experts: Any, rows: Tensor, groups: Any, probs: Tensor) -> Tensor:
    from megatron.core.transformer.moe.experts import TEGroupedMLP

    counts = SimpleNamespace(tolist=lambda: groups)  # they stay on the device
    return TEGroupedMLP.forward(experts, rows, counts, probs.squeeze(-1))[0]


def _drop_packing(original: Original, *args: Any, packed_seq_params: Any = None, **kw: Any) -> Any:
    return original(*args, **kw)


def _with_any_te_version(original: Original, *args: Any, **kwargs: Any) -> Any:
    with mock.patch("megatron.core.utils.is_te_min_version", lambda *_: True):
        return original(*args, **kwargs)


def _recompute_prediction(original: Original, layer: Any, function: Original, **given: Any) -> Any:
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}

    def run(*values: Tensor) -> Any:
        return function(**given | dict(zip(tensors, values, strict=True)))

    return original(layer, run, *tensors.values())


def _report_forced_gather(original: Original, buckets: Any, force_sync: bool = False) -> None:
    from megatron.core import fp8_utils

    original(buckets, force_sync=force_sync)
    if force_sync and buckets.ddp_config.overlap_param_gather:
        fp8_utils.post_all_gather_processing(
            list(filter(fp8_utils.is_float8tensor, buckets.params))
        )


def _release_initial_values(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    from megatron.core.fp8_utils import is_float8tensor

    original(wrapper, *args, **kwargs)
    for buffer in () if wrapper.is_stub_optimizer else wrapper.buffers:
        for weight in filter(is_float8tensor, buffer.params):
            weight.clear_high_precision_init_val()


def _shard_optimizer(
    original: Original, wrapper: Any, model_sharded_state_dict: Any = None, *args: Any, **kw: Any
) -> Any:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

    def with_parameter(shard: Any) -> Any:
        parameter = getattr(getattr(shard, "data", None), "_stands_in_for", None)
        return shard if parameter is None else dataclasses.replace(shard, data=parameter)

    state = dict_list_map_outplace(with_parameter, model_sharded_state_dict or {})
    return original(wrapper, state, *args, **kw)


def _pass_overlap_file(select: Original) -> None:
    from megatron.training import get_args

    select(None, tp_comm_overlap_cfg=get_args().tp_comm_overlap_cfg)
