"""The dense MLP of a Megatron spec."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.transformer import mlp
from torch import Tensor

from megatron_plugin.config import options
from megatron_plugin.modules.base import is_stock, is_unmodified, returned_bias
from megatron_plugin.modules.linear import NormLinear, RowParallelLinear
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from te_backend.layers.dense import fused_blocks
from te_backend.layers.dense.functions import ActivationFunction
from te_backend.ops.activation import Activation, Function

_activation_fields = operator.attrgetter(
    "activation_func",
    "config.activation_func",
    "config.gated_linear_unit",
    "config.bias_activation_fusion",
    "config.activation_func_clamp_value",
    "config.activation_func_tanh_clamp_scale",
    "config.glu_linear_offset",
)


class KernelActivation:
    """The kernel that stands for a module's activation, until somebody changes that."""

    def __init__(self, module: Any) -> None:
        self._activation, self._fields = activation_of(module.config), _activation_fields(module)

    def of(self, module: Any) -> Activation | None:
        is_unchanged = torch.compiler.is_compiling() or _activation_fields(module) == self._fields
        return self._activation if is_unchanged else None


class MLP(mlp.MLP):
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self._kernel = KernelActivation(self)

    @property
    def activation(self) -> Activation | None:
        """None where Megatron's own `forward` must run."""
        return self._kernel.of(self) if is_stock(mlp.MLP, "forward") else None

    def forward(
        self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        activation, second = self.activation, self.linear_fc2
        if activation is None or per_token_scale is not None:
            return super().forward(hidden_states, per_token_scale, **kwargs)
        if self.can_fuse():
            output = self.fused(hidden_states)
            return output, returned_bias(second.bias) if second.skip_bias_add else None
        hidden, bias = self.linear_fc1(hidden_states)
        if bias is not None and (bias.shape, bias.dtype) != (hidden.shape[-1:], hidden.dtype):
            hidden, bias = hidden + bias, None
        accumulate = self.config.gradient_accumulation_fusion
        return second(ActivationFunction.apply(activation, accumulate, hidden, bias))

    def can_fuse(self) -> bool:
        first, second = self.linear_fc1, self.linear_fc2
        return (
            can_fuse_now(self.config)
            and self.activation is not None
            and is_unmodified(first, NormLinear)
            and is_unmodified(second, RowParallelLinear)
            and first.skip_bias_add == second.skip_bias_add
        )

    def fused(self, x: Tensor, branch: Tensor | None = None) -> Tensor:
        activation, first, second = self.activation, self.linear_fc1, self.linear_fc2
        assert activation is not None
        compat.wait_for_parameters(first, second)
        return fused_blocks.mlp(first, activation, second, x, branch, first.skip_bias_add)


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
    # Without a GPU, Megatron's name for it is bound to the function that is not compiled.
    functions[inspect.unwrap(squared_relu)] = Function.SQUARED_RELU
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
