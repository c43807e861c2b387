"""What attention needs: RoPE's kernel, masks, and packed sequences."""

import copy
import inspect
from collections.abc import Iterator
from functools import wraps
from types import SimpleNamespace
from typing import Any, cast

import torch
from megatron.core import parallel_state, utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from megatron_plugin.modules import packed_sequences, rope, rotary_tables
from megatron_plugin.modules.attention import TEDotProductAttention
from megatron_plugin.patches.targets import BLOCKS, LAYER
from megatron_plugin.patches.te_names import any_version
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Original,
    Patch,
    check_parameters,
    replace_with,
    wrap,
)
from te_backend.layers.dense.functions import RopeFunction
from te_backend.ops.rope import Rotation

ROPE_KEYWORDS = {"t", "freqs", "config", "cu_seqlens", "mscale", "cp_group", "max_seqlen"}


def _apply_rotary_pos_emb(original: Original) -> Original:
    """Megatron's function, with YaRN and packed sequences fused too."""
    check_parameters(original, ["t", "freqs", "config", "cu_seqlens", "mscale"])
    signature = inspect.signature(original)

    def apply(t: Tensor, freqs: Tensor, *args: object, **kwargs: object) -> Tensor:
        given = signature.bind(t, freqs, *args, **kwargs).arguments
        config, slots = given["config"], given.get("cu_seqlens")
        # Without this keyword, or with None for it, Megatron goes by the config.
        default = False if "mla_rotary_interleaved" in signature.parameters else None
        is_mla = (
            config.multi_latent_attention and given.get("mla_rotary_interleaved", default) is None
        )
        has_extras = any(value for name, value in given.items() if name not in ROPE_KEYWORDS)
        if not config.apply_rope_fusion or is_mla or has_extras:
            return original(t, freqs, *args, **kwargs)
        if not rope.has_kernel(freqs):
            given["config"] = copy.copy(config)
            given["config"].apply_rope_fusion = False
            return original(**given)
        if slots is not None:
            group = given.get("cp_group") or parallel_state.get_context_parallel_group()
            freqs = rope.packed_angles(freqs, len(t), slots, given.get("max_seqlen"), group)
        angles = freqs.float().contiguous()
        rotation = Rotation(angles, config.rotary_interleaved, given.get("mscale", 1.0))
        return RopeFunction.apply(rotation, t if t.dim() == 4 else t[:, None]).view(t.shape)

    return apply


def _keyed_by_group(original: Any) -> Original:
    if not hasattr(original, "cache_info"):  # Only `lru_cache` has the fault.
        return original
    return replace_with(rotary_tables.keyed_by_group(original))(original.__wrapped__)


def _with_snapshots(original: Original) -> Original:
    """A block's `forward`, on copies of the mask and the lengths, which it examines just once."""
    check_parameters(original, ["attention_mask", "packed_seq_params"])
    names = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def forward(block: nn.Module, *args: object, **kwargs: object) -> object:
        def own(name: str, value: object) -> object:
            if name == "packed_seq_params" and value is not None:
                return packed_sequences.snapshot_of(
                    cast(PackedSeqParams, value), copies_lengths=not _graphs_copy_lengths(block)
                )
            if name == "attention_mask" and isinstance(value, Tensor):
                return _snapshot_mask(block, value)
            return value

        positional = (*map(own, names, args), *args[len(names) :])
        return original(block, *positional, **{name: own(name, x) for name, x in kwargs.items()})

    return forward


def _graphs_copy_lengths(block: nn.Module) -> bool:
    """Megatron's graph of attention reads its own copy of them, and marks the caller's tensor."""
    config = cast(TransformerConfig, block.config)
    if config.cuda_graph_impl != "local" or config.recompute_granularity or not block.training:
        return False
    modules = compat.cuda_graph_modules(config)
    return compat.cuda_graph_impl(config) == "local" and (not modules or "attn" in modules)


@torch.compiler.disable
def _snapshot_mask(block: nn.Module, mask: Tensor) -> Tensor:
    layer = next(attention_layers(block), None) if isinstance(block, nn.Module) else None
    return mask if layer is None else layer.snapshot_mask(mask)


