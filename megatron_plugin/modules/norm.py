"""The norms, under the name and constructor that Megatron has for TE's."""

from typing import Any, Self

from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_plugin.modules.extra_state import EmptyExtraState
from megatron_plugin.modules.layer_kwargs import parameter_kwargs
from megatron_plugin.modules.te_attributes import alias, fixed
from megatron_plugin.runtime.refusal import Refusal
from te_backend.layers.dense.norm import NormModule


class PlainNorm(NormModule):
    """Stands where Megatron has its own norm even under TE, so it has no `_extra_state`."""

    zero_centered_gamma = alias("zero_centered")
    returns_residual = fixed("returns_residual", lambda norm: False)

    def __init__(
        self,
        config: TransformerConfig,
        hidden_size: int,
        eps: float = 1e-5,
        has_residual: bool = False,
    ) -> None:
        """`has_residual` only permits a fusion of TE's. Megatron adds the residual itself."""
        if "_parameters" in vars(self):  # `TENorm.__new__` has built it.
            return
        if config.normalization not in ("LayerNorm", "RMSNorm"):
            raise Refusal(f"normalization is {config.normalization!r}; choose LayerNorm or RMSNorm")
        self._normalization = config.normalization
        zero_centered = config.layernorm_zero_centered_gamma
        super().__init__(hidden_size, eps, zero_centered=zero_centered, **parameter_kwargs(config))
        self._casts_input = config.fp32_residual_connection
        mark_norm(self.weight, self.bias, config.sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype) if self._casts_input else x)


class TENorm(EmptyExtraState, PlainNorm):
    """Gives a `LayerNorm` or an `RMSNorm`, as the config says.

    Megatron's class is only a factory, so a subclass that was written for it overrides `__new__`,
    and expects a finished module from ours. One that overrides `__init__` works too.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        config = args[0] if args else kwargs.get("config")
        if config is None or cls.__init__ is not PlainNorm.__init__:  # A copy has no arguments.
            return super().__new__(cls)
        kind: Any = RMSNorm if config.normalization == "RMSNorm" else LayerNorm
        norm = super().__new__(kind if cls is TENorm else cls)
        PlainNorm.__init__(norm, *args, **kwargs)
        return norm


class LayerNorm(TENorm):
    """Frameworks know TE's norms by these two class names."""


class RMSNorm(TENorm):
    pass


def mark_norm(weight: Tensor, bias: Tensor | None, sequence_parallel: bool) -> None:
    """Under sequence parallelism each rank sees only its tokens, so Megatron must sum these."""
    vars(weight)["sequence_parallel"] = sequence_parallel
    if bias is None:
        vars(weight)["is_rmsnorm_weight"] = True
    else:
        vars(bias)["sequence_parallel"] = sequence_parallel
