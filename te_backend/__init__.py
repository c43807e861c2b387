"""FP8 layers for torch. `megatron_plugin` puts them into Megatron."""

from te_backend.attention.packing import Packing
from te_backend.fp8.recipes import BlockwiseScaling, DelayedScaling, TensorwiseScaling
from te_backend.layers.attention.module import Attention
from te_backend.layers.dense.linear import (
    ColumnParallelLinear,
    Linear,
    NormLinear,
    RowParallelLinear,
)
from te_backend.layers.dense.norm import LayerNorm, RMSNorm
from te_backend.layers.moe.grouped_linear import GroupedLinear, GroupedMLP
from te_backend.layers.owner import begin_step
from te_backend.offload.offload import ActivationOffload

__all__ = [
    "ActivationOffload",
    "Attention",
    "BlockwiseScaling",
    "ColumnParallelLinear",
    "DelayedScaling",
    "GroupedLinear",
    "GroupedMLP",
    "LayerNorm",
    "Linear",
    "NormLinear",
    "Packing",
    "RMSNorm",
    "RowParallelLinear",
    "TensorwiseScaling",
    "begin_step",
]
