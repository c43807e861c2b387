"""Finds what a job asks for that the backend cannot do.

Each `*_problems` function yields whole sentences that name a setting and its cure. A field that
only some releases have is read with the value under which it does nothing.
"""

from argparse import Namespace
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig, attention

from megatron_plugin.config import module_recipes, options
from megatron_plugin.config.recipe import recipe_in, recipe_name
from megatron_plugin.runtime import compat, patching
from megatron_plugin.runtime.refusal import Refusal, refuse, unsupported
from te_backend.attention import flash4
from te_backend.fp8.recipes import RECIPES
from te_backend.layers.attention.module import EXCHANGES
from te_backend.parallel.tensor.bootstrap import BACKENDS

BACKEND_IMPL = "transformer_engine"  # This value of `transformer_impl` selects the backend.
NEAREST_RECIPE = "blockwise"  # Like MXFP8 and NVFP4, it has a scale for each small block.
NEAREST = f"the nearest recipe that works is fp8_recipe={NEAREST_RECIPE!r}"
MUON = ("muon", "dist_muon")
_WHOLE_WEIGHT_CAST = "core.fp8_utils:requantize_whole_params_from_high_precision"
# Whether a graph of an MoE layer's router hands the dispatcher's state on among its outputs.
CAN_SPLIT_MOE_LAYERS = bool(
    compat.find(
        "core.transformer.transformer_layer:MoETransformerLayer._get_token_dispatcher_attrs"
    )
)
_CHECKS_GRAPHED_OFFLOAD = compat.source_has(
    "core.transformer.transformer_config:TransformerConfig.__post_init__",
    "local_partial_moe_offload",
)
EXCHANGE_ALIASES = {"allgather": "all_gather"}  # Megatron's help and its DSA spell it so.
SOFTMAXES = ("vanilla", "off-by-one", "learnable")
OFFLOAD_MODULES = (
    *("attn_norm", "qkv_linear", "core_attn", "attn_proj"),
    *("mlp_norm", "expert_fc1", "moe_act"),
)

# Settings that only TE's modules or kernels act on, each with the values that ask nothing of them.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "fp4": (None,),
    "fp8_multi_head_attention": (False,),
    "cross_entropy_mxfp8_grad": (False,),
    "fp8_quantizer_factory": (None,),
    "fp8_recipe_attrs": (None, {}),
    "use_kitchen": (False,),
    "symmetric_ar_type": (None,),
    "gtp_weight_remat_size": (1,),
    "expert_gtp_weight_remat_size": (1,),
    "cuda_graph_impl": ("none", "local", "full_iteration"),
    "rmsnorm_impl": ("te",),
    "attention_cp_layout": ("zigzag",),
    "hybrid_context_parallel": (False,),
    "batch_invariant_peer_tp_size": (None,),
    "cache_mla_latents": (False,),
    "use_fused_mla_q_uproj": (False,),
    "use_fused_mla_kv_rope_quant": (False,),
    "experimental_attention_variant": (None, "gdn", "gated_delta_net", "dsa"),
    "gdn_kernel_backend": ("fla", "torch"),
    "dsa_indexer_weights_proj_output_dtype": ("bf16",),
    "moe_use_legacy_grouped_gemm": (False,),
    "moe_virtual_expert_load_balance": (False,),
    "moe_single_grouped_weight": (False,),
    "moe_single_grouped_bias": (False,),
    "moe_mlp_glu_interleave_size": (None,),
    "moe_paged_stash": (False,),
    "moe_shared_expert_glu_interleave_size": (None,),
    "overlap_dispatch_backward_with_experts_wgrad": (False,),
}

REFUSED_FLAGS = ("use_legacy_models",)
REFUSED_OPTIMIZER_FIELDS = ("optimizer_cuda_graph",)
# Narrower moments would need a scale for each tensor.
OPTIMIZER_DTYPES = {
    "main_params_dtype": {"fp32": torch.float32, "fp16": torch.float16},
    "exp_avg_dtype": {"fp32": torch.float32, "bf16": torch.bfloat16},
    "exp_avg_sq_dtype": {"fp32": torch.float32, "bf16": torch.bfloat16},
}

# Preflight judges a job for a machine with a GPU, on one that may have none.
plans_for_gpu: ContextVar[bool] = ContextVar("plans_for_gpu", default=False)


