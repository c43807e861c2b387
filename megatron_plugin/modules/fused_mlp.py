"""The short path through Megatron's `MLP`, where that is built from our layers."""

import functools
from typing import Any

from megatron.core.transformer.mlp import MLP
from torch import Tensor

from megatron_plugin.modules.activation import KernelActivation, kernel_activation
from megatron_plugin.modules.fused_lora import base_of, can_join_block, lora_of, wait_for_layer
from megatron_plugin.modules.fusion import can_fuse_now
from megatron_plugin.modules.linear import (
    MegatronLinear,
    TELayerNormColumnParallelLinear,
    TERowParallelLinear,
)
from megatron_plugin.modules.te_attributes import returned_bias
from te_backend.layers.dense import fused_blocks
from te_backend.layers.dense.functions import ActivationFunction
from te_backend.ops.activation import Activation


def prepare(mlp: MLP) -> None:
    """The last step of its construction. Subclasses and single experts keep Megatron's path."""
    second = mlp.linear_fc2
    if type(mlp) is MLP and isinstance(second, MegatronLinear) and not second.is_expert:
        vars(mlp)["_kernel_activation"] = KernelActivation(mlp, mlp.config)


def layers_of(mlp: MLP) -> tuple[TELayerNormColumnParallelLinear, TERowParallelLinear]:
    """Without their adapters, and under these types only once `can_fuse` has confirmed them."""
    first, second = _children(mlp)
    return base_of(first), base_of(second)


def forward(mlp: MLP, activation: Activation, x: Tensor) -> tuple[Tensor, Tensor | None]:
    if can_fuse(mlp):
        _, last = layers_of(mlp)
        return fused(mlp, x), returned_bias(last.bias) if last.skip_bias_add else None
    first, second = _children(mlp)
    hidden, bias = first(x)
    if bias is not None and (bias.shape, bias.dtype) != (hidden.shape[-1:], hidden.dtype):
        hidden, bias = hidden + bias, None
    accumulate = mlp.config.gradient_accumulation_fusion
    return second(ActivationFunction.apply(activation, accumulate, hidden, bias))


def can_fuse(mlp: MLP) -> bool:
    first, second = _children(mlp)
    return (
        can_fuse_now(mlp.config)
        and (activation := kernel_activation(mlp)) is not None
        and can_join_block(first, TELayerNormColumnParallelLinear)
        and can_join_block(second, TERowParallelLinear)
        and base_of(first).skip_bias_add == base_of(second).skip_bias_add
        # FC2's adapter would learn from an input that was rebuilt from FP8.
        and not (activation.keeps_fp8 and lora_of(second))
    )


def fused(mlp: MLP, x: Tensor, branch: Tensor | None = None, dropout: float = 0.0) -> Tensor:
    """With a `branch`, both residual adds join the block. With `dropout`, bias-dropout-add does."""
    activation, (fc1, fc2) = kernel_activation(mlp), _children(mlp)
    assert activation is not None
    first, second = base_of(fc1), base_of(fc2)
    wait_for_layer(fc1)
    if x.dtype != (dtype := first.weight.dtype) and x.is_floating_point():
        x = x.to(dtype)
    wait, loras = functools.partial(wait_for_layer, fc2), (lora_of(fc1), lora_of(fc2))
    return fused_blocks.mlp(
        first, activation, second, x, branch, first.skip_bias_add, wait, *loras, dropout=dropout
    )


def _children(mlp: MLP) -> tuple[Any, Any]:
    return mlp.linear_fc1, mlp.linear_fc2
