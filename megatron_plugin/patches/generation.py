"""What Megatron's inference engines need."""

import torch
from megatron.core.transformer import attention
from megatron.core.transformer.attention import Attention
from torch import Tensor, nn

from megatron_plugin.modules import paged_attention
from megatron_plugin.modules.attention import TEDotProductAttention
from megatron_plugin.patches.te_names import any_version
from megatron_plugin.runtime import patching
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, replace_with, wrap
from megatron_plugin.runtime.refusal import Refusal
from te_backend import Packing
from te_backend.ops import batch_invariance

NAME = "generation"
# FlashAttention-4 alone does not count: not all of its betas take the calls that Megatron makes.
_HAS_FLASH_ATTN = torch.cuda.is_available() and (
    getattr(attention, "HAVE_FA3", False) or attention.flash_attn_with_kvcache is not None
)


def prepare_model_for_fp8_inference(model: nn.Module) -> nn.Module:
    return model


def _context_init(original: Original, context: object, *args: object, **kwargs: object) -> None:
    patching.require(NAME)
    original(context, *args, **kwargs)


def _suits_flash_attn(core: object, q: Tensor) -> bool:
    """Some releases of Megatron pass it no window, sinks, soft cap or scale, and say nothing."""
    if not isinstance(core, TEDotProductAttention):
        return True
    if batch_invariance.enabled:  # Generation must then run the kernel that training runs.
        return False
    is_plain = core.window == (-1, -1) and core.scale is core.softcap is None
    return is_plain and core.softmax_type == "vanilla" and q.dtype != torch.float32


def _decode_and_prefill(
    original: Original,
    layer: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqlens_k: Tensor,
    block_table: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    core = layer.core_attention
    if _HAS_FLASH_ATTN and (v is None or _suits_flash_attn(core, q)):
        lengths = max_seqlen_q, max_seqlen_k, cu_seqlens_q, cu_seqlens_k, seqlens_k
        return original(layer, q, k, v, *lengths, block_table, *args, **kwargs)
    if not isinstance(core, TEDotProductAttention) or v is None:
        raise Refusal("this model's dynamic batching needs the flash-attn package; install it")
    notice("dynamic batching copies the KV cache in each pass; flash-attn can often spare that")
    queries = Packing(cu_seqlens_q, max_seqlen_q)
    return paged_attention.attend(core, q, (k, v), queries, seqlens_k, max_seqlen_k, block_table)


FEATURES = (
    Feature(
        NAME,
        [
            Patch(
                "core.inference.contexts.dynamic_context:DynamicInferenceContext.__init__",
                wrap(_context_init),
                "no setting shows that a job generates, so this is where it is refused",
            ),
            Patch(
                "core.fp8_utils:prepare_model_for_fp8_inference",
                replace_with(prepare_model_for_fp8_inference),
                "it pads the tokens for TE's layers, and ours take any number",
                everywhere=True,
                if_missing=IfMissing.SKIP,
            ),
            Patch(
                "core.transformer.attention:Attention.flash_decode_and_prefill",
                wrap(_decode_and_prefill),
                "only the flash-attn package reads the paged KV cache, and only for plain layers",
            ),
            Patch(
                "core.transformer.attention:is_fa_min_version",
                replace_with(any_version),
                "dynamic batching asks for that package's version",
                when=not _HAS_FLASH_ATTN,
            ),
        ],
        is_configured=patching.when_used,
    ),
)
