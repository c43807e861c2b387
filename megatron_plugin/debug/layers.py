"""Finds a Megatron model's linear layers: their names, their order, and who counts each tensor."""

from collections.abc import Iterator
from typing import cast

from megatron.core import parallel_state
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import nn

from megatron_plugin.modules.grouped_linear import TEGroupedLinear
from megatron_plugin.modules.head import Head
from megatron_plugin.modules.linear import MegatronLinear
from te_backend.debug.names import TENSORS
from te_backend.debug.probe import ShardingRole
from te_backend.layers.owner import CoreOwner

BLOCKS = ("embedding", "encoder", "decoder", "mtp")  # in the order in which they run

Layer = MegatronLinear | TEGroupedLinear | Head


def named_layers(module: nn.Module, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Layer]]:
    """In the order in which they run. Layers have their numbers in the whole model, as in a
    checkpoint, and all experts of a layer have one name."""
    if isinstance(module, Head):
        if module.core.recipe:
            yield "output_layer", module
    elif isinstance(module, CoreOwner):
        yield ".".join(path), cast(Layer, module)
    # Attention registers its projection first.
    for name, child in sorted(module.named_children(), key=lambda pair: pair[0] == "linear_proj"):
        if path[-1:] == ("layers",) and (number := getattr(child, "layer_number", 0)):
            name = str(number - 1)
        pooled = path[-1:] == ("local_experts",)
        yield from named_layers(child, path[:-1] if pooled else (*path, name))


def depth_of(name: str) -> tuple[int, int]:
    """Orders the layers of different pipeline stages."""
    block, *rest = name.split(".")
    number = int(rest[1]) if len(rest) > 1 and rest[1].isdecimal() else 0
    return BLOCKS.index(block) if block in BLOCKS else len(BLOCKS), number


def sharding_role_of(layer: Layer) -> ShardingRole:
    """Where ranks hold copies of a tensor, the first answers for it."""
    core, split = layer.core, "column" if isinstance(layer, Head) else layer._split
    given_whole = isinstance(layer, Head | TEGroupedLinear) or layer.explicit_expert_comm
    has_own_tokens = layer.config.sequence_parallel and not given_whole
    copies: set[str] = set()
    if get_pg_rank(layer.tp_group) and not has_own_tokens:
        copies = {"column": {"activation"}, "row": {"gradient"}, None: {*TENSORS}}[split]
        copies |= {"dgrad"} if core.input_group else {"output"} if core.output_group else set()
    if getattr(layer, "is_expert", False):
        replica = parallel_state.get_expert_data_parallel_rank()
    else:
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    if replica or (split is None and get_pg_rank(layer.tp_group)):
        copies.add("weight")
    leaves_sum = given_whole and split and get_pg_size(layer.tp_group) > 1
    summed = "dgrad" if split == "column" else "output"
    return ShardingRole(copies, {summed: layer.tp_group} if leaves_sum and layer.tp_group else {})
