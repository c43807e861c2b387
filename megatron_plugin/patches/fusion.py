"""Sends Megatron's layer, MLA and MLP through the fused blocks, wherever a spec gives them ours."""

from typing import Any

from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.compiler import is_compiling

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules import fused_layer, fused_mla, fused_mlp
from megatron_plugin.modules.activation import kernel_activation
from megatron_plugin.modules.fusion import STOCK_PACKAGES
from megatron_plugin.patches.targets import LAYER
from megatron_plugin.runtime.patching import Feature, Original, Patch, Replacer, wrap
from te_backend.layers.dense.dropout import BiasDropoutAdd
from te_backend.layers.unmodified import is_from


def wrap_if_stock(wrapper: Original) -> Replacer:
    """A fused path would skip a patch that somebody else has already made, so that one stays."""
    return lambda old: wrap(wrapper)(old) if is_from(old, STOCK_PACKAGES) else old


def _layer_forward(
    original: Original, layer: TransformerLayer, *args: object, **kwargs: object
) -> Any:
    # Some releases pass the input by position, and others by keyword.
    others = dict(kwargs)
    x = args[0] if args else others.pop("hidden_states", None)
    if len(args) <= 1 and isinstance(x, Tensor) and fused_layer.can_fuse(layer, x, others):
        return fused_layer.forward(layer, x, others)
    return original(layer, *args, **kwargs)


def _latent_heads(
    original: Original,
    attention: MLASelfAttention,
    hidden_states: Tensor,
    key_value_states: Tensor | None = None,
    position_ids: Tensor | None = None,
    packed_seq_params: PackedSeqParams | None = None,
    *args: object,
    **kwargs: object,
) -> Any:
    generates = any(context is not None for context in (*args, *kwargs.values()))
    if not generates and fused_mla.can_fuse(attention, hidden_states, packed_seq_params):
        return fused_mla.project(attention, hidden_states, packed_seq_params)
    inputs = hidden_states, key_value_states, position_ids, packed_seq_params
    return original(attention, *inputs, *args, **kwargs)


def _mlp_init(original: Original, mlp: MLP, *args: object, **kwargs: object) -> None:
    original(mlp, *args, **kwargs)
    fused_mlp.prepare(mlp)


def _mlp_forward(
    original: Original,
    mlp: MLP,
    hidden_states: Tensor,
    per_token_scale: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    activation = kernel_activation(mlp)
    if activation is None or per_token_scale is not None:
        return original(mlp, hidden_states, per_token_scale, **kwargs)
    return fused_mlp.forward(mlp, activation, hidden_states)


def _bias_dropout_add(
    original: Original, x_with_bias: tuple[Tensor, Tensor | None], residual: Tensor, prob: float
) -> Tensor:
    x, bias = x_with_bias
    if x.dtype == residual.dtype and "layer" not in EDITED and fused_layer.has_stock_residual_add():
        if bias is None and not prob:
            return residual + x
        fits = bias is None or (
            bias.shape == x.shape[-1:] and bias.dtype == x.dtype and bias.is_contiguous()
        )
        if 0 < prob <= 1 and fits and x.shape == residual.shape and not is_compiling():
            return BiasDropoutAdd.apply(prob, residual, bias, x)
    return original(x_with_bias, residual, prob)


_MLA = "core.transformer.multi_latent_attention:MLASelfAttention"
_BLOCK = "a run of layers is faster as one autograd node, and keeps less for backward"

FEATURE = Feature(
    "the fused blocks",
    [
        Patch(f"{LAYER}.forward", wrap_if_stock(_layer_forward), _BLOCK),
        Patch(f"{_MLA}.get_query_key_value_tensors", wrap_if_stock(_latent_heads), _BLOCK),
        Patch("core.transformer.mlp:MLP.__init__", wrap(_mlp_init), _BLOCK),
        Patch("core.transformer.mlp:MLP.forward", wrap_if_stock(_mlp_forward), _BLOCK),
        Patch(
            "core.fusions.fused_bias_dropout:bias_dropout_add_fused_train",
            wrap_if_stock(_bias_dropout_add),
            "a compiled function is slow on the host, and its dropout cannot join our blocks",
        ),
    ],
    only_adds_speed=True,
)
