"""Reads from a stage that has been built what will be fused, what is in FP8, and its memory."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megatron_plugin.cli.preflight.findings import Memory, Stage
from megatron_plugin.debug.layers import named_layers
from megatron_plugin.modules import experts, fused_layer, fused_mlp, head
from megatron_plugin.modules.fused_step import masters_without_grad_copies
from megatron_plugin.modules.moe_dispatcher import LocalDispatcher
from megatron_plugin.runtime import compat
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.recipes import RECIPES
from te_backend.fp8.weight_cast import StackCast
from te_backend.layers.owner import CoreOwner
from te_backend.ops.quantized import BLOCK, padded

if TYPE_CHECKING:
    from megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer import (
        ParameterGroup,
    )
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer

PLAIN_LINEARS = (tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear, Router)
DTYPES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}


def take_stock(chunks: list[nn.Module], optimizer: "MegatronOptimizer | None") -> Stage:
    models = list(map(compat.innermost, chunks))
    pipeline = parallel_state.get_pipeline_model_parallel_group()
    return Stage(
        rank=dist.get_rank(),
        pipeline_ranks=dist.get_process_group_ranks(pipeline),
        parameters=sum(_own_shard(x).numel() for model in models for x in model.parameters()),
        memory=_memory(chunks, models, optimizer),
        fused=Counter(part for model in models for part in _fused_parts(model)),
        precisions=Counter(layer for model in models for layer in _precisions(model)),
        layers=[name for model in models for name, _ in named_layers(model)],
    )


def _fused_parts(model: "LanguageModule") -> Iterator[tuple[str, bool]]:
    """Asks the same questions as a forward pass does."""
    x = torch.empty(0, dtype=model.config.params_dtype)
    has_rope = getattr(model, "position_embedding_type", None) in ("rope", "yarn", "mrope")
    given = {"rotary_pos_emb": torch.empty(1, 1, 1, 2) if has_rope else None}
    for module in model.modules():
        if isinstance(module, TransformerLayer) and [*module.self_attention.parameters()]:
            is_called = not model.config.overlap_moe_expert_parallel_comm  # That calls its parts.
            own = x.to(next(module.parameters()).dtype)  # Between passes, FSDP shows the masters.
            is_latent = module.config.multi_latent_attention  # It has no one QKV projection.
            is_fused = is_called and fused_layer.can_fuse(module, own, given)
            yield "attention's norm, QKV and RoPE", is_fused and not is_latent
        elif isinstance(module, MoELayer):
            yield "experts' two GEMMs and activation", experts.can_fuse(module.experts)  # type: ignore[arg-type]
            is_local = isinstance(module.token_dispatcher, LocalDispatcher)
            yield "token dispatch with no read-back", is_local
        elif type(module) is MLP and not getattr(module.linear_fc2, "is_expert", False):
            yield "MLP's norm, two GEMMs and activation", fused_mlp.can_fuse(module)
    if getattr(model, "post_process", False) and hasattr(model, "output_layer"):
        yield "output layer and loss", head.head_of(model, labels=x) is not None


def _precisions(model: "LanguageModule") -> Iterator[tuple[str, str]]:
    plain = DTYPES[model.config.params_dtype]
    for name, module in model.named_modules():
        if name.endswith("output_layer"):
            module = getattr(model, "fused_head", module)
        elif isinstance(module, head.Head):
            continue
        if isinstance(module, (CoreOwner, *PLAIN_LINEARS)):
            is_ours = isinstance(module, CoreOwner) and not _is_absorbed(model, name)
            recipe = cast(CoreOwner, module).core.recipe if is_ours else None
            kinds = (f"FP8, {word}" for word, kind in RECIPES.items() if type(recipe) is kind)
            in_layer = re.sub(r"^decoder\.layers\.\d+\.", "", name)
            yield re.sub(r"\.\d+", "", in_layer), next(kinds, plain)


def _is_absorbed(model: "LanguageModule", name: str) -> bool:
    """DSA's attention multiplies by this layer's weight itself, and never calls the layer."""
    parent, _, own = name.rpartition(".")
    kind = type(model.get_submodule(parent)).__name__
    return own == "linear_kv_up_proj" and kind == "AbsorbedMLASelfAttention"


def _memory(
    chunks: list[nn.Module], models: "list[LanguageModule]", optimizer: "MegatronOptimizer | None"
) -> Memory:
    """Each buffer is counted whole, and once, however many tensors are views of it."""
    seen: set[int] = set()

    def size(tensors: Iterable[object]) -> int:
        storages = (_own_shard(x).untyped_storage() for x in tensors if isinstance(x, Tensor))
        new = {storage._cdata: storage for storage in storages if storage._cdata not in seen}
        seen.update(new)
        kept.extend(new.values())
        return sum(storage.nbytes() for storage in new.values())

    kept: list[object] = []  # A storage that is freed could hand its address on.
    weights = [weight for model in models for weight in model.parameters()]
    memory = Memory(
        weights=size(w.store.bytes if isinstance(w, Fp8Parameter) else w for w in weights),
        fp8_copies=sum(size for model in models for size in _fp8_copies(model)),
        gradients=size(getattr(weight, "main_grad", None) for weight in weights),
    )
    if groups := [group for chunk in chunks for group in _fsdp_groups(chunk)]:
        seen.clear()  # Megatron's FSDP shows its masters as the model's parameters.
        memory.weights, memory.gradients, memory.optimizer = (
            size(getattr(getattr(group, f"{name}_buffer"), "data", None) for group in groups)
            for name in ("model_weight", "main_grad", "main_weight")
        )
        memory.weights += _gathered_weights(chunks)
    elif any(isinstance(weight, DTensor) for weight in weights):
        # FSDP2 fills `.grad`, which is freed if a master takes a copy.
        memory.gradients = sum(_own_shard(x).nbytes for x in weights if x.dtype == torch.float32)
    memory.gradients += sum(_widened_gradients(chunks, weights, optimizer))
    is_narrow = any(_grad_dtype(weight) != torch.float32 for weight in weights)
    for part in _parts(optimizer):
        inner = part.optimizer
        if isinstance(inner, HybridDeviceOptimizer):
            memory.optimizer += size(inner.param_to_inner_param)
            shards = cast("DistributedOptimizer", part).data_parallel_group.size()
            _add_offloaded(inner, memory, is_narrow, is_sharded=shards > 1)
            continue
        masters = [weight for group in inner.param_groups for weight in group["params"]]
        memory.optimizer += size(masters)
        if getattr(part, "init_state_fn", None):
            part.init_state_fn(inner, part.config)
        memory.optimizer += size(x for state in inner.state.values() for x in state.values())
        if isinstance(inner, torch.optim.SGD) and inner.defaults["momentum"]:  # Its step makes it.
            memory.optimizer += sum(_own_shard(master).nbytes for master in masters)
    return memory


def _grad_dtype(weight: Tensor) -> torch.dtype:
    return getattr(weight, "main_grad", weight).dtype


def _widened_gradients(
    chunks: list[nn.Module], weights: list[nn.Parameter], optimizer: "MegatronOptimizer | None"
) -> Iterator[int]:
    """Unless its step is fused, each FP32 master gets an FP32 copy of a narrower gradient."""
    spared = set() if optimizer is None else masters_without_grad_copies(optimizer)
    for weight in weights:
        master = getattr(weight, "main_param", None)
        if master is not None and master not in spared and _grad_dtype(weight) != torch.float32:
            yield _own_shard(master).nbytes
    for chunk in chunks:
        for group in _fsdp_groups(chunk):
            masters, grads = group.main_weight_buffer, group.main_grad_buffer
            is_decoupled = getattr(chunk.param_and_grad_buffer, "use_decoupled_grad", False)
            if masters and grads and grads.dtype != masters.dtype and not is_decoupled:
                yield masters.data.nbytes


def _own_shard(x: Tensor) -> Tensor:
    return x._local_tensor if isinstance(x, DTensor) else x


def _fsdp_groups(chunk: nn.Module) -> "list[ParameterGroup]":
    return getattr(getattr(chunk, "param_and_grad_buffer", None), "parameter_groups", [])


def _gathered_weights(chunks: list[nn.Module]) -> int:
    """Megatron's FSDP keeps whole all that is outside its units, and one unit at the least."""
    units: Counter[tuple[int, int | None]] = Counter()
    for number, chunk in enumerate(chunks):
        for group in _fsdp_groups(chunk):
            if (buffer := group.model_weight_buffer) and buffer.is_data_distributed:
                units[number, group.fsdp_unit_id] += buffer.bucket_index.size * buffer.data.itemsize
    outside = sum(size for (_, unit), size in units.items() if unit is None)
    return outside + max((size for (_, unit), size in units.items() if unit is not None), default=0)


