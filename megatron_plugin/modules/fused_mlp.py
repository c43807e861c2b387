"""The short path through Megatron's `MLP`, where that is built from our layers."""

import functools

from megatron.core.transformer.mlp import MLP
from torch import Tensor

from megatron_plugin.modules.activation import KernelActivation, kernel_activation
from megatron_plugin.modules.fusion import can_fuse_now, is_unmodified, wait_for_parameters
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
    """Under these types only once `is_unmodified` has confirmed them."""
    return mlp.linear_fc1, mlp.linear_fc2  # type: ignore[return-value]


def forward(mlp: MLP, activation: Activation, x: Tensor) -> tuple[Tensor, Tensor | None]:
    first, second = layers_of(mlp)
    if can_fuse(mlp):
        return fused(mlp, x), returned_bias(second.bias) if second.skip_bias_add else None
    hidden, bias = first(x)
    if bias is not None and (bias.shape, bias.dtype) != (hidden.shape[-1:], hidden.dtype):
        hidden, bias = hidden + bias, None
    accumulate = mlp.config.gradient_accumulation_fusion
    return second(ActivationFunction.apply(activation, accumulate, hidden, bias))


def can_fuse(mlp: MLP) -> bool:
    first, second = layers_of(mlp)
    return (
        can_fuse_now(mlp.config)
        and kernel_activation(mlp) is not None
        and is_unmodified(first, TELayerNormColumnParallelLinear)
        and is_unmodified(second, TERowParallelLinear)
        and first.skip_bias_add == second.skip_bias_add
        and not first.return_layernorm_output
    )


def fused(mlp: MLP, x: Tensor, branch: Tensor | None = None) -> Tensor:
    """With a `branch`, both residual adds join the block."""
    activation, (first, second) = kernel_activation(mlp), layers_of(mlp)
    assert activation is not None
    wait_for_parameters(first)
    x = x.to(first.weight.dtype) if x.is_floating_point() else x
    wait = functools.partial(wait_for_parameters, second)
    return fused_blocks.mlp(first, activation, second, x, branch, first.skip_bias_add, wait)
