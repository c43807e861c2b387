"""Offload behind Megatron's `cpu_offloading` and `fine_grained_activation_offloading`."""

import math
from collections.abc import Callable
from functools import partial

from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer

from megatron_plugin.config import options
from megatron_plugin.runtime.log import notice
from te_backend import ActivationOffload
from te_backend.offload.plan import OffloadPlan, fixed_plan

SETTLED_AFTER = 2  # The first passes learn what to move, and how much.


class BlockOffload(ActivationOffload):
    """Serves a pipeline stage, or one of its virtual stages."""

    def __init__(self, block: TransformerBlock) -> None:
        config, chosen, count = block.config, options.selected(), len(block.layers)
        fine = config.fine_grained_activation_offloading
        given = vars(config).get  # Earlier releases lack some of these fields.
        gib = (
            fine and given("fine_grained_offloading_buffer_size_gib")
        ) or chosen.offload_pinned_gib
        super().__init__(
            block.layers,
            "auto" if chosen.offload_auto else count,
            min_elements=config.min_offloaded_tensor_size,
            max_pinned_bytes=int(gib * 2**30) or None,
            double_buffering=fine or config.cpu_offloading_double_buffering,
            retain_pinned_buffers=given("cpu_offloading_retain_pinned_cpu_buffers", False),
        )
        if fine:
            fraction = given("activation_offload_fraction", 1.0)
            layers = min(self._plan.layers, math.ceil(fraction * count))
            in_flight = given("fine_grained_offloading_max_inflight_offloads")
            window = fixed_plan(layers, count).window if in_flight is None else in_flight
            # Without a pipeline, the last layers' backward comes at once.
            alone = config.pipeline_model_parallel_size == 1
            self._plan = OffloadPlan(min(layers, max(count - 1, 0)) if alone else layers, window)
            for layer in block.layers:
                self._hook_modules(layer, {*(config.offload_modules or ())}, config.hidden_size)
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

    def _hook_modules(self, layer: TransformerLayer, names: set[str], hidden_size: int) -> None:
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
        if not layer.is_moe_layer:
            return
        moe = layer.get_submodule("mlp")
        moe.register_forward_pre_hook(begin())
        if not names.isdisjoint(("expert_fc1", "moe_act")):
            # These alone make a fused block step aside, for the same bits.
            for expert in getattr(moe.experts, "local_experts", [moe.experts]):
                expert.linear_fc1.register_forward_pre_hook(begin("expert_fc1"))
                expert.linear_fc1.register_forward_hook(begin("moe_act"))
                expert.linear_fc2.register_forward_pre_hook(begin())
