"""How Megatron wants a linear layer's parameters drawn, marked and sharded.

`split` is "column", "row" or None.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.tensor_parallel.layers import (
    _initialize_affine_weight_cpu,
    _initialize_affine_weight_gpu,
    set_tensor_model_parallel_attributes,
)
from megatron.core.tensor_parallel.random import (
    get_cuda_rng_tracker,
    get_data_parallel_rng_tracker_name,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor
from torch.distributed import ProcessGroup

PARTITION_DIMS = {"column": 0, "row": 1, None: None}

Offsets = Sequence[tuple[int, int, int]]  # Each is an axis, this rank's place, and their number.


class Layer(Protocol):
    config: TransformerConfig
    is_expert: bool
    tp_group: ProcessGroup | None


def draw_weight(
    layer: Layer,
    weight: Tensor,
    split: str | None,
    method: Callable[[Tensor], object],
    stride: int = 1,
) -> None:
    """From the generators that Megatron's own layers draw from."""
    config, dim = layer.config, PARTITION_DIMS[split]
    if not config.perform_initialization or weight.is_meta:
        return
    # Megatron's functions insist on marking the tensor, so they get an alias.
    if config.use_cpu_initialization:
        rank, ranks = (
            (0, 1) if dim is None else (get_pg_rank(layer.tp_group), get_pg_size(layer.tp_group))
        )
        rows, columns = [
            size * (ranks if axis == dim else 1) for axis, size in enumerate(weight.shape)
        ]
        _initialize_affine_weight_cpu(
            weight.detach(),
            rows,
            columns,
            per_partition_size=weight.shape[dim or 0],
            partition_dim=dim or 0,
            init_method=method,
            stride=stride,
            rank=rank,
            world_size=ranks,
        )
    elif dim is None and not layer.is_expert:
        with get_cuda_rng_tracker().fork(get_data_parallel_rng_tracker_name()):
            method(weight)
    else:
        _initialize_affine_weight_gpu(weight.detach(), method, dim or 0, stride, layer.is_expert)


def mark(
    layer: Layer, weight: Tensor, bias: Tensor | None, split: str | None, stride: int = 1
) -> None:
    config, dim = layer.config, PARTITION_DIMS[split]
    own_groups = layer.is_expert and (
        config.expert_model_parallel_size > 1
        or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
    )
    for parameter, axis in ((weight, dim), (bias, 0 if dim == 0 else None)):
        if parameter is None:
            continue
        vars(parameter)["allreduce"] = not own_groups
        if axis is None:
            set_tensor_model_parallel_attributes(parameter, is_parallel=False, dim=-1, stride=1)
            vars(parameter)["sequence_parallel"] = config.sequence_parallel and not own_groups
        else:
            set_tensor_model_parallel_attributes(
                parameter, is_parallel=True, dim=axis, stride=stride
            )


def shard(
    layer: Layer,
    state: dict[str, object],
    split: str | None,
    prefix: str,
    offsets: Offsets,
    metadata: dict[str, object] | None,
) -> ShardedStateDict:
    return make_sharded_tensors_for_checkpoint(
        state,
        prefix,
        {"column": {"weight": 0, "bias": 0}, "row": {"weight": 1}, None: {}}[split],
        offsets,
        tp_group=layer.tp_group,
        dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
    )
