"""Which kernel stands for the activation of one of Megatron's MLPs."""

import inspect
import math
import operator
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu, fused_bias_swiglu
from megatron.core.transformer import TransformerConfig, mlp
from megatron.core.transformer.moe import experts
from torch import Tensor, nn

from megatron_plugin.config import options
from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules.fusion import (
    StockFunctions,
    has_unknown_settings,
    is_stock,
    is_unmodified,
)
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.refusal import refuse
from te_backend.layers.dense.functions import ActivationFunction
from te_backend.ops.activation import Activation, Function

_SOFT_CLAMP = "activation_func_tanh_clamp_scale"
_FIELDS = ("activation_func", "gated_linear_unit", "bias_activation_fusion", _SOFT_CLAMP)
_gate_of = operator.attrgetter("activation_func_clamp_value", "glu_linear_offset")
_settings_of = operator.attrgetter(
    "activation_func", *(f"config.{name}" for name in _FIELDS if hasattr(TransformerConfig, name))
)
_FUSED_FUNCTIONS = {
    home: StockFunctions(home, [name for name in vars(home) if name.endswith("_impl")])
    for home in (mlp, experts)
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
        self._settings, self._gate = _settings_of(module), _gate_of(config)

    def of(self, module: nn.Module) -> Activation | None:
        if torch.compiler.is_compiling() or self._activation is None:
            return self._activation
        if _settings_of(module) != self._settings or not self._has_stock_code(module):
            return None
        config = cast(TransformerConfig, module.config)
        is_as_built = _gate_of(config) == self._gate
        return self._activation if is_as_built else _with_gate(self._activation, config)

    def _has_stock_code(self, module: nn.Module) -> bool:
        home = experts if self._are_experts else mlp
        if self._has_module and not is_unmodified(module.activation_func, TEActivationOp):
            return False
        if hasattr(type(module), "bias_act_func") and not is_stock(module, "bias_act_func"):
            return False
        config = cast(TransformerConfig, module.config)
        return not config.bias_activation_fusion or _FUSED_FUNCTIONS[home].are_in_place()


def kernel_activation(module: nn.Module) -> Activation | None:
    """None where Megatron's own `forward` must run."""
    kernel = getattr(module, "_kernel_activation", None)
    return kernel.of(module) if kernel else None


def stores_input_in_fp8(config: TransformerConfig) -> bool:
    return options.selected().fp8_fc1_output or config.activation_func_fp8_input_store


def _activation_of(config: TransformerConfig, gelu: Function, part: str) -> Activation | None:
    functions = {
        F.silu: Function.SILU,
        F.gelu: gelu,
        activations.squared_relu: Function.SQUARED_RELU,
        activations.quick_gelu: Function.QUICK_GELU,
        fused_bias_geglu.quick_gelu: Function.QUICK_GELU,
    }
    # Without a GPU, Megatron's names are bound to the functions that are not compiled.
    functions |= {inspect.unwrap(theirs): ours for theirs, ours in functions.items()}
    activation = None
    if (function := functions.get(config.activation_func)) is not None:
        plain = Activation(function, config.gated_linear_unit, stores_input_in_fp8(config))
        activation = _with_gate(plain, config)
    if (
        activation is None
        or getattr(config, _SOFT_CLAMP, None) is not None
        or has_unknown_settings(config)
        or part in EDITED
    ):
        if options.selected().fp8_fc1_output:
            refuse(["fp8_fc1_output needs an activation that has a kernel; turn it off"])
        notice("the MLP's activation fell back to Megatron's, because no kernel has it")
        return None
    return activation


def _with_gate(activation: Activation, config: TransformerConfig) -> Activation | None:
    limit, offset = _gate_of(config)
    if activation.gated and (limit is not None or offset) and not _megatron_applies_gate(config):
        return None
    return activation._replace(limit=math.inf if limit is None else limit, offset=offset)


def _megatron_applies_gate(config: TransformerConfig) -> bool:
    """Some of its fused activations pass over the clamp or the offset."""
    limit = config.activation_func_clamp_value
    if config.use_te_activation_func or (limit is not None and limit <= 0):
        return False
    if not config.bias_activation_fusion:
        return True
    if config.activation_func is F.silu:
        clamps = compat.accepts(fused_bias_swiglu.bias_swiglu_impl, "clamp_value")
        return clamps and not config.glu_linear_offset
    return config.activation_func is not F.gelu
