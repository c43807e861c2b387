"""Offload behind Megatron's `cpu_offloading` and `fine_grained_activation_offloading`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.utils import unwrap_model

from megatron_plugin.config import options
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import BLOCKS, Hook, Original, around, by, do_nothing
from te_backend import ActivationOffload
from te_backend.offload.plan import Plan, fixed_plan
from te_backend.offload.pool import PoolFull

MODULES = ("attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act")
SETTLED_AFTER = 2  # passes, which learn what to move and how much


def problems(config: Any) -> Iterator[str]:
    """What `settings.check_config` refuses."""
    fine, layers = config.fine_grained_activation_offloading, config.cpu_offloading_num_layers
    if not _is_on(config):
        return
    if config.cpu_offloading and fine:
        yield "cpu_offloading with fine_grained_activation_offloading (turn one off)"
    if config.cpu_offloading and not 0 <= layers < config.num_layers:
        yield f"cpu_offloading_num_layers={layers} (set it to 0 to {config.num_layers - 1})"
    if config.cpu_offloading and config.cpu_offloading_weights:
        yield "cpu_offloading_weights=True (set it to False)"
    if config.cuda_graph_impl == "local":  # its graphs keep their activations at fixed addresses
        yield "offload with cuda_graph_impl='local' (use 'full_iteration')"
    if fine and (unknown := sorted({*(config.offload_modules or ())} - {*MODULES})):
        yield f"offload_modules={unknown} (choose from {', '.join(MODULES)})"
    if fine and (config.fine_grained_offloading_max_inflight_offloads or 0) < 0:
        yield "a negative fine_grained_offloading_max_inflight_offloads (make it 0 or more)"
    for name in ("delay_offload_until_cuda_graph", "delta_offload_bytes_across_pp_ranks"):
        if fine and getattr(config, name):
            yield f"{name}={getattr(config, name)!r} (leave it out)"


class BlockOffload(ActivationOffload):
    """Of one block of layers: a pipeline stage, or one of its virtual stages."""

    def __init__(self, block: Any) -> None:
        config, chosen, count = block.config, options.selected(), len(block.layers)
        fine = config.fine_grained_activation_offloading
        gib = (fine and config.fine_grained_offloading_buffer_size_gib) or chosen.offload_pinned_gib
        super().__init__(
            block.layers,
            "auto" if chosen.offload_auto else count,
            min_elements=config.min_offloaded_tensor_size,
            max_pinned_bytes=int(gib * 2**30) or None,
            double_buffering=fine or config.cpu_offloading_double_buffering,
            retain_pinned_buffers=config.cpu_offloading_retain_pinned_cpu_buffers,
        )
        if fine:
            layers = min(self._plan.layers, math.ceil(config.activation_offload_fraction * count))
            in_flight = config.fine_grained_offloading_max_inflight_offloads
            window = fixed_plan(layers, count).window if in_flight is None else in_flight
            # Without a pipeline, the last layers' backward comes at once.
            alone = config.pipeline_model_parallel_size == 1
            self._plan = Plan(min(layers, max(count - 1, 0)) if alone else layers, window)
            for layer in block.layers:
                self._watch_modules(layer, {*config.offload_modules}, config.hidden_size)
        elif layers := config.cpu_offloading and config.cpu_offloading_num_layers:
            self._plan = fixed_plan(min(layers, self._plan.layers), count)
        self._steps_to_report = 2

    def begin_step(self) -> None:
        """Reports the first whole step after it has settled."""
        link = self._shared.link if self._shared else None
        if (
            not (link and self._steps_to_report and self._passes >= SETTLED_AFTER)
            or link.is_capturing()
        ):
            return
        passes, moved, skipped, stalled, pinned = self.summary()
        self._steps_to_report -= passes > 0
        if not self._steps_to_report:
            notice(
                f"offload moves {moved / passes / 2**20:,.1f} MiB a microbatch, skips "
                f"{skipped / passes / 2**20:,.1f} MiB that is small or held elsewhere, stalls for "
                f"{stalled / passes * 1e3:.2f} ms, and has {pinned / 2**20:,.1f} MiB pinned"
            )

    def _begin_part(self, is_named: bool, width: int | None, *_: object) -> None:
        self._select(lambda tensor: is_named and (not width or tensor.shape[-1:] == (width,)))

    def _watch_modules(self, layer: Any, names: set[str], hidden_size: int) -> None:
        """Each hook begins a part of the layer."""

        def begin(*part: str, width: int | None = None) -> Callable[..., None]:
            return partial(self._begin_part, not names.isdisjoint(part), width)

        layer.register_forward_pre_hook(begin("attn_norm", "qkv_linear"))
        layer.register_forward_hook(begin("attn_norm", "qkv_linear"))  # a checkpoint's input
        attention = layer.self_attention
        if hasattr(attention, "core_attention"):
            attention.offload_core_attention = False  # or it refuses Q, K and V that share storage
            attention.core_attention.register_forward_pre_hook(begin("core_attn"))
            attention.linear_proj.register_forward_pre_hook(begin("attn_proj"))
            # A dense MLP saves its norm's input together with its wider activations.
            attention.linear_proj.register_forward_hook(begin("mlp_norm", width=hidden_size))
        if layer.is_moe_layer:
            layer.mlp.register_forward_pre_hook(begin())
        if layer.is_moe_layer and not names.isdisjoint(("expert_fc1", "moe_act")):
            # These alone make a fused block step aside, for the same bits.
            for expert in getattr(layer.mlp.experts, "local_experts", [layer.mlp.experts]):
                expert.linear_fc1.register_forward_pre_hook(begin("expert_fc1"))
                expert.linear_fc1.register_forward_hook(begin("moe_act"))
                expert.linear_fc2.register_forward_pre_hook(begin())


def begin_step(model: Any) -> None:
    model = unwrap_model(model)
    for name in ("encoder", "decoder"):
        if offload := getattr(getattr(model, name, None), "activation_offload", None):
            offload.begin_step()


def _is_on(config: Any) -> bool:
    return (
        config.cpu_offloading
        or config.fine_grained_activation_offloading
        or options.selected().offload_auto
    )


def _build_block(original: Original, block: Any, *args: Any, **kwargs: Any) -> None:
    original(block, *args, **kwargs)
    config, block.activation_offload = block.config, None
    config._cpu_offloading_context = None  # Megatron's own linear layers would look into it
    if not _is_on(config) or getattr(block, "is_mtp_layer", False):
        return
    asks_for_none = not (config.cpu_offloading_num_layers or options.selected().offload_auto)
    if config.cpu_offloading and (asks_for_none or not config.cpu_offloading_activations):
        notice("cpu_offloading moves nothing: set cpu_offloading_num_layers and _activations")
    elif len(block.layers):
        block.activation_offload = BlockOffload(block)


def _forward(original: Original, block: Any, *args: Any, **kwargs: Any) -> Any:
    offload = getattr(block, "activation_offload", None)
    if offload is None or not torch.is_grad_enabled():
        return original(block, *args, **kwargs)
    try:
        with offload.forward_pass():
            return original(block, *args, **kwargs)
    except PoolFull as error:
        error.add_note(
            "Set the option offload_pinned_gib, or fine_grained_offloading_buffer_size_gib."
        )
        raise


def _never_offloads(original: Original, interface: Any, _: bool, *args: Any) -> None:
    original(interface, False, *args)


def _try_affinity(original: Original) -> None:
    try:
        original()
    except (RuntimeError, ImportError, AssertionError):
        if torch.cuda.is_available():
            notice("ranks are not bound to their GPU's cores: that needs cuda-python and pynvml")


_INTERFACE = (
    "core.activation_policy.offload.fine_grained_activation_offload:"
    "FineGrainedActivationOffloadingInterface"
)
_OURS = "one offload serves both of Megatron's kinds, and full recompute too"

HOOKS = (
    *(Hook(f"{block}.__init__", around(_build_block), _OURS) for block in BLOCKS),
    *(Hook(f"{block}.forward", around(_forward), _OURS) for block in BLOCKS),
    Hook(
        "core.transformer.transformer_block:get_cpu_offload_context",
        by(lambda *_: (contextlib.nullcontext(), None)),
        _OURS,
    ),
    Hook(f"{_INTERFACE}.__init__", around(_never_offloads), _OURS),
    *(
        Hook(f"{_INTERFACE}.{name}", by(staticmethod(do_nothing)), _OURS)
        for name in ("init_chunk_handler", "mark_not_offload", "reset")
    ),
    Hook(
        "core.pipeline_parallel.utils:set_ideal_affinity_for_current_gpu",
        around(_try_affinity),
        "fine-grained offload would fail for want of two packages that only TE's images bring",
    ),
)
