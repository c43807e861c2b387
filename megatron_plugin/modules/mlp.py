"""The dense MLP of a Megatron spec."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.transformer import mlp
from torch import Tensor

from megatron_plugin import options, releases
from megatron_plugin.modules.base import can_skip
from megatron_plugin.modules.linear import NormLinear, RowParallelLinear
from megatron_plugin.notices import notice
from te_backend.layers import blocks
from te_backend.layers.functions import ActivationFunction
from te_backend.ops.activation import Activation, Function


class MLP(mlp.MLP):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.activation = activation_of(config)
        if self.activation is not None:
            # A GEMM adds its bias for free, and before it rounds.
            self.linear_fc1.skip_bias_add = self.linear_fc2.skip_bias_add = False

    def forward(
        self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        if self.activation is None:
            return super().forward(hidden_states, per_token_scale, **kwargs)
        if per_token_scale is not None:
            raise ValueError(
                "te-backend's dense MLP takes no per_token_scale; use it for no expert"
            )
        if self.can_fuse():
            return self.fused(hidden_states), None
        hidden, bias = self.linear_fc1(hidden_states)
        hidden = hidden if bias is None else hidden + bias
        return self.linear_fc2(ActivationFunction.apply(self.activation, hidden))

    def can_fuse(self) -> bool:
        return (
            self.activation is not None
            and can_fuse_now(self.config)
            and can_skip(self.linear_fc1, NormLinear)
            and can_skip(self.linear_fc2, RowParallelLinear)
        )

    def fused(self, x: Tensor, branch: Tensor | None = None) -> Tensor:
        assert self.activation is not None
        first, second = self.linear_fc1, self.linear_fc2
        releases.wait_for_parameters(first, second)
        return blocks.mlp(first, self.activation, second, x, branch)


def can_fuse_now(config: Any) -> bool:
    """The blocks keep to one dtype, and torch.compile traces the single layers instead."""
    return not (
        config.fp32_residual_connection
        or torch.is_autocast_enabled("cuda")
        or torch.is_autocast_enabled("cpu")
        or torch.compiler.is_compiling()
    )


def activation_of(config: Any) -> Activation | None:
    # Megatron's fused GELU is the tanh form, and its unfused one is exact.
    gelu = Function.GELU_TANH if config.bias_activation_fusion else Function.GELU
    functions = {F.silu: Function.SILU, F.gelu: gelu, squared_relu: Function.SQUARED_RELU}
    if (
        config.activation_func not in functions
        or config.activation_func_clamp_value is not None
        or config.activation_func_tanh_clamp_scale is not None
        or config.glu_linear_offset
    ):
        if options.selected().fp8_fc1_output:
            raise ValueError(
                "fp8_fc1_output needs SiLU, GELU or squared ReLU without clamps; turn it off"
            )
        notice("the MLP's activation fell back to Megatron's, because no kernel has it")
        return None
    keeps_fp8 = options.selected().fp8_fc1_output or config.activation_func_fp8_input_store
    return Activation(functions[config.activation_func], config.gated_linear_unit, keeps_fp8)
