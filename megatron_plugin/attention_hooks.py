"""The rows of the hook table that attention needs: RoPE, masks, packing and MLA."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_plugin import packed
from megatron_plugin.modules import linear, rope
from megatron_plugin.modules.attention import CoreAttention
from megatron_plugin.modules.norm import build_norm
from megatron_plugin.patching import BLOCKS, Hook, Original, around, by


def _keep_value_width(original: Original, layer: Any, query: Any, value: Any, packed: Any) -> Any:
    return original(
        layer, query, value, None if type(layer.core_attention) is CoreAttention else packed
    )


def _read_lengths_anew(original: Original, block: Any, *args: Any, **kwargs: Any) -> Any:
    if (params := kwargs.get("packed_seq_params")) is not None:
        packed.forget(params)
    return original(block, *args, **kwargs)


def _build_mla(original: Original, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(layer, *args, **kwargs)
    config, down = layer.config, layer.linear_kv_down_proj
    is_split = layer.tp_group.size() > 1 and not config.sequence_parallel
    if is_split and isinstance(down, linear.Linear):
        down.register_forward_hook(partial(_share_rotary, config.kv_lora_rank, layer.tp_group))


def _share_rotary(start: int, group: Any, module: Any, inputs: Any, outputs: Any) -> None:
    """Every rank's heads read the keys' rotary part, so its gradient is the sum of theirs."""

    def summed(grad: Tensor) -> Tensor:
        rotary = grad[..., start:].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(rotary, group=group)
        return torch.cat([grad[..., :start], rotary], -1)

    if outputs[0].requires_grad:
        outputs[0].register_hook(summed)


def _pass_masks_by(original: Original, function: Original, distribute: bool, *args: Any) -> Any:
    pairs = {place: arg for place, arg in enumerate(args) if _is_pair_of_masks(arg)}

    def with_pairs(*inputs: Any) -> Any:
        return function(*(pairs.get(place, arg) for place, arg in enumerate(inputs)))

    others = (None if place in pairs else arg for place, arg in enumerate(args))
    return original(with_pairs if pairs else function, distribute, *others)


def _is_pair_of_masks(value: Any) -> bool:
    return isinstance(value, tuple) and all(
        mask is None or getattr(mask, "dtype", None) is torch.bool for mask in value
    )


def _keep_input(layer: Any) -> None:
    layer.save_original_input = True


_ROPE = "core.models.common.embeddings.rope_utils"
_MLA = "core.transformer.multi_latent_attention"
_FUSION = "`apply_rope_fusion` is on by default, and wants TE's kernel"
_BY_NAME = "MLA knows its layers by the names of TE's classes"

HOOKS = (
    Hook(f"{_ROPE}:fused_apply_rotary_pos_emb", by(rope.rotate), _FUSION),
    Hook(f"{_ROPE}:apply_rotary_pos_emb", rope.with_our_kernel, _FUSION, everywhere=True),
    Hook(
        "core.transformer.attention:TENorm",
        by(build_norm),
        "it is the QK norm of a spec that names none",
    ),
    Hook(
        "core.utils:tex",
        by(SimpleNamespace(thd_get_partitioned_indices=packed.partitioned_indices)),
        "TE's extension divides packed sequences among context-parallel ranks",
    ),
    *(
        Hook(f"{block}.forward", around(_read_lengths_anew), "its layers share a batch's lengths")
        for block in BLOCKS
    ),
    Hook(
        "core.tensor_parallel:checkpoint",
        around(_pass_masks_by),
        "recompute takes only tensors, and cross-attention's masks are a pair",
        everywhere=True,
    ),
    Hook(
        f"{_MLA}:MLASelfAttention.__init__",
        around(_build_mla),
        "without sequence parallelism, nothing sums the gradient of the keys' rotary part",
    ),
    Hook(f"{_MLA}:TELinear", by(linear.Linear), _BY_NAME),
    Hook(f"{_MLA}:TEColumnParallelLinear", by(linear.ColumnParallelLinear), _BY_NAME),
    Hook(f"{_MLA}:TELayerNormColumnParallelLinear", by(linear.NormLinear), _BY_NAME),
    Hook(f"{_MLA}:QuantizedTensor", lambda kind: kind or (), "without TE, `isinstance` gets None"),
    Hook(f"{_MLA}:set_save_original_input", by(_keep_input), "a recomputed norm calls it"),
    Hook(
        f"{_MLA}:_prepare_mla_core_attention_value",
        around(_keep_value_width),
        "for packed sequences it would pad the values, which our kernels take as they are",
    ),
)
