"""Tells the user how the layers that are built from a config will compute."""

import torch
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from megatron_plugin.config import options
from megatron_plugin.config.known_code import EDITED
from megatron_plugin.config.known_fields import unknown_settings
from megatron_plugin.config.recipe import recipe_name
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from te_backend.attention import fp8
from te_backend.attention.problem import Problem
from te_backend.ops import batch_invariance
from te_backend.ops.extension import runs_hopper_kernels, why_no_extension, why_reference
from te_backend.ops.gemm import EMULATION
from te_backend.ops.moe.grouped_gemm import LOOP


def announce(config: TransformerConfig) -> None:
    """Says how layers built from this config compute. A missing extension is an error here."""
    device = torch.cuda.current_device() if torch.cuda.is_available() else -1
    if reason := why_reference(device):
        notice(f"running the plain-torch reference path, because {reason}")
        if problem := why_no_extension():
            notice(f"this install cannot run on a GPU with FP8 units: {problem}")
    elif fallbacks := _fallbacks(config, device):
        notice(f"running on {torch.cuda.get_device_name(device)}, where some GEMMs fall back")
        for fallback in fallbacks:
            notice(fallback)
    else:
        notice(f"running the compiled kernels on {torch.cuda.get_device_name(device)}")

    dtype = str(config.params_dtype).removeprefix("torch.")
    precision = f"{dtype}, without FP8"
    if config.fp8:
        recipe = recipe_name(config)
        precision = f"FP8 ({recipe} scaling, {config.fp8}) with {dtype} parameters"
        precision += ", whose linear weights are held in FP8" if config.fp8_param else ""
    precision += ", unless quant_recipe overrides that" if config.quant_recipe else ""
    notice(f"linear layers compute in {precision}")
    if config.fp8_dot_product_attention:
        notice(_attention_precision(config, device))
    if config.experimental_attention_variant == "dsa" and config.attention_dropout:
        notice("attention_dropout has no effect on Megatron's DSA layers")
    _announce_options(config)
    if config.batch_invariant_mode:
        _announce_batch_invariance(config)
    if unknown := unknown_settings(config):
        notice(
            f"this Megatron has settings that te-backend does not know, so its layers run unfused "
            f"and do nothing for them: {', '.join(unknown)}"
        )
    for part, functions in EDITED.items():
        names = ", ".join(dict.fromkeys(name for name, _ in functions))
        notice(f"Megatron's own code runs for the {part}, since no tested release has its {names}")


def _attention_precision(config: TransformerConfig, device: int) -> str:
    """It asks the kernel about a likely call. A real call that the kernel declines says so too."""
    if not config.fp8:
        return "fp8_dot_product_attention has no effect without FP8"
    widths = [config.kv_channels or 0] * 2
    if isinstance(config, MLATransformerConfig):
        widths = [config.qk_head_dim + config.qk_pos_emb_head_dim, config.v_head_dim]
    q, v = (torch.empty(1, 1, 1, n, device=device if device >= 0 else "cpu") for n in widths)
    problem = Problem(
        scale=1.0,
        dropout=config.attention_dropout,
        kernels=() if compat.enum_name(config.attention_backend) in ("unfused", "local") else None,
        softcap=getattr(config, "attn_logit_softcapping", None),
    )
    if objection := fp8.objection(q, q, v, problem):
        return f"fp8_dot_product_attention has no effect on training, as the FP8 kernel {objection}"
    return "attention computes in FP8, except with a KV cache, or where a later line says otherwise"


def _fallbacks(config: TransformerConfig, device: int) -> list[str]:
    is_hopper = runs_hopper_kernels(device)
    emulates = config.fp8 and config.fp8_recipe == "blockwise" and not is_hopper
    in_fp32 = config.params_dtype == torch.float32 and not config.fp8
    loops = config.num_moe_experts and config.moe_grouped_gemm and (in_fp32 or not is_hopper)
    return [text for text, applies in ((EMULATION, emulates), (LOOP, loops)) if applies]


def _announce_batch_invariance(config: TransformerConfig) -> None:
    if not batch_invariance.enabled:  # Megatron's trainer has done so by now.
        notice("batch_invariant_mode takes effect with Megatron's enable_batch_invariant_mode()")
    if config.fp8 and recipe_name(config) == "delayed":
        notice(
            "delayed scaling is batch-invariant only once it has an amax history, since it "
            "measures the batch until then; blockwise scaling always is"
        )


def _announce_options(config: TransformerConfig) -> None:
    chosen = vars(options.selected())
    changed = {name: value for name, value in chosen.items() if value != options.DEFAULTS[name]}
    if listed := [
        f"{name}={len(value)} rule(s)" if isinstance(value, tuple) else f"{name}={value}"
        for name, value in changed.items()
    ]:
        notice(f"options: {', '.join(listed)}")
    recipe = config.fp8 and config.fp8_recipe
    needs = {
        "fast_forward": ("per-tensor FP8", recipe in ("delayed", "tensorwise")),
        "fast_backward": ("per-tensor FP8", recipe in ("delayed", "tensorwise")),
        "async_amax_reduction": ("delayed scaling", recipe == "delayed"),
        "overlap_auto": ("tp_comm_overlap", config.tp_comm_overlap),
        "tp_comm_overlap_cfg": ("tp_comm_overlap", config.tp_comm_overlap),
    }
    for name, (need, is_met) in needs.items():
        if name in changed and not is_met:
            notice(f"{name} has no effect without {need}")
