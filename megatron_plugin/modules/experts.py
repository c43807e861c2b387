"""The short path through Megatron's `TEGroupedMLP`, the experts under `moe_grouped_gemm`.

Megatron's class still gives the checkpoint keys, and the activations that no kernel has.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from megatron_plugin.config.known_code import EDITED
from megatron_plugin.modules.activation import KernelActivation, kernel_activation
from megatron_plugin.modules.fusion import is_stock, is_unmodified, is_watched, wait_for_parameters
from megatron_plugin.modules.grouped_linear import (
    TEColumnParallelGroupedLinear,
    TEGroupedLinear,
    TERowParallelGroupedLinear,
)
from megatron_plugin.runtime.refusal import Refusal
from te_backend.layers.moe import grouped_functions, grouped_linear, permutation
from te_backend.layers.moe.parameter_stack import ParameterStack
from te_backend.ops.activation import Activation
from te_backend.ops.extension import is_capturing
from te_backend.ops.groups import Counts, Groups
from te_backend.ops.moe.token_permutation import TokenPermutation


class CountsOnDevice(Groups):
    """Passes through Megatron's `forward` as its token counts, which it would read back."""

    def __init__(self, groups: Groups) -> None:
        vars(self).update(vars(groups))

    def tolist(self) -> Self:
        return self


def prepare(experts: TEGroupedMLP) -> None:
    """The last step of their construction."""
    config = experts.config
    if not all(isinstance(x, TEGroupedLinear) for x in _layers_of(experts)):
        return
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        raise Refusal("moe_apply_probs_on_input needs moe_router_topk=1")
    vars(experts)["_kernel_activation"] = KernelActivation(experts, config)
    _layers_of(experts)[1].save_original_input = experts.activation_recompute


def _layers_of(experts: TEGroupedMLP) -> tuple[TEGroupedLinear, TEGroupedLinear]:
    return experts.linear_fc1, experts.linear_fc2  # type: ignore[return-value]


def are_ours(experts: object) -> bool:
    return hasattr(experts, "_kernel_activation")


def forward(
    experts: TEGroupedMLP, activation: Activation, rows: Tensor, groups: Groups, probs: Tensor
) -> Tensor:
    weights = grouped_linear.checked_weights(probs, rows)
    assert weights is not None
    if experts.config.moe_apply_probs_on_input:
        rows, weights = grouped_linear.weigh(rows, groups, weights), torch.ones_like(weights)
    if can_fuse(experts):
        return fused(experts, rows, groups, weights)
    first, second = _layers_of(experts)
    counts = counts_on_host(groups) if shows_counts(experts, rows) else groups
    hidden, _ = first(rows, counts)
    activated = grouped_functions.activate(hidden, activation, weights, groups)
    output, biases = second(activated, counts)
    return _apply_bias(experts, output, biases, groups, weights)


def shows_counts(experts: TEGroupedMLP, rows: Tensor) -> bool:
    """Other people's code expects a list, as Megatron passes. A graph cannot read one back."""
    is_seen = "experts" in EDITED or any(map(is_watched, _layers_of(experts)))
    return is_seen and not is_capturing(rows.device)


def counts_on_host(groups: Groups) -> list[int]:
    return torch.as_tensor(groups.counts).tolist()


def can_fuse(experts: TEGroupedMLP) -> bool:
    return (
        kernel_activation(experts) is not None
        and is_unmodified(experts.linear_fc1, TEColumnParallelGroupedLinear)
        and is_unmodified(experts.linear_fc2, TERowParallelGroupedLinear)
    )


def keeps_only_fp8(experts: Any) -> bool:
    """Whether backward does without the rows that the experts are given."""
    if not (are_ours(experts) and can_fuse(experts)) or experts.config.moe_apply_probs_on_input:
        return False
    core = experts.linear_fc1.core
    core.refresh_recipe()
    return bool(core.recipe and core.recipe.fp8_wgrad) and core.make_call is core.call_kind


@torch.compiler.disable
def fused(
    experts: TEGroupedMLP,
    x: Tensor,
    groups: Groups,
    weights: Tensor,
    order: TokenPermutation | None = None,
    addends: Sequence[Tensor] = (),
) -> Tensor:
    """With an `order`, `x` and the result are tokens, and the block permutes them itself. It
    then also adds the `addends`."""
    activation, (first, second) = kernel_activation(experts), _layers_of(experts)
    assert activation is not None
    wait_for_parameters(first)
    wait = functools.partial(wait_for_parameters, second)
    if not second.te_return_bias or is_stock(experts, "_apply_bias"):
        biases = functools.partial(_stack_biases, second) if second.te_return_bias else None
        return grouped_linear.fused_mlp(
            first, activation, second, x, groups, weights, order, wait, biases, addends
        )
    rows = x if order is None else permutation.permute_tokens(x, order)
    rows = grouped_linear.fused_mlp(first, activation, second, rows, groups, weights, None, wait)
    rows = _apply_bias(experts, rows, second.skipped_biases(), groups, weights)
    if order is None:
        return rows
    return permutation.unpermute_rows(rows, order, addends=addends)


def _stack_biases(layer: TEGroupedLinear, dtype: torch.dtype) -> ParameterStack:
    biases = layer.skipped_biases()
    assert biases is not None
    return grouped_functions.stack_biases(biases, dtype, biases.accumulate_main_grad)


@torch.compiler.disable
def add_biases(
    rows: Tensor, biases: Sequence[Tensor], counts: Counts | Groups, probs: Tensor
) -> Tensor:
    """Megatron's `_apply_bias` would read the counts back, and loop over the experts."""
    groups = grouped_linear.groups_of(rows, counts)
    accumulate = getattr(biases, "accumulate_main_grad", False)
    weights = probs.flatten().float()
    return grouped_functions.add_weighted_biases(rows, biases, weights, groups, accumulate)


def _apply_bias(
    experts: TEGroupedMLP,
    rows: Tensor,
    biases: Sequence[Tensor] | None,
    groups: Groups,
    weights: Tensor,
) -> Tensor:
    if not is_stock(experts, "_apply_bias"):
        return experts._apply_bias(rows, biases, counts_on_host(groups), weights.view(-1, 1))
    return rows if biases is None else add_biases(rows, biases, groups, weights)
