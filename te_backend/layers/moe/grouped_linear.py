"""Layers with one weight for each group of rows: the experts of a mixture."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Unpack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from te_backend.fp8.recipes import Recipe
from te_backend.layers.core import LinearCore
from te_backend.layers.dense.linear import Settings
from te_backend.layers.handoff import nothing_to_wait_for
from te_backend.layers.moe import grouped_functions
from te_backend.layers.moe.grouped_call import GroupedCall
from te_backend.layers.moe.parameter_stack import ParameterStack
from te_backend.layers.moe.permutation import permute_tokens, unpermute_rows
from te_backend.layers.owner import CoreOwner
from te_backend.layers.shapes import autocast, check_input
from te_backend.layers.unmodified import is_unmodified
from te_backend.ops.activation import Activation, Function
from te_backend.ops.groups import MOST_GROUPS, Counts, Groups
from te_backend.ops.moe.token_permutation import TokenPermutation

ACTIVATIONS = {
    "swiglu": Activation(Function.SILU, gated=True),
    "geglu": Activation(Function.GELU, gated=True),
    "gelu": Activation(Function.GELU),
    "squared_relu": Activation(Function.SQUARED_RELU),
}


class GroupedLinear(CoreOwner):
    """A `Linear` for each group of rows, with parameters `weight0`, `bias0`, `weight1` and so on.

    Each group has FP8 scales of its own. The keywords are those of `Linear`.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        recipe: Recipe | None = None,
        amax_group: dist.ProcessGroup | None = None,
        accumulate_main_grad: bool = False,
        deterministic: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= num_groups <= MOST_GROUPS or min(in_features, out_features) < 1:
            raise ValueError(
                f"a grouped layer needs 1 to {MOST_GROUPS} groups, and a feature or more on each "
                f"side, not {num_groups} groups of {in_features} and {out_features}"
            )
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self._weight_names = [f"weight{group}" for group in range(num_groups)]
        self._bias_names = [f"bias{group}" for group in range(num_groups if bias else 0)]
        for group, name in enumerate(self._weight_names):
            weight = torch.empty(out_features, in_features, device=device, dtype=dtype)
            setattr(self, name, nn.Parameter(weight))
            if bias:
                setattr(self, self._bias_names[group], nn.Parameter(weight.new_empty(out_features)))
        self.core = LinearCore(
            recipe,
            weight.device,
            amax_group=amax_group,
            accumulate_main_grad=accumulate_main_grad,
            deterministic=deterministic,
            groups=num_groups,
        )
        self.core.call_kind = self.core.make_call = GroupedCall
        self._keeps_input = False
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each weight as `torch.nn.Linear` does, and zeroes the biases."""
        bound = 1 / math.sqrt(self.in_features)
        for weight in self._weights():
            nn.init.uniform_(weight, -bound, bound)
        for bias in self._biases():
            nn.init.zeros_(bias)

    @torch.compiler.disable
    def forward(self, x: Tensor, counts: Counts | Groups) -> Tensor:
        """Gives the first `counts[0]` rows of `x` to group 0, the next `counts[1]` to group 1.

        Rows past the last group are not read, and give zeros. Counts are integers, in a sequence or
        a tensor. One on the GPU is not read back.
        """
        (x,) = autocast(x)
        call = self._call(groups_of(x, counts))
        check_input(x, call.weight)
        return grouped_functions.linear(call, x, self._keeps_input)

    def extra_repr(self) -> str:
        sizes = f"{self.num_groups}, {self.in_features}, {self.out_features}"
        return f"{sizes}, bias={bool(self._bias_names)}, recipe={self.core.recipe}"

    def _call(self, groups: Groups) -> GroupedCall:
        if groups.count != self.num_groups:
            raise ValueError(f"there are {groups.count} counts for {self.num_groups} groups")
        weights, biases = autocast(*self._weights()), self._added_biases()
        parameters = weights, biases and autocast(*biases)
        return self.core.make_call(self.core, *parameters, self.training, groups)

    def _weights(self) -> list[Any]:
        return self._named(self._weight_names)

    def _biases(self) -> list[Any]:
        return self._named(self._bias_names)

    def _added_biases(self) -> list[Any]:
        return self._biases()

    def _named(self, names: list[str]) -> list[Any]:
        known = self._parameters  # several times faster than getattr, which a parametrization needs
        return [known[name] if name in known else getattr(self, name) for name in names]

    def _history_prefixes(self, prefix: str) -> list[str]:
        return [f"{prefix}group{group}." for group in range(self.num_groups)]


class GroupedMLP(nn.Module):
    """Two `GroupedLinear`s, `linear_fc1` and `linear_fc2`, around an activation.

    The other keywords are those of `Linear`.

    Args:
        activation: "swiglu", "geglu", "gelu" or "squared_relu".
    """

    def __init__(
        self,
        num_groups: int,
        features: int,
        hidden_features: int,
        bias: bool = False,
        *,
        activation: Literal["swiglu", "geglu", "gelu", "squared_relu"] = "swiglu",
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"the activation is {activation!r}; choose one of {', '.join(ACTIVATIONS)}"
            )
        self._activation, self._has_bias = ACTIVATIONS[activation], bias
        width = hidden_features * (1 + self._activation.gated)
        self.linear_fc1 = GroupedLinear(num_groups, features, width, bias, **settings)
        self.linear_fc2 = GroupedLinear(num_groups, hidden_features, features, bias, **settings)

    @torch.compiler.disable
    def forward(self, x: Tensor, counts: Counts, weights: Tensor | None = None) -> Tensor:
        """As `GroupedLinear`'s, with each row's result times its weight, if those are given."""
        first, second = self.linear_fc1, self.linear_fc2
        groups, weights = groups_of(x, counts), checked_weights(weights, x)
        if is_unmodified(first, GroupedLinear) and is_unmodified(second, GroupedLinear):
            return fused_mlp(first, self._activation, second, x, groups, weights)
        return stepwise_mlp(first, self._activation, second, x, groups, weights, self._has_bias)


def groups_of(x: Tensor, counts: Counts | Groups) -> Groups:
    if x.dim() != 2:
        raise ValueError(f"the input has shape {tuple(x.shape)}; pass [rows, features]")
    return counts if isinstance(counts, Groups) else Groups(counts, len(x), x)


def checked_weights(weights: Tensor | None, x: Tensor) -> Tensor | None:
    if weights is not None and weights.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"the weights have shape {tuple(weights.shape)}; give one for each of {len(x)} rows"
        )
    return None if weights is None else weights.flatten().float().contiguous()


# The activation's kernel applies the rows' weights for free. But they must reach the second layer's
# bias too, so where it has one they come last.


def fused_mlp(
    first: GroupedLinear,
    activation: Activation,
    second: GroupedLinear,
    x: Tensor,
    groups: Groups,
    weights: Tensor | None,
    permutation: TokenPermutation | None = None,
    wait_for_second: Callable[[], None] = nothing_to_wait_for,
    make_biases: Callable[[torch.dtype], ParameterStack] | None = None,
    addends: Sequence[Tensor] = (),
) -> Tensor:
    """With a `permutation`, `x` and the result are tokens. `wait_for_second` is called before
    anything of `second` is read. `make_biases` stacks those that `second` leaves to its caller.
    `addends` are those of `grouped_functions.mlp`, and need a `permutation`."""

    def down() -> GroupedCall:
        wait_for_second()
        return second._call(groups)

    (x,), up = autocast(x), first._call(groups)
    check_input(x, up.weight)
    if weights is None or not second._added_biases():
        return grouped_functions.mlp(
            up, activation, down, x, weights, permutation, make_biases, addends
        )
    if permutation is None:
        return weigh(grouped_functions.mlp(up, activation, down, x, None, None), groups, weights)
    rows = permute_tokens(x, permutation)
    rows = grouped_functions.mlp(up, activation, down, rows, None, None)
    return unpermute_rows(rows, permutation, weights, addends)


def stepwise_mlp(
    first: Callable[[Tensor, Groups], Tensor],
    activation: Activation,
    second: Callable[[Tensor, Groups], Tensor],
    x: Tensor,
    groups: Groups,
    weights: Tensor | None,
    has_bias: bool,
) -> Tensor:
    early = None if has_bias else weights
    output = second(grouped_functions.activate(first(x, groups), activation, early, groups), groups)
    return weigh(output, groups, weights) if has_bias and weights is not None else output


def weigh(rows: Tensor, groups: Groups, weights: Tensor) -> Tensor:
    return (rows * weights.where(groups.is_used(), 0)[:, None]).to(rows.dtype)