def _add_offloaded(
    optimizer: HybridDeviceOptimizer, memory: Memory, has_narrow_grads: bool, is_sharded: bool
) -> None:
    """It makes its state only in its first step. All of it is in FP32.

    Whole tensors go to the host until the fraction is reached. Another rank's shard may reach it
    exactly, so with several shards the GPU is charged for all that lies beyond it.
    """
    moments = 1 if "momentum" in optimizer.defaults else 2
    total = sum(weight.numel() for weight in optimizer.param_to_inner_param)
    to_move = math.ceil(optimizer.offload_fraction * total)
    for weight in optimizer.param_to_inner_param:
        on_gpu = weight.numel()
        if weight in optimizer.gpu_params_map_cpu_copy:
            # The host also holds a master, and a copy of the gradient.
            memory.optimizer_on_host += 4 * (moments + 2) * weight.numel()
            to_move -= weight.numel()
            on_gpu = max(-to_move, 0) if is_sharded else 0
        has_master = weight.dtype != torch.float32
        memory.optimizer += 4 * (moments + has_master) * on_gpu
        memory.gradients += 4 * (has_narrow_grads and has_master) * on_gpu


def _parts(optimizer: "MegatronOptimizer | None") -> "Iterator[MegatronOptimizer]":
    if optimizer is None:
        return
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _parts(part)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield optimizer


def _fp8_copies(model: "LanguageModule") -> Iterator[int]:
    """A byte for each element by rows, unless the weight itself is that, and one transposed.

    Experts are always copied into a stack, in which each has whole tiles of rows.
    """
    for module in model.modules():
        if isinstance(module, CoreOwner) and module.core.recipe and module.core.caches_weight:
            weights: list[torch.Tensor] = list(module.parameters(recurse=False))
            if isinstance(module, head.Head):
                weights = [model.shared_embedding_or_output_weight()]
            for weight in (weight for weight in weights if weight.dim() == 2):
                if isinstance(module.core.weight_cast, StackCast):
                    yield 2 * padded(len(weight), BLOCK) * padded(weight.shape[1])
                else:
                    yield weight.numel() * (1 if isinstance(weight, Fp8Parameter) else 2)
