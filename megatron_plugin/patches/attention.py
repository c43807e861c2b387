"""The rows of the hook table that attention needs: RoPE, masks, packing and MLA."""

import inspect
from collections.abc import Iterator
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_plugin.modules import linear, masks, packed_sequences, rope
from megatron_plugin.modules.attention import CoreAttention
from megatron_plugin.modules.norm import build_norm
from megatron_plugin.runtime.patching import BLOCKS, Hook, Original, around, by


def _keep_value_width(original: Original, layer: Any, query: Any, value: Any, packed: Any) -> Any:
    return original(
        layer, query, value, None if type(layer.core_attention) is CoreAttention else packed
    )


def _with_snapshots(original: Original) -> Original:
    """A block's `forward`, on copies of the mask and the lengths, which it examines just once."""
    names = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
        def own(name: str, value: Any) -> Any:
            if name == "packed_seq_params" and value is not None:
                return packed_sequences.snapshot_of(value)
            if name == "attention_mask" and isinstance(value, Tensor):
                return _snapshot_mask(block, value)
            return value

        positional = (*map(own, names, args), *args[len(names) :])
        return original(block, *positional, **{name: own(name, x) for name, x in kwargs.items()})

    return forward


@torch.compiler.disable
def _snapshot_mask(block: Any, mask: Tensor) -> Tensor:
    layer = next(_attention_layers(block), None)
    return mask if layer is None else layer.snapshot_mask(mask)


def _attention_layers(model: Any) -> Iterator[CoreAttention]:
    return (module for module in model.modules() if isinstance(module, CoreAttention))


def _expect_documents(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.training import get_args  # It is slow to import, and 0.16 lacks it.

    built = original(*args, **kwargs)
    for chunk in built[0] if getattr(get_args(), "reset_attention_mask", False) else ():
        for layer in _attention_layers(chunk):
            layer.mask_classifier.widest = masks.MaskKind.RESTRICTED
    return built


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
    kept = {place: arg for place, arg in enumerate(args) if _must_pass_by(arg)}

    def with_masks(*inputs: Any) -> Any:
        return function(*(kept.get(place, arg) for place, arg in enumerate(inputs)))

    others = (None if place in kept else arg for place, arg in enumerate(args))
    return original(with_masks if kept else function, distribute, *others)


def _must_pass_by(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(mask is None or getattr(mask, "dtype", None) is torch.bool for mask in value)
    return isinstance(value, Tensor) and masks.labelled_kind(value) is not None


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
        by(SimpleNamespace(thd_get_partitioned_indices=packed_sequences.partitioned_indices)),
        "TE's extension divides packed sequences among context-parallel ranks",
    ),
    *(
        Hook(f"{block}.forward", _with_snapshots, "its layers share a batch's mask and lengths")
        for block in (*BLOCKS, "core.transformer.multi_token_prediction:MultiTokenPredictionBlock")
    ),
    Hook(
        "training.training:setup_model_and_optimizer",
        around(_expect_documents),
        "a graph must serve documents' masks, even if the steps before its capture had none",
    ),
    Hook(
        "core.tensor_parallel:checkpoint",
        around(_pass_masks_by),
        "recompute refuses cross-attention's pair of masks, and drops a snapshot's label",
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
