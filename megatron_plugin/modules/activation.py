"""Which kernel stands for the activation of one of Megatron's MLPs."""

import inspect
import operator
from typing import ClassVar

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.transformer import TransformerConfig, mlp
from megatron.core.transformer.moe import experts
from torch import Tensor, nn

from megatron_plugin.config import options
from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules.fusion import has_unknown_settings, is_stock, is_unmodified
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.refusal import refuse
from te_backend.layers.dense.functions import ActivationFunction
from te_backend.ops.activation import Activation, Function

CLAMPS = [
    name
    for name in ("activation_func_clamp_value", "activation_func_tanh_clamp_scale")
    if hasattr(TransformerConfig, name)
]
_FIELDS = ("activation_func", "gated_linear_unit", "bias_activation_fusion", "glu_linear_offset")
_settings_of = operator.attrgetter(
    "activation_func", *(f"config.{name}" for name in (*_FIELDS, *CLAMPS))
)
_FUSED_FUNCTIONS = {
    home: [name for name in vars(home) if name.endswith("_impl")] for home in (mlp, experts)
}


class TEActivationOp(nn.Module):
    """The activation under `use_te_activation_func`, gate included. TE's GELU is the tanh form."""

    FUNCTIONS: ClassVar = {F.silu: Function.SILU, F.gelu: Function.GELU_TANH}

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, x: Tensor) -> Tensor:
        config = self.config
        if config.activation_func in self.FUNCTIONS and not torch.compiler.is_compiling():
            function, is_gated = self.FUNCTIONS[config.activation_func], config.gated_linear_unit
            kernel = Activation(function, is_gated, config.activation_func_fp8_input_store)
            return ActivationFunction.apply(kernel, False, x, None)
        gate, linear = x.chunk(2, -1) if config.gated_linear_unit else (x, 1)
        if config.activation_func is F.gelu:
            return F.gelu(gate, approximate="tanh") * linear
        return config.activation_func(gate) * linear


class KernelActivation:
    """The kernel for a module's activation, until somebody changes that activation."""

    def __init__(self, module: nn.Module, config: TransformerConfig) -> None:
        self._are_experts = isinstance(module, experts.TEGroupedMLP)
        self._has_module = isinstance(module.activation_func, TEActivationOp)
        # Megatron's fused GELU is the tanh form, as TE's is, and its unfused one is exact.
        is_tanh = config.bias_activation_fusion or self._has_module
        gelu = Function.GELU_TANH if is_tanh else Function.GELU
        self._activation = _activation_of(config, gelu, "experts" if self._are_experts else "MLP")
        self._settings = _settings_of(module)

    def of(self, module: nn.Module) -> Activation | None:
        is_unchanged = torch.compiler.is_compiling() or (
            _settings_of(module) == self._settings and self._has_stock_code(module)
        )
        return self._activation if is_unchanged else None

    def _has_stock_code(self, module: nn.Module) -> bool:
        home = experts if self._are_experts else mlp
        if self._has_module and not is_unmodified(module.activation_func, TEActivationOp):
            return False
        if hasattr(type(module), "bias_act_func") and not is_stock(module, "bias_act_func"):
            return False
        return not module.config.bias_activation_fusion or all(  # type: ignore[union-attr]
            is_stock(home, name) for name in _FUSED_FUNCTIONS[home]
        )


def kernel_activation(module: nn.Module) -> Activation | None:
    """None where Megatron's own `forward` must run."""
    kernel = getattr(module, "_kernel_activation", None)
    return kernel.of(module) if kernel else None


def stores_input_in_fp8(config: TransformerConfig) -> bool:
    return options.selected().fp8_fc1_output or config.activation_func_fp8_input_store


def _activation_of(config: TransformerConfig, gelu: Function, part: str) -> Activation | None:
    functions = {F.silu: Function.SILU, F.gelu: gelu, squared_relu: Function.SQUARED_RELU}
    # Without a GPU, Megatron's name for it is bound to the function that is not compiled.
    functions[inspect.unwrap(squared_relu)] = Function.SQUARED_RELU
    if (
        config.activation_func not in functions
        or any(getattr(config, name) is not None for name in CLAMPS)
        or config.glu_linear_offset
        or has_unknown_settings(config)
        or part in EDITED
    ):
        if options.selected().fp8_fc1_output:
            refuse(["fp8_fc1_output needs SiLU, GELU or squared ReLU without clamps; turn it off"])
        notice("the MLP's activation fell back to Megatron's, because no kernel has it")
        return None
    function = functions[config.activation_func]
    return Activation(function, config.gated_linear_unit, stores_input_in_fp8(config))
