"""Reads Megatron's config: what is refused, and which recipe a layer gets."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from megatron.core.fp8_utils import is_first_last_bf16_layer

from megatron_plugin.config import options
from megatron_plugin.patches import fp8_params, offload
from megatron_plugin.runtime import compat
from te_backend import DelayedScaling, Linear
from te_backend.fp8.recipes import RECIPES, Recipe
from te_backend.layers.attention.module import EXCHANGES
from te_backend.parallel.tensor.bootstrap import BACKENDS

OUR_NAME = "transformer_engine"  # the value of `transformer_impl` that selects this backend
SOFTMAXES = ("vanilla", "off-by-one", "learnable")

# Settings that only TE's modules or kernels act on, each with the values that ask nothing of them.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "fp4": (None,),
    "fp8_dot_product_attention": (False,),
    "fp8_multi_head_attention": (False,),
    "fp8_output_proj": (False,),
    "fp8_quantizer_factory": (None,),
    "fp8_recipe_attrs": (None, {}),
    "quant_recipe": (None,),
    "use_kitchen": (False,),
    "symmetric_ar_type": (None,),
    "gtp_weight_remat_size": (1,),
    "expert_gtp_weight_remat_size": (1,),
    "delay_wgrad_compute": (False,),
    "cuda_graph_impl": ("none", "local", "full_iteration"),
    "batch_invariant_mode": (False,),
    "use_te_activation_func": (False,),
    "rmsnorm_impl": ("te",),
    "use_grouped_gemm_for_dense_mlp": (False,),
    "attention_cp_layout": ("zigzag",),
    "dynamic_context_parallel": (False,),
    "sequence_packing_scheduler": (None,),
    "attn_logit_softcapping": (None,),
    "qk_clip": (False,),
    "log_max_attention_logit": (False,),
    "flash_attention_version": (None, 2),
    "flash_decode": (False,),
    "fused_single_qkv_rope": (False,),
    "mla_down_proj_fusion": (False,),
    "cache_mla_latents": (False,),
    "use_fused_mla_q_uproj": (False,),
    "use_fused_mla_kv_rope_quant": (False,),
    "experimental_attention_variant": (None,),
    "moe_single_grouped_weight": (False,),
    "moe_single_grouped_bias": (False,),
    "moe_mlp_glu_interleave_size": (None,),
    "moe_latent_size": (None,),
    "moe_paged_stash": (False,),
    "use_grouped_gemm_for_shared_expert": (False,),
    "overlap_moe_expert_parallel_comm": (False,),
    "overlap_dispatch_backward_with_experts_wgrad": (False,),
}

# Flags that ask for what is untested.
REFUSED_FLAGS = (
    "sequence_packing_scheduler",
    "use_megatron_fsdp",
    "use_torch_fsdp2",
)

_building_bf16_layer: ContextVar[bool] = ContextVar("building_bf16_layer", default=False)


def check_flags(args: Any) -> None:
    for name in REFUSED_FLAGS:
        if getattr(args, name):
            raise ValueError(
                f"te-backend does not support --{name.replace('_', '-')}; leave it out"
            )
    if args.dataloader_inter_document_masking and args.context_parallel_size > 1:
        raise ValueError(
            "--dataloader-inter-document-masking does not pad documents into the equal chunks that "
            "context parallelism needs; leave one of the two out"
        )
    if args.fp8_param_gather and args.stream_ckpt_dequant:
        raise ValueError(
            "te-backend does not support --fp8-param-gather with --stream-ckpt-dequant; "
            "leave the second out"
        )


def check_optimizer(config: Any) -> None:
    for name in ("optimizer_cpu_offload", "use_precision_aware_optimizer", "optimizer_cuda_graph"):
        if getattr(config, name):
            raise ValueError(f"te-backend's Adam does not support {name}; turn it off")


def check_model(model: Any) -> None:
    blocks = [getattr(model, name, None) for name in ("encoder", "decoder")]
    modules = [m for block in filter(None, blocks) for m in list(block.layers.modules())[1:]]
    if model.config.fp8 and modules and not any(isinstance(module, Linear) for module in modules):
        raise ValueError(
            "fp8 is set, but these are Megatron's local layers, which ignore it; leave "
            "transformer_impl at its default and use megatron_plugin.get_gpt_layer_spec"
        )


def check_selected(config: Any) -> None:
    """Under another name, the hooks would take our layers for Megatron's, and guard nothing."""
    if config.transformer_impl != OUR_NAME:
        raise ValueError(
            "te-backend's layers cannot be built under "
            f"transformer_impl={config.transformer_impl!r}; leave it at its default"
        )


