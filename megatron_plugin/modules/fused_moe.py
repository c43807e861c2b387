"""The short path from attention's output to the end of a layer that has a mixture of experts.

The first residual add joins the norm. Where no token leaves the rank, or an all-to-all takes
them, the shared experts' output and the residual join the sum of each token's rows. The bits are
those of Megatron's own way.
"""

from typing import Any, cast

from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules import all_to_all, moe_dispatcher
from megatron_plugin.modules.fusion import is_patched, is_unmodified, wait_for_parameters
from megatron_plugin.modules.norm import LayerNorm, RMSNorm
from megatron_plugin.runtime import compat
from te_backend.layers.dense import fused_blocks

_TAKES_PACKING = compat.accepts(MoELayer.forward, "packed_seq_params")
_STEPS = ["route", "expert_compute", "postprocess"]
# Under any of these, an MoE layer does more than route, compute and add. Not all releases have all.
_OTHER_WAYS = (
    "moe_latent_size",
    "moe_megakernel_backend",
    "moe_training_matches_inference",
    "moe_virtual_expert_load_balance",
    "overlap_dispatch_backward_with_experts_wgrad",
)


def can_fuse(layer: TransformerLayer, kwargs: dict[str, Any]) -> bool:
    """For a layer whose residual adds are plain. `kwargs` are the arguments of its `forward`."""
    norm = layer.pre_mlp_layernorm
    return (
        layer.is_moe_layer
        and not layer.recompute_pre_mlp_layernorm
        and layer.config.cuda_graph_impl != "transformer_engine"
        and getattr(kwargs.get("packed_seq_params"), "tokens_per_sample", None) is None
        and (is_unmodified(norm, RMSNorm) or is_unmodified(norm, LayerNorm))
    )


def forward(layer: TransformerLayer, x: Tensor, branch: Tensor, kwargs: dict[str, Any]) -> Tensor:
    norm, moe = cast(RMSNorm, layer.pre_mlp_layernorm), cast(MoELayer, layer.mlp)
    wait_for_parameters(norm)
    x, residual = fused_blocks.residual_norm(norm, x, branch)
    padding_mask = kwargs.get("padding_mask")
    packing = {"packed_seq_params": kwargs.get("packed_seq_params")} if _TAKES_PACKING else {}
    if padding_mask is None and _is_plain(moe):
        shared = moe.shared_experts_compute(x)
        probs, routing_map = moe.route(x, **packing)
        if shared is None or (shared.shape, shared.dtype) == (x.shape, x.dtype):
            addends = (residual,) if shared is None else (shared, residual)
            return _routed_experts(moe, x, probs, routing_map, *addends)
        output, bias = _routed_experts(moe, x, probs, routing_map).view(x.shape) + shared, None
    else:
        output, bias = moe(x, padding_mask=padding_mask, **packing)
    if bias is None and output.dtype == residual.dtype:
        return residual + output
    add = layer.mlp_bda(layer.training, layer.config.bias_dropout_fusion)
    output = add((output, bias), residual, layer.hidden_dropout)
    return make_viewless_tensor(output, output.requires_grad, keep_graph=True)


def _is_plain(moe: MoELayer) -> bool:
    if "MoE layer" in EDITED or not is_unmodified(moe, MoELayer):
        return False
    moe_dispatcher.choose_for_pass(moe)
    return (
        (_is_local(moe) or all_to_all.can_stand_in(moe))
        and not (moe.shared_expert_overlap or moe.moe_layer_recompute)
        and moe.fwd_execution_map == _STEPS
        and "_inference_token_dispatcher" not in vars(moe)
        and not any(map(vars(moe.config).get, _OTHER_WAYS))
        and (moe.config.sequence_parallel or moe.attn_tp_group.size() == 1)
    )


def _is_local(moe: MoELayer) -> bool:
    return (
        type(moe.token_dispatcher) is moe_dispatcher.LocalDispatcher
        and not is_patched(moe.token_dispatcher)
        and moe_dispatcher.block_can_permute(cast(TEGroupedMLP, moe.experts))
    )


def _routed_experts(
    moe: MoELayer, x: Tensor, probs: Tensor, routing_map: Tensor, *addends: Tensor
) -> Tensor:
    dispatcher = moe.token_dispatcher
    if not isinstance(dispatcher, moe_dispatcher.LocalDispatcher):
        return all_to_all.compute(moe, x, probs, routing_map, addends)
    tokens, probs = dispatcher.dispatch_preprocess(x, routing_map, probs)
    return dispatcher.compute(cast(TEGroupedMLP, moe.experts), tokens, probs, addends)