def uses_backend(config: TransformerConfig | Namespace) -> bool:
    return config.transformer_impl == BACKEND_IMPL


def offloads(config: TransformerConfig | Namespace) -> bool:
    return bool(
        getattr(config, "cpu_offloading", False)
        or config.fine_grained_activation_offloading
        or options.selected().offload_auto
    )


def has_fp8_head(config: TransformerConfig | Namespace) -> bool:
    return options.selected().fp8_output_head or getattr(config, "fp8_output_proj", False)


def asks_for_fused_head(config: TransformerConfig | Namespace) -> bool:
    return has_fp8_head(config) or bool(options.selected().loss_chunk_tokens)


def check_config(config: TransformerConfig) -> None:
    """A config that is refused anyway also hears what building its model would refuse."""
    if problems := list(config_problems(config)):
        refuse([*problems, *model_problems(config)])


def check_selected(config: TransformerConfig) -> None:
    """Under another name, the patches would take our layers for Megatron's, and guard nothing."""
    if not uses_backend(config):
        raise Refusal(
            "te-backend's layers cannot be built under "
            f"transformer_impl={config.transformer_impl!r}; leave it at its default"
        )


def flag_problems(args: Namespace) -> Iterator[str]:
    """Of the trainer's flags that never reach a `TransformerConfig`."""
    given = vars(args).get
    for name in filter(given, REFUSED_FLAGS):
        yield unsupported(f"--{name.replace('_', '-')}; leave it out")
    yield from optimizer_problems(args)
    if packs_documents(args) and args.context_parallel_size > 1:
        yield (
            "--dataloader-inter-document-masking does not pad documents into the equal chunks that "
            "context parallelism needs; leave one of the two out"
        )
    if args.fp8_param_gather and given("stream_ckpt_dequant"):
        yield unsupported("--fp8-param-gather with --stream-ckpt-dequant; leave the second out")
    if args.fp8_param_gather:
        is_plain = not (args.bf16 or args.fp16)
        yield from fp8_param_optimizer_problems(args, is_plain and not args.use_megatron_fsdp)
    if needs_document_masks(args) and not args.create_attention_mask_in_dataloader:
        yield (
            "--reset-attention-mask needs the mask that --no-create-attention-mask-in-dataloader "
            "turns off; leave one of the two out"
        )
    if needs_document_masks(args) and given("batch_invariant_mode"):
        yield unsupported(
            "--batch-invariant-mode with --reset-attention-mask; use "
            "--dataloader-inter-document-masking for the second"
        )
    if args.moe_use_upcycling and _upcycling_is_broken():
        yield (
            f"--moe-use-upcycling fails in the trainer of megatron-core {compat.VERSION}, with or "
            "without te-backend; convert the model with its `upcycle_state_dict`, and load that"
        )
    yield from patching.problems(args)


def _upcycling_is_broken() -> bool:
    """It passes the dense model to `load_checkpoint` under a name which that does not have."""
    set_up, load = (
        "training.training:setup_model_and_optimizer",
        "training.training:load_checkpoint",
    )
    is_by_name = compat.source_has(set_up, "'model': dense_model_for_upcycling")
    return is_by_name and not compat.accepts(compat.find(load), "model")


def cure(args: Namespace) -> None:
    """Takes back the flags that are refused on their own, so that the rest can be tried."""
    for name, allowed in NEUTRAL_VALUES.items():
        if getattr(args, name, allowed[0]) not in allowed:
            setattr(args, name, allowed[0])
    for name in (*REFUSED_FLAGS, *REFUSED_OPTIMIZER_FIELDS):
        if getattr(args, name, None) is True:
            setattr(args, name, False)
    if getattr(args, "flash_attention_version", None) == 3 and not args.batch_invariant_mode:
        args.flash_attention_version = None
    args.fp4_param_gather = False
    if args.fp8_recipe not in RECIPES:
        args.fp8_recipe = NEAREST_RECIPE


def packs_documents(args: Namespace) -> bool:
    return getattr(args, "dataloader_inter_document_masking", False)


def needs_document_masks(args: Namespace) -> bool:
    return args.reset_attention_mask and not packs_documents(args)


