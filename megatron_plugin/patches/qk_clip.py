"""`qk_clip` on weights that are split: by tensor parallelism, by an optimizer or by FSDP2."""

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megatron_plugin.patches.param_buffers import groups_being_gathered
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import Feature, Original, Patch, replace_with, wrap
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.optimizer import MASTER

Layer = SelfAttention | MLASelfAttention

# By linear layer, the optimizer that holds flat shards of its weight's master.
_optimizers = weakref.WeakKeyDictionary[nn.Module, weakref.ref[DistributedOptimizer]]()


def _clip_linear_qkv(attention: SelfAttention, weight: Tensor) -> Tensor:
    """Each query group has the rows of its queries, their gates if any, its key and its value."""
    config, eta = attention.config, attention.qk_clip_balancing_eta
    heads = weight.view(len(eta), -1, attention.hidden_size_per_attention_head * weight.shape[1])
    queries = attention.num_attention_heads_per_partition // len(eta)
    heads[:, :queries].mul_(eta.pow(config.qk_clip_alpha))
    heads[:, -2:-1].mul_(eta.pow(1 - config.qk_clip_alpha))
    return weight


def _projections(attention: Layer) -> dict[Any, Callable[[Tensor], Tensor]]:
    """The linear layers that clipping changes, each with the method that scales its rows."""
    if isinstance(attention, SelfAttention):
        return {attention.linear_qkv: attention._clip_linear_qkv}
    if not hasattr(attention, "linear_kv_up_proj"):  # Generation has absorbed it.
        return {}
    queries = "linear_q_proj" if attention.config.q_lora_rank is None else "linear_q_up_proj"
    return {
        getattr(attention, queries): attention._clip_q_proj_weight,
        attention.linear_kv_up_proj: attention._clip_kv_proj_weight,
    }


def _optimizer_init(
    original: Original,
    sharded: DistributedOptimizer,
    optimizer: torch.optim.Optimizer | None,
    *args: object,
    **kwargs: object,
) -> None:
    groups = optimizer.param_groups if optimizer is not None else ()
    weights = {weight for group in groups for weight in group["params"]}  # It replaces them.
    original(sharded, optimizer, *args, **kwargs)
    for module in (module for chunk in sharded.model_chunks for module in chunk.modules()):
        if isinstance(module, Layer) and module.config.qk_clip:
            for linear in _projections(module):
                if getattr(linear, "weight", None) in weights:  # An adapter may wrap it.
                    _optimizers[linear] = weakref.ref(sharded)


def _clip_all(original: Original, model: list[object], *args: object, **kwargs: object) -> object:
    chunks = [
        SimpleNamespace(module=SimpleNamespace(module=compat.innermost(chunk)))
        if isinstance(chunk, nn.Module)
        else chunk
        for chunk in model
    ]
    return original(chunks, *args, **kwargs)


@torch.no_grad()
def _clip_qk(original: Original, attention: Layer) -> None:
    config, core = attention.config, cast(Any, attention.core_attention)
    projections = _projections(attention) if config.qk_clip else {}
    is_sharded = any(
        linear in _optimizers or isinstance(getattr(linear, "weight", None), DTensor | Fp8Parameter)
        for linear in projections
    )
    if not is_sharded or core.current_max_attn_logits is None:
        return original(attention)
    top = core.current_max_attn_logits
    if isinstance(attention, SelfAttention):
        top = top.view(attention.num_query_groups_per_partition, -1).amax(1)
    # The caller has reduced the logits, so all data-parallel ranks take the same branch.
    if (top > config.qk_clip_threshold).any():
        if top.isnan().any():  # Megatron's own code stops too, before the weights take it.
            raise RuntimeError(f"qk_clip: a logit of layer {attention.layer_number} is NaN")
        eta = (config.qk_clip_threshold / top).clamp(max=1.0)
        attention.qk_clip_balancing_eta = eta.view(-1, 1, 1)
        for linear, clip in projections.items():
            _scale_rows(linear, clip(top.new_ones(linear.weight.shape[0], 1)))
    core.current_max_attn_logits = None
    return None


