"""LayerNorm and RMSNorm."""

import math
from numbers import Real

import torch
from torch import Tensor, nn

from te_backend.layers.dense import traced
from te_backend.layers.dense.functions import NormFunction
from te_backend.layers.shapes import autocast, check_input
from te_backend.ops.norm import MOST_FEATURES, Norm


def norm_parameters(
    normalization: str,
    features: int,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
) -> tuple[nn.Parameter, nn.Parameter | None]:
    if normalization not in ("LayerNorm", "RMSNorm"):
        raise ValueError(f"the normalization is {normalization!r}; choose 'LayerNorm' or 'RMSNorm'")
    if not 1 <= features <= MOST_FEATURES:
        raise ValueError(f"a norm takes 1 to {MOST_FEATURES} features, not {features}")
    weight = nn.Parameter(torch.empty(features, device=device, dtype=dtype))
    return weight, nn.Parameter(torch.empty_like(weight)) if normalization == "LayerNorm" else None


def checked_eps(eps: float) -> float:
    if not (isinstance(eps, Real) and 0 <= eps < math.inf):
        raise ValueError(f"eps is {eps!r}; give a finite number, 0 or more")
    return float(eps)


def reset_norm(norm: Norm) -> None:
    nn.init.constant_(norm.weight, 0 if norm.zero_centered else 1)
    if norm.bias is not None:
        nn.init.zeros_(norm.bias)


class NormModule(nn.Module):
    _normalization: str
    bias: nn.Parameter | None

    def __init__(
        self,
        features: int,
        eps: float = 1e-5,
        *,
        zero_centered: bool = False,
        accumulate_main_grad: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered = checked_eps(eps), zero_centered
        self._accumulate_main_grad = accumulate_main_grad
        self.weight, bias = norm_parameters(self._normalization, features, device, dtype)
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Makes the scale one, and the bias zero."""
        reset_norm(self._norm())

    def forward(self, x: Tensor) -> Tensor:
        """Normalizes [..., features]."""
        x, weight, bias = autocast(x, self.weight, self.bias)
        check_input(x, weight)
        norm = Norm(weight, bias, self.eps, self.zero_centered)
        if torch.compiler.is_compiling():
            return traced.norm(x, norm)
        return NormFunction.apply(norm, self._accumulate_main_grad, x, weight, bias)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.eps}, zero_centered={self.zero_centered}"

    def _norm(self) -> Norm:
        return Norm(self.weight, self.bias, self.eps, self.zero_centered)


class LayerNorm(NormModule):
    """Layer normalization over the last dimension, computed in FP32.

    Args:
        eps: Is added to the variance, or to the mean square.
        zero_centered: Multiplies by 1 + `weight`, which then starts at zero.
        accumulate_main_grad: Adds gradients straight into `parameter.main_grad` where it exists.
    """

    _normalization = "LayerNorm"


class RMSNorm(NormModule):
    """Root-mean-square normalization over the last dimension. Its arguments are `LayerNorm`'s."""

    _normalization = "RMSNorm"