def optimizer_problems(config: OptimizerConfig | Namespace) -> Iterator[str]:
    for name in REFUSED_OPTIMIZER_FIELDS:
        if getattr(config, name, False):
            yield f"te-backend's Adam does not support {name}; turn it off"
    for name, allowed in OPTIMIZER_DTYPES.items():
        if (value := getattr(config, name)) not in (*allowed, *allowed.values()):
            yield f"te-backend's Adam does not support {name}={value} (use {' or '.join(allowed)})"


def fp8_param_optimizer_problems(
    config: OptimizerConfig | Namespace, lacks_masters: bool
) -> Iterator[str]:
    """Of Megatron's optimizers, only that of its FSDP keeps masters of FP32 parameters."""
    if lacks_masters:
        yield unsupported("fp8_param with FP32 parameters; set bf16, or use Megatron's FSDP")
    if config.optimizer_cpu_offload:
        yield unsupported("fp8_param with optimizer_cpu_offload; turn one off")
    if config.optimizer in MUON and compat.find(_WHOLE_WEIGHT_CAST):
        return  # Megatron asks for the blockwise recipe itself.
    if config.optimizer not in ("adam", "sgd"):
        yield unsupported(f"fp8_param with optimizer={config.optimizer!r}; choose adam or sgd")


def config_problems(config: TransformerConfig) -> Iterator[str]:
    yield from map(unsupported, _unsupported_settings(config))
    if config.fp8 and recipe_name(config) in RECIPES:
        try:
            recipe_in(config, options.selected())
        except ValueError as error:
            yield str(error)
    yield from module_recipes.problems(config)
    yield from patching.problems(config)


def model_problems(config: TransformerConfig) -> Iterator[str]:
    """Of a language model's config. Another one, such as a vision encoder's, may differ."""
    chosen = options.selected()
    if config.flash_decode and not (attention.flash_attn_with_kvcache or plans_for_gpu.get()):
        yield unsupported(
            "flash_decode without the flash-attn package (install it, or turn this off)"
        )
    if has_fp8_head(config) and not config.fp8:
        name = "fp8_output_head" if chosen.fp8_output_head else "fp8_output_proj"
        yield f"{name} needs an FP8 recipe; set fp8, or turn it off"
    if (chosen.statistics or chosen.dumps) and config.cuda_graph_impl != "none":
        yield (
            "a CUDA graph cannot tell steps with statistics from others; set cuda_graph_impl to "
            "'none', or leave out statistics and dumps"
        )


def _dropped_by_flash_decode(config: TransformerConfig) -> Iterator[str]:
    """That path calls flash-attn itself, and passes it only some of the settings."""
    layer = attention.Attention
    if config.window_size is not None:
        yield "window_size"
    if config.softmax_type != "vanilla" and not hasattr(layer, "_get_inference_softmax_offset"):
        yield "softmax_type"
    if config.softmax_scale is not None and not hasattr(layer, "get_softmax_scale"):
        yield "softmax_scale"