def check_config(config: Any) -> None:
    problems = [
        f"{name}={getattr(config, name)!r} (set it to {' or '.join(map(repr, allowed))})"
        for name, allowed in NEUTRAL_VALUES.items()
        if getattr(config, name, allowed[0]) not in allowed  # some are MLA's alone
        and (config.num_moe_experts or not name.startswith("moe_"))
    ]
    recipe = getattr(config.fp8_recipe, "value", config.fp8_recipe)
    if config.fp8 and recipe not in RECIPES:
        problems.append(f"fp8_recipe={recipe!r} (choose one of {', '.join(RECIPES)})")
    if config.cuda_graph_impl != "none" and not torch.cuda.is_available():
        problems.append("CUDA graphs without a GPU (set cuda_graph_impl to 'none')")
    exchanges = (
        config.cp_comm_type if isinstance(config.cp_comm_type, list) else [config.cp_comm_type]
    )
    if config.context_parallel_size > 1 and not {*exchanges} <= {None, *EXCHANGES}:
        problems.append(
            f"cp_comm_type={config.cp_comm_type!r} (choose from {', '.join(EXCHANGES)})"
        )
    if config.softmax_type not in SOFTMAXES:
        problems.append(
            f"softmax_type={config.softmax_type!r} (choose from {', '.join(SOFTMAXES)})"
        )
    problems += compat.problems(config)
    problems += offload.problems(config)
    if config.fp8_param:
        problems += fp8_params.problems(config)
    if config.tp_comm_overlap:
        problems += _overlap_problems(config)
    if problems:
        raise ValueError(f"te-backend does not support {'; '.join(problems)}")
    recipe_of(config)


@contextlib.contextmanager
def lifted_refusals(config: Any) -> Iterator[None]:
    """Hides from Megatron's own checks what only TE cannot combine: offload with pipelining or
    recompute, and delayed scaling with recomputed norms and activations or with BF16 layers.
    It also hides the fused permutation, for which those checks look for TE's kernels."""
    hidden: dict[str, Any] = {"cpu_offloading": False, "moe_permute_fusion": False}
    if config.fp8 and config.fp8_recipe == "delayed":
        hidden["fp8_recipe"] = "tensorwise"
    real = {name: getattr(config, name) for name in hidden}
    vars(config).update(hidden)
    try:
        yield
    finally:
        vars(config).update(real)


def _overlap_problems(config: Any) -> Iterator[str]:
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        yield "tp_comm_overlap without sequence_parallel (turn that on, or this off)"
    if config.tp_comm_bootstrap_backend not in BACKENDS:
        backend = config.tp_comm_bootstrap_backend
        yield f"tp_comm_bootstrap_backend={backend!r} (choose one of {', '.join(BACKENDS)})"
    if config.deterministic_mode and options.selected().overlap_auto:
        yield "overlap_auto with deterministic_mode (turn one off: timings would order the sums)"


def recipe_of(config: Any) -> Recipe | None:
    """The recipe of the layer that is being built."""
    return None if is_building_bf16_layer() else recipe_in(config, options.selected())


def is_building_bf16_layer() -> bool:
    return _building_bf16_layer.get()


def recipe_in(config: Any, chosen: options.Options) -> Recipe | None:
    if not config.fp8:
        return None
    kind = RECIPES[config.fp8_recipe]
    fields = {
        "format": config.fp8,
        "fp8_wgrad": config.fp8_wgrad,
        "fast_forward": chosen.fast_forward,
        "fast_backward": chosen.fast_backward,
    }
    if kind is DelayedScaling:
        fields["history_length"] = config.fp8_amax_history_len
        fields["algorithm"] = config.fp8_amax_compute_algo
        fields["margin"] = config.fp8_margin
    return kind(**fields)


def fp8_context(config: Any, layer_no: int = -1, is_init: bool = False) -> Any:
    """Megatron builds and runs each layer inside this. Only building needs it: it is how a linear
    layer learns that it is one of `first_last_layers_bf16`."""
    if is_init and is_first_last_bf16_layer(config, layer_no):
        return _bf16_layer()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _bf16_layer() -> Iterator[None]:
    token = _building_bf16_layer.set(True)
    try:
        yield
    finally:
        _building_bf16_layer.reset(token)