def attention_layers(model: nn.Module) -> Iterator[TEDotProductAttention]:
    return (module for module in model.modules() if isinstance(module, TEDotProductAttention))


def _with_any_te_version(original: Original, *args: object, **kwargs: object) -> object:
    real, utils.is_te_min_version = utils.is_te_min_version, any_version
    try:
        return original(*args, **kwargs)
    finally:
        utils.is_te_min_version = real


def _layer_init(
    original: Original,
    layer: TransformerLayer,
    config: TransformerConfig,
    *args: object,
    **kw: object,
) -> None:
    kinds = config.cp_comm_type
    config.cp_comm_type = [kinds[0], *kinds] if isinstance(kinds, list) else kinds
    try:
        original(layer, config, *args, **kw)
    finally:
        config.cp_comm_type = kinds


_ROPE = "core.models.common.embeddings.rope_utils"
_EMBEDDINGS = (
    "core.models.common.embeddings.rotary_pos_embedding:RotaryEmbedding",
    "core.models.common.embeddings.yarn_rotary_pos_embedding:YarnRotaryEmbedding",
)
_FUSION = "`apply_rope_fusion` is on by default, and wants TE's kernel"
_TEX = SimpleNamespace(thd_get_partitioned_indices=packed_sequences.partitioned_indices)
_PARTITION = "TE's extension divides packed sequences among context-parallel ranks"
_MTP_BLOCK = "core.transformer.multi_token_prediction:MultiTokenPredictionBlock"

FEATURES = (
    Feature(
        "apply_rope_fusion",
        [
            Patch(f"{_ROPE}:fused_apply_rotary_pos_emb", replace_with(rope.rotate), _FUSION),
            Patch(f"{_ROPE}:apply_rotary_pos_emb", _apply_rotary_pos_emb, _FUSION, everywhere=True),
        ],
        is_configured=lambda config: config.apply_rope_fusion,
    ),
    Feature(
        "the caches of rotary embeddings",
        [
            *(
                Patch(
                    f"{embedding}.get_cached_cos_sin",
                    replace_with(rotary_tables.get_cached_cos_sin),
                    "it cuts a rank's share of a sequence from its share of a longer one",
                    if_missing=IfMissing.SKIP,
                )
                for embedding in _EMBEDDINGS
            ),
            *(
                Patch(
                    f"{embedding}.forward",
                    _keyed_by_group,
                    "its cache misses a new `cp_group`, and frees angles that a graph reads",
                )
                for embedding in _EMBEDDINGS
            ),
        ],
        is_configured=lambda config: (
            config.multi_latent_attention or config.context_parallel_size > 1
        ),
    ),
    Feature(
        "attention masks",
        [
            Patch(
                f"{block}.forward", _with_snapshots, "its layers share a batch's mask and lengths"
            )
            for block in (*BLOCKS, _MTP_BLOCK)
        ],
    ),
    Feature(
        "context parallelism",
        [
            Patch("core.utils:tex", replace_with(_TEX), _PARTITION),
            *(
                Patch(target, replace_with(value), _PARTITION, if_missing=IfMissing.SKIP)
                for target, value in {
                    "core.datasets.data_schedule:tex": _TEX,
                    "core.ssm.mamba_context_parallel:tex": _TEX,
                    "core.ssm.mamba_context_parallel:is_te_min_version": any_version,
                }.items()
            ),
            Patch(
                "core.utils:get_thd_batch_on_this_cp_rank",
                wrap(_with_any_te_version),
                "it asks for TE's version before it calls our `tex`",
                everywhere=True,
                if_missing=IfMissing.SKIP,
            ),
            Patch(
                f"{LAYER}.__init__",
                wrap(_layer_init),
                "it indexes a list of `cp_comm_type` with a layer number that begins at 1",
                when=compat.source_has(f"{LAYER}.__init__", "cp_comm_type[self.layer_number]"),
            ),
        ],
        is_configured=lambda config: config.context_parallel_size > 1,
    ),
)