def _unsupported_settings(config: TransformerConfig) -> Iterator[str]:
    for name, allowed in NEUTRAL_VALUES.items():
        value = getattr(config, name, allowed[0])
        is_idle = name.startswith("moe_") and not config.num_moe_experts
        if value not in allowed and not is_idle and name != "fp4":
            yield f"{name}={value!r} (set it to {' or '.join(map(repr, allowed))})"
    if config.fp4:
        yield f"fp4={config.fp4!r} (set it to None, and fp8='e4m3'; {NEAREST})"
    if config.fp8 and recipe_name(config) not in RECIPES:
        nearest = f"; {NEAREST}" if recipe_name(config) == "mxfp8" else ""
        yield f"fp8_recipe={recipe_name(config)!r} (choose one of {', '.join(RECIPES)}{nearest})"
    if config.cuda_graph_impl != "none" and not (torch.cuda.is_available() or plans_for_gpu.get()):
        yield "CUDA graphs without a GPU (set cuda_graph_impl to 'none')"
    for name in _dropped_by_flash_decode(config) if config.flash_decode else ():
        yield f"flash_decode with {name}, which Megatron would ignore (turn flash_decode off)"
    version = getattr(config, "flash_attention_version", None)
    if config.batch_invariant_mode:  # Megatron insists on 3 or 4, and one kernel runs for both.
        yield from _unsupported_batch_invariance(config)
    elif version not in (None, 2, 4):
        yield f"flash_attention_version={version!r} (set it to None or 2 or 4)"
    elif version == 4 and not (flash4.is_installed() or plans_for_gpu.get()):
        yield "flash_attention_version=4 without its package (install te-backend[flash4])"
    yield from _unsupported_context_parallelism(config)
    if config.experimental_attention_variant == "dsa":
        for name in _dropped_by_dsa(config):
            yield f"{name} with DSA, which would ignore it (turn one off)"
    if config.qk_clip or config.log_max_attention_logit:
        yield from _unsupported_max_logits(config)
    if config.softmax_type not in SOFTMAXES:
        yield f"softmax_type={config.softmax_type!r} (choose from {', '.join(SOFTMAXES)})"
    if config.num_moe_experts and config.cuda_graph_impl != "none":
        yield from _unsupported_moe_graphs(config)
    if config.overlap_moe_expert_parallel_comm and not _ends_with_experts(config):
        yield (
            "overlap_moe_expert_parallel_comm with a dense last layer, after which Megatron's "
            "schedule skips the final norm (turn it off, or change moe_layer_freq)"
        )
    if config.overlap_moe_expert_parallel_comm and compat.cuda_graph_impl(config) == "local":
        yield "per-layer CUDA graphs with overlap_moe_expert_parallel_comm, which replays none"
    if getattr(config, "sequence_packing_scheduler", None) and config.cuda_graph_impl != "none":
        yield "sequence_packing_scheduler with CUDA graphs (turn one off)"
    for name in ("glu_linear_offset", "activation_func_clamp_value"):
        if config.use_te_activation_func and getattr(config, name):
            yield f"use_te_activation_func with {name}, which it would drop (turn the first off)"
    if config.delay_wgrad_compute and config.tp_comm_overlap:  # Its buffers are soon used again.
        yield "delay_wgrad_compute with tp_comm_overlap (turn one off)"
    if offloads(config):
        yield from _unsupported_offload(config)
    if config.fp8_param:
        yield from _unsupported_fp8_params(config)
    if config.tp_comm_overlap:
        yield from _unsupported_overlap(config)


def _unsupported_context_parallelism(config: TransformerConfig) -> Iterator[str]:
    kinds = config.cp_comm_type if isinstance(config.cp_comm_type, list) else [config.cp_comm_type]
    is_dynamic = getattr(config, "dynamic_context_parallel", False)
    if config.context_parallel_size > 1:
        if not {*kinds} <= {None, *EXCHANGES, *EXCHANGE_ALIASES}:
            yield f"cp_comm_type={config.cp_comm_type!r} (choose from {', '.join(EXCHANGES)})"
        if "a2a+p2p" in kinds and len(config.hierarchical_context_parallel_sizes or ()) != 2:
            yield "a2a+p2p without two hierarchical_context_parallel_sizes (give them)"
        if "a2a+p2p" in kinds and is_dynamic:
            yield "a2a+p2p with dynamic_context_parallel (choose another cp_comm_type)"
    elif is_dynamic:  # Megatron then passes its layers no `cp_comm_type`, so they take p2p.
        case = "with dynamic_context_parallel and a context_parallel_size of 1"
        if config.experimental_attention_variant == "dsa":
            yield f"DSA {case} (raise that size)"
        elif not {*kinds} <= {None, "p2p"}:
            yield f"cp_comm_type={config.cp_comm_type!r} {case} (choose p2p, or raise that size)"


def _dropped_by_dsa(config: TransformerConfig) -> Iterator[str]:
    if getattr(config, "attn_logit_softcapping", None):
        yield "attn_logit_softcapping"
    if config.window_size is not None:
        yield "window_size"
    if config.softmax_type != "vanilla":
        yield "softmax_type"


def _unsupported_batch_invariance(config: TransformerConfig) -> Iterator[str]:
    if config.fp8 and recipe_name(config) == "tensorwise":
        yield (
            "batch_invariant_mode with fp8_recipe='tensorwise', whose scales come from the whole "
            "batch (choose 'blockwise')"
        )
    obstacles = {
        "tp_comm_overlap": config.tp_comm_overlap,
        "flash_decode": config.flash_decode,
        "fp8_dot_product_attention": config.fp8_dot_product_attention,
        "moe_permute_fusion": config.num_moe_experts and config.moe_permute_fusion,
    }
    for obstacle in filter(obstacles.get, obstacles):
        yield f"batch_invariant_mode with {obstacle} (turn one off)"


