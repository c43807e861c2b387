"""The experts of an MoE layer, one GEMM each."""

import copy
from typing import Any

import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn

from megatron_plugin.modules import linear
from megatron_plugin.notices import notice


def build_experts(grouped: bool, count: int, config: Any, *args: Any, **kwargs: Any) -> Any:
    if grouped:
        notice("moe_grouped_gemm fell back to one GEMM for each expert: there is no grouped kernel")
    # Megatron's fused activations for a single expert are gated ones, and SwiGLU takes no bias.
    if config.bias_activation_fusion and (
        config.activation_func is F.gelu or config.add_bias_linear
    ):
        notice("bias_activation_fusion is off in the experts: Megatron has no kernel for theirs")
        config = copy.copy(config)
        config.bias_activation_fusion = False
    submodules = MLPSubmodules(linear.ColumnParallelLinear, linear.RowParallelLinear)
    experts = SequentialMLP(count, config, *args, submodules=submodules, **kwargs)
    if config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules:
        for expert in experts.local_experts:
            expert.__class__ = _RecomputingExpert
            expert.linear_fc2.save_original_input = True
    return experts


class _Through(nn.Module):
    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        self.extra = (bias,)

    def forward(self, x: Tensor) -> tuple[Tensor | None, ...]:
        return x, *self.extra


class _RecomputingExpert(MLP):
    """Frees its activation's output after the second GEMM, and rebuilds it in backward."""

    def forward(self, tokens: Tensor, per_token_scale: Tensor) -> tuple[Tensor, None]:
        hidden, bias = self.linear_fc1(tokens)
        region = tensor_parallel.CheckpointWithoutOutput()
        output, bias = self.linear_fc2(
            region.checkpoint(self._activate, hidden, bias, per_token_scale)
        )
        region.discard_output_and_register_recompute(output)
        if bias is not None:
            output += bias.unsqueeze(0) * per_token_scale.unsqueeze(-1)
        return output, None

    def _activate(self, hidden: Tensor, bias: Tensor | None, per_token_scale: Tensor) -> Tensor:
        """Megatron's activation cannot be called alone, so its MLP runs without the two layers."""
        bare = copy.copy(self)
        bare._modules = {
            **self._modules,
            "linear_fc1": _Through(bias),
            "linear_fc2": _Through(None),
        }
        return MLP.forward(bare, hidden, per_token_scale)[0]