def _scale_rows(linear: Any, factors: Tensor) -> None:
    """Scales the master by `factors`, [rows, 1], and the weight with it."""
    weight = linear.weight
    if linear in _optimizers and (optimizer := _optimizers[linear]()) is not None:
        _finish_gathers(optimizer)
        own = weight.new_zeros(weight.shape)
        if weight in optimizer.model_param_gbuf_map:
            part = optimizer._get_model_param_range_map(weight)["param"]
            flat = slice(part.start, part.end)
            shard_factors = factors.expand(weight.shape).flatten()[flat]
            own.view(-1)[flat] = _scale_shard(optimizer, weight, shard_factors)
        return _write_sum(weight, own, optimizer.data_parallel_group)
    if isinstance(weight, DTensor):
        mesh, placements = weight.device_mesh, weight.placements
        factors = distribute_tensor(factors, mesh, placements, src_data_rank=None)
    if (master := getattr(weight, "main_param", None)) is not None:
        master.mul_(factors)
    if isinstance(weight, Fp8Parameter) and getattr(weight, "main_param_sharded", False):
        # Under Muon, one rank has the master. Scaling the FP8 values would round them again.
        own = weight.new_zeros(weight.shape) if master is None else master.to(weight.dtype)
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        return _write_sum(weight, own, group)
    weight.mul_(factors)
    return None


def _finish_gathers(optimizer: DistributedOptimizer) -> None:
    """One that the step has started would bring back the unclipped weights."""
    chunks: list[Any] = optimizer.model_chunks
    for group in (one for chunk in chunks for one in groups_being_gathered(chunk)):
        group.finish_param_sync(skip_next_bucket_dispatch=True)


def _scale_shard(optimizer: DistributedOptimizer, weight: Tensor, factors: Tensor) -> Tensor:
    """Returns this rank's part of the master. The precision-aware Adam keeps that in its state,
    and the offloading optimizer in a copy."""
    inner: Any = optimizer.optimizer
    group, _ = optimizer.model_param_group_index_map[weight]
    # Before 0.20, that map's place ignores that a group's FP32 weights come first.
    weights = (*optimizer.model_fp32_groups[group], *optimizer.model_float16_groups[group])
    place = [*map(id, weights)].index(id(weight))
    shard = inner.param_groups[group]["params"][place]
    is_in_state = getattr(inner, "master_weights", False) and MASTER in inner.state.get(shard, ())
    if is_in_state:
        master = inner.get_unscaled_state(shard, MASTER)
    else:
        master = getattr(inner, "param_to_inner_param", {}).get(shard, shard)
    shard.copy_(master.mul_(factors.to(master.device)))
    if is_in_state:
        inner.set_scaled_state(shard, MASTER, master)
    return master


def _write_sum(weight: Tensor, own: Tensor, group: dist.ProcessGroup) -> None:
    """Each rank gives its part of the rounded master, and zeros for the rest."""
    dist.all_reduce(own, group=group)
    if isinstance(weight, Fp8Parameter):
        weight.store.write(own, is_final=True)
    else:
        weight.copy_(own)


_ATTENTION = "core.transformer.attention:SelfAttention"
_SHARDS = "it takes every master for a whole weight, and fails in the first step that clips"

FEATURE = Feature(
    "qk_clip",
    [
        Patch(
            "core.optimizer.qk_clip:clip_qk",
            wrap(_clip_all),
            "it expects two wrappers, but an FP32 model has one, and Megatron's FSDP adds a third",
            everywhere=True,
        ),
        Patch(
            f"{_ATTENTION}._clip_linear_qkv",
            replace_with(_clip_linear_qkv),
            "it miscounts the rows under tensor parallelism, and with an output gate",
        ),
        Patch(f"{_ATTENTION}.clip_qk", wrap(_clip_qk), _SHARDS),
        Patch(
            "core.transformer.multi_latent_attention:MLASelfAttention.clip_qk",
            wrap(_clip_qk),
            _SHARDS,
        ),
        Patch(
            "core.optimizer.distrib_optimizer:DistributedOptimizer.__init__",
            wrap(_optimizer_init),
            _SHARDS,
        ),
    ],
    is_configured=lambda config: config.qk_clip or config.log_max_attention_logit,
)