def _ends_with_experts(config: TransformerConfig) -> bool:
    pattern = config.moe_layer_freq
    return (config.num_layers - 1) % pattern == 0 if isinstance(pattern, int) else bool(pattern[-1])


def _unsupported_max_logits(config: TransformerConfig) -> Iterator[str]:
    name = "qk_clip" if config.qk_clip else "log_max_attention_logit"
    if config.experimental_attention_variant == "dsa":
        yield f"{name} with DSA (turn one off)"
    groups = config.num_query_groups or config.num_attention_heads
    is_group_split = groups < config.tensor_model_parallel_size
    if config.qk_clip and is_group_split and not config.multi_latent_attention:
        yield "qk_clip with fewer query groups than tensor-parallel ranks (use fewer ranks)"


def _unsupported_moe_graphs(config: TransformerConfig) -> Iterator[str]:
    named = sorted(compat.cuda_graph_modules(config) & {"moe", "moe_router", "moe_preprocess"})
    if named and not CAN_SPLIT_MOE_LAYERS:
        yield (
            f"cuda_graph_modules with {', '.join(named)} on megatron-core {compat.VERSION} (leave "
            "it empty, for whole layers, or upgrade)"
        )
    recomputed = config.recompute_modules if config.recompute_granularity == "selective" else None
    if "moe" in (recomputed or ()) and compat.cuda_graph_impl(config) == "local":
        yield "moe in recompute_modules with cuda_graph_impl='local' (leave one out)"


def _unsupported_offload(config: TransformerConfig) -> Iterator[str]:
    fine, layers = config.fine_grained_activation_offloading, config.cpu_offloading_num_layers
    if config.cpu_offloading and fine:
        yield "cpu_offloading with fine_grained_activation_offloading (turn one off)"
    if config.cpu_offloading and not 0 <= layers < config.num_layers:
        yield f"cpu_offloading_num_layers={layers} (set it to 0 to {config.num_layers - 1})"
    if config.cpu_offloading and config.cpu_offloading_weights:
        yield "cpu_offloading_weights=True (set it to False)"
    # Graphs keep activations at fixed addresses. A newer Megatron allows just the eager experts.
    is_megatrons = fine and _CHECKS_GRAPHED_OFFLOAD and not options.selected().offload_auto
    if compat.cuda_graph_impl(config) == "local" and not is_megatrons:
        yield "offload with cuda_graph_impl='local' (use 'full_iteration')"
    if not fine:
        return
    if unknown := sorted({*(config.offload_modules or ())} - {*OFFLOAD_MODULES}):
        yield f"offload_modules={unknown} (choose from {', '.join(OFFLOAD_MODULES)})"
    if (getattr(config, "fine_grained_offloading_max_inflight_offloads", None) or 0) < 0:
        yield "a negative fine_grained_offloading_max_inflight_offloads (make it 0 or more)"
    for name in ("delay_offload_until_cuda_graph", "delta_offload_bytes_across_pp_ranks"):
        if value := getattr(config, name, None):
            yield f"{name}={value!r} (leave it out)"


def _unsupported_fp8_params(config: TransformerConfig) -> Iterator[str]:
    if config.init_model_with_meta_device:
        yield "fp8_param with init_model_with_meta_device (turn one off)"


def _unsupported_overlap(config: TransformerConfig) -> Iterator[str]:
    if config.tensor_model_parallel_size > 1 and not config.sequence_parallel:
        yield "tp_comm_overlap without sequence_parallel (turn that on, or this off)"
    if config.tp_comm_bootstrap_backend not in BACKENDS:
        backend = config.tp_comm_bootstrap_backend
        yield f"tp_comm_bootstrap_backend={backend!r} (choose one of {', '.join(BACKENDS)})"
    if config.deterministic_mode and options.selected().overlap_auto:
        yield "overlap_auto with deterministic_mode (turn one off: timings would order the sums)"
