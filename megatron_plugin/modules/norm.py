"""The norms of a Megatron spec."""

from typing import Any

from torch import Tensor, nn

import te_backend
from megatron_plugin.modules.base import EmptyExtraState, parameter_settings


class _MegatronNorm(nn.Module):
    weight: nn.Parameter
    casts_input: bool

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype) if self.casts_input else x)


class BareLayerNorm(_MegatronNorm, te_backend.LayerNorm):
    pass


class BareRMSNorm(_MegatronNorm, te_backend.RMSNorm):
    pass


class LayerNorm(EmptyExtraState, BareLayerNorm):
    pass


class RMSNorm(EmptyExtraState, BareRMSNorm):
    pass


KINDS = {"LayerNorm": (BareLayerNorm, LayerNorm), "RMSNorm": (BareRMSNorm, RMSNorm)}


def build_norm(config: Any, hidden_size: int, eps: float = 1e-5, extra_state: bool = True) -> Any:
    """Where Megatron's own norm stands even under TE, checkpoints have no `_extra_state`."""
    if config.normalization not in KINDS:
        raise ValueError(f"normalization is {config.normalization!r}; choose LayerNorm or RMSNorm")
    norm = KINDS[config.normalization][extra_state](
        hidden_size,
        eps,
        zero_centered=config.layernorm_zero_centered_gamma,
        **parameter_settings(config),
    )
    norm.casts_input = config.fp32_residual_connection
    mark_norm(config, norm.weight, norm.bias)
    return norm


def mark_norm(config: Any, weight: Any, bias: Any) -> None:
    """Under sequence parallelism each rank sees only its tokens, so Megatron must sum these."""
    weight.sequence_parallel = config.sequence_parallel
    if bias is None:
        weight.is_rmsnorm_weight = True
    else:
        bias.sequence_parallel = config.sequence_parallel
