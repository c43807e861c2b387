"""The experts of an MoE layer without `moe_grouped_gemm`: one GEMM each."""

import copy
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP

from megatron_plugin.modules import linear
from megatron_plugin.runtime.log import notice


def sequential_experts(count: int, config: Any, *args: Any, **kwargs: Any) -> Any:
    # Megatron's fused activations for a single expert are gated ones, and SwiGLU takes no bias.
    if config.bias_activation_fusion and (
        config.activation_func is F.gelu or config.add_bias_linear
    ):
        notice("bias_activation_fusion is off in the experts: Megatron has no kernel for theirs")
        config = copy.copy(config)
        config.bias_activation_fusion = False
    submodules = MLPSubmodules(
        linear_fc1=linear.ColumnParallelLinear, linear_fc2=linear.RowParallelLinear
    )
    return SequentialMLP(count, config, *args, submodules=submodules, **kwargs)
