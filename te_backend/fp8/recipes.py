"""The FP8 recipes, as data."""

import functools
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar, Literal

from te_backend.ops.operand import Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all recipes share.

    Attributes:
        format: "hybrid" casts gradients to E5M2 and the rest to E4M3; "e4m3" casts all to E4M3.
        fp8_wgrad: False computes the weight gradient from tensors that were not cast.
        fast_forward: Lets the forward GEMM accumulate fast, at some cost in accuracy.
        fast_backward: The same for the two backward GEMMs.
    """

    format: Literal["hybrid", "e4m3"] = "hybrid"
    fp8_wgrad: bool = True
    fast_forward: bool = False
    fast_backward: bool = False

    _activations: ClassVar[Granularity] = Granularity.TENSOR
    _weights: ClassVar[Granularity] = Granularity.TENSOR

    def __post_init__(self) -> None:
        if self.format not in ("hybrid", "e4m3"):
            raise ValueError(f"the FP8 format is {self.format!r}; choose 'hybrid' or 'e4m3'")
        for name in ("fp8_wgrad", "fast_forward", "fast_backward"):
            if (value := getattr(self, name)) not in (True, False):
                raise TypeError(f"{name} is {value!r}; set it to True or False")


@dataclass(frozen=True, kw_only=True)
class TensorwiseScaling(Recipe):
    """One scale for each tensor, from its own amax."""


@dataclass(frozen=True, kw_only=True)
class BlockwiseScaling(Recipe):
    """Power-of-two scales for 1 x 128 blocks of activations and 128 x 128 blocks of weights."""

    format: Literal["hybrid", "e4m3"] = "e4m3"

    _activations = Granularity.ROW_BLOCK
    _weights = Granularity.TILE


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """One scale for each tensor, from its amax in earlier steps. Needs `begin_step`.

    Attributes:
        history_length: How many steps' amax to keep.
        algorithm: Scale by the "max" of the history, or by its "most_recent" entry.
        margin: Leaves a factor of 2**margin between that amax and the top of the FP8 range.
    """

    history_length: int = 1024
    algorithm: Literal["max", "most_recent"] = "max"
    margin: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm not in ("max", "most_recent"):
            raise ValueError(
                f"the amax algorithm is {self.algorithm!r}; choose 'max' or 'most_recent'"
            )
        for name in ("history_length", "margin"):
            if not isinstance(value := getattr(self, name), Integral):
                raise TypeError(f"{name} is {value!r}; set it to a whole number")
        if self.history_length < 1:
            raise ValueError(f"the amax history length is {self.history_length}; make it 1 or more")
        if abs(self.margin) > 32:
            raise ValueError(f"the FP8 margin is {self.margin}; keep it between -32 and 32")


RECIPES: dict[str, type[Recipe]] = {
    "delayed": DelayedScaling,
    "tensorwise": TensorwiseScaling,
    "blockwise": BlockwiseScaling,
}

_scaling = functools.cache(Scaling)


def input_scaling(recipe: Recipe) -> Scaling:
    return _scaling(E4M3, recipe._activations)


def weight_scaling(recipe: Recipe) -> Scaling:
    return _scaling(E4M3, recipe._weights)


def gradient_scaling(recipe: Recipe) -> Scaling:
    return _scaling(E5M2 if recipe.format == "hybrid" else E4M3, recipe._activations)
