"""Multi-latent attention."""

from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from megatron_plugin.checkpoints import mla_down_projection
from megatron_plugin.config.validation import uses_backend
from megatron_plugin.modules import latent_rope
from megatron_plugin.modules.attention import TEDotProductAttention
from megatron_plugin.modules.linear import TELinear
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import Feature, IfMissing, Original, Patch, replace_with, wrap
from te_backend.fp8 import saved_state

if TYPE_CHECKING:
    from megatron.core.transformer.multi_latent_attention import FusedMLASelfAttention


def _init(original: Original, layer: MLASelfAttention, *args: object, **kwargs: object) -> None:
    original(layer, *args, **kwargs)
    config, down = layer.config, layer.linear_kv_down_proj
    is_split = layer.tp_group.size() > 1 and not config.sequence_parallel
    if is_split and isinstance(down, TELinear) and down.parallel_mode is None:
        down.register_forward_hook(partial(_share_rotary, config.kv_lora_rank, layer.tp_group))


def _share_rotary(
    start: int,
    group: dist.ProcessGroup,
    module: nn.Module,
    inputs: object,
    outputs: tuple[Tensor, Tensor | None],
) -> None:
    _sum_rotary_gradient(outputs[0], start, group)


def _sum_rotary_gradient(latent: Tensor, start: int, group: dist.ProcessGroup) -> None:
    """Every rank's heads read the keys' rotary part, so its gradient is the sum of theirs."""

    def summed(grad: Tensor) -> Tensor:
        rotary = grad[..., start:].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(rotary, group=group)
        return torch.cat([grad[..., :start], rotary], -1)

    if latent.requires_grad:
        latent.register_hook(summed)


def _whole_latents(
    original: Original, attention: "FusedMLASelfAttention", hidden_states: Tensor
) -> tuple[Tensor, Tensor]:
    """What two unsplit down-projections would give. Megatron gathers only the queries' here."""
    config, group = attention.config, attention.tp_group
    q_latent, kv_latent = original(attention, hidden_states)
    if group.size() == 1:
        return q_latent, kv_latent
    if kv_latent.shape[-1] < config.kv_lora_rank + config.qk_pos_emb_head_dim:
        kv_latent = tensor_parallel.gather_from_tensor_model_parallel_region(kv_latent, group)
        if config.sequence_parallel:
            kv_latent = tensor_parallel.scatter_to_sequence_parallel_region(kv_latent, group)
    if not config.sequence_parallel:
        _sum_rotary_gradient(kv_latent, config.kv_lora_rank, group)
    return q_latent, kv_latent


def _unfused_in_generation(
    original: Original,
    attention: MLASelfAttention,
    hidden_states: Tensor,
    key_value_states: Tensor | None = None,
    position_ids: Tensor | None = None,
    packed_seq_params: PackedSeqParams | None = None,
    inference_context: object = None,
    **kwargs: object,
) -> object:
    inputs = hidden_states, key_value_states, position_ids, packed_seq_params, inference_context
    config = attention.config
    generates = inference_context is not None or kwargs.get("inference_params") is not None
    if not (generates and config.apply_rope_fusion):
        return original(attention, *inputs, **kwargs)
    config.apply_rope_fusion = False
    try:
        return original(attention, *inputs, **kwargs)
    finally:
        config.apply_rope_fusion = True


def _prepare_value(
    original: Original,
    parallel_attention: MLASelfAttention,
    query: Tensor,
    value: Tensor,
    packed_seq_params: PackedSeqParams | None,
) -> object:
    is_ours = type(parallel_attention.core_attention) is TEDotProductAttention
    return original(parallel_attention, query, value, None if is_ours else packed_seq_params)


def _split_only_weights(
    original: Original,
    model: nn.Module,
    model_state_dict: dict[str, object],
    *args: object,
    **kwargs: object,
) -> tuple[object, object]:
    histories = {key: x for key, x in model_state_dict.items() if saved_state.version_of(key)}
    others = {key: x for key, x in model_state_dict.items() if key not in histories}
    split, optimizer_state = original(model, others, *args, **kwargs)
    return split | histories, optimizer_state


def _with_two_down_projections(
    original: Original, args: Namespace, *others: object, **kwargs: object
) -> Namespace:
    if args.use_torch_fsdp2 and getattr(args, "mla_down_proj_fusion", False) and uses_backend(args):
        args.mla_down_proj_fusion = False
        notice("mla_down_proj_fusion is turned off: FSDP2 could not save the fused weight")
    return original(args, *others, **kwargs)


_MLA = "core.transformer.multi_latent_attention"
_ROPE = "our fused blocks must give the bits of the single layers, and Triton needs a GPU"

FEATURE = Feature(
    "multi_latent_attention",
    [
        Patch(
            f"{_MLA}:MLASelfAttention.__init__",
            wrap(_init),
            "without sequence parallelism, nothing sums the gradient of the keys' rotary part",
        ),
        Patch(
            f"{_MLA}:MLASelfAttention.get_query_key_value_tensors",
            wrap(_unfused_in_generation),
            "it cannot generate with `apply_rope_fusion`, which is on by default",
        ),
        Patch(
            f"{_MLA}:FusedMLASelfAttention._qkv_down_projection",
            wrap(_whole_latents),
            "under tensor parallelism, nothing sums the gradient of the keys' rotary part",
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            f"{_MLA}:FusedMLASelfAttention.sharded_state_dict",
            wrap(mla_down_projection.shard),
            "it drops the amax histories, and optimizers cannot find the weight in its two halves",
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            f"{_MLA}:FusedMLASelfAttention._load_from_state_dict",
            wrap(mla_down_projection.load),
            "a strict load would not know the two keys under which it saves `_extra_state`",
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            "core.transformer.fsdp_dtensor_checkpoint:handle_mla_down_proj_in_state_dict",
            wrap(_split_only_weights),
            "Megatron's FSDP would take the fused down-projection's amax histories for a weight",
            everywhere=True,
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            "training.arguments:validate_args",
            wrap(_with_two_down_projections),
            "checkpoints hold MLA's fused weight in two halves, which FSDP2's shards cut across",
            everywhere=True,
        ),
        Patch(
            f"{_MLA}:fused_apply_mla_rope_for_q", replace_with(latent_rope.rotate_queries), _ROPE
        ),
        Patch(f"{_MLA}:fused_apply_mla_rope_for_kv", replace_with(latent_rope.split_keys), _ROPE),
        Patch(
            f"{_MLA}:QuantizedTensor",
            lambda kind: kind or (),
            "without TE, `isinstance` gets None",
            if_missing=IfMissing.SKIP,
        ),
        Patch(
            f"{_MLA}:_prepare_mla_core_attention_value",
            wrap(_prepare_value),
            "for packed sequences it would pad the values, which our kernels take as they are",
            if_missing=IfMissing.SKIP,
        ),
    ],
    is_configured=lambda config: config.multi_latent_attention,
)
