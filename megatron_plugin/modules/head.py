"""The output layer and the loss of a `GPTModel` or `HybridModel`, as one autograd node."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor

from megatron_plugin.checkpoints.saving import shard_histories
from megatron_plugin.config import options
from megatron_plugin.config.validation import OUR_NAME, recipe_of
from megatron_plugin.modules.base import amax_group, is_stock, is_unmodified
from megatron_plugin.modules.config_recipe import configure_core
from megatron_plugin.modules.fused_mlp import can_fuse_now
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.log import notice
from te_backend.layers.core import LinearCore
from te_backend.layers.dense.loss import cross_entropy, linear_cross_entropy
from te_backend.layers.owner import CoreOwner


class Head(CoreOwner):
    """It has no parameters: the weight stays with Megatron's output layer or embedding."""

    def __init__(self, config: Any, weight: Tensor, tp_group: Any, replaced_loss: Any) -> None:
        super().__init__()
        self.config, self.tp_group, self.replaced_loss = config, tp_group, replaced_loss
        chosen = options.selected()
        if chosen.fp8_output_head and not config.fp8:
            raise ValueError("fp8_output_head needs an FP8 recipe; set fp8, or turn it off")
        self.core = LinearCore(
            recipe_of(config) if chosen.fp8_output_head else None,
            weight.device,
            amax_group=amax_group(config),
            accumulate_main_grad=config.gradient_accumulation_fusion,
            deterministic=config.deterministic_mode,
        )
        if chosen.fp8_output_head:
            configure_core(self.core, config)
        self.chunk_tokens = chosen.loss_chunk_tokens or None
        self.was_asked_for = bool(chosen.fp8_output_head or self.chunk_tokens)

    def forward(
        self,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        labels: Tensor,
        **_: Any,
    ) -> Tensor:
        """The [batch, sequence] loss. These are the keywords of Megatron's `output_processor`."""
        weight = output_layer.weight if output_weight is None else output_weight
        compat.wait_for_output_weight(output_layer, weight)
        group = output_layer.tp_group
        if output_layer.sequence_parallel:
            x = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, group=group)
        else:
            x = tensor_parallel.copy_to_tensor_model_parallel_region(hidden_states, group=group)
        loss = linear_cross_entropy(
            self.core, self.training, x, weight, labels.t(), group, self.chunk_tokens
        )
        return loss.t().contiguous()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        return shard_histories(self, prefix, sharded_offsets, metadata)


def attach_head(model: Any) -> None:
    if not model.post_process or model.config.transformer_impl != OUR_NAME:
        return
    weight = model.shared_embedding_or_output_weight()
    loss = model.vocab_parallel_cross_entropy
    head = Head(model.config, weight, model.output_layer.tp_group, loss)
    obstacle = _obstacle(model)
    if head.was_asked_for and obstacle:
        raise _does_not_work_with(obstacle)
    if head.was_asked_for or (loss is cross_entropy and not obstacle):
        model.fused_head = head


def refuse_head_options(model: Any) -> None:
    chosen = options.selected()
    if model.config.transformer_impl == OUR_NAME and (
        chosen.fp8_output_head or chosen.loss_chunk_tokens
    ):
        raise _does_not_work_with(type(model).__name__)


def head_of(model: Any, labels: Tensor | None) -> Head | None:
    """The model's head, unless somebody wants the logits, or to see the output layer run."""
    head = model._modules.get("fused_head")
    if head is None:
        return None
    if labels is None:
        if head.was_asked_for:
            notice("a call without `labels=` takes Megatron's output head, not ours")
        return None
    if (
        can_fuse_now(model.config)
        and is_unmodified(model.output_layer, tensor_parallel.ColumnParallelLinear)
        and model.output_layer.bias is None
        and _has_stock_loss(model)
        and model.vocab_parallel_cross_entropy is head.replaced_loss
        and not compat.observes_logits()
    ):
        return head
    if head.was_asked_for:
        notice("the output head fell back to Megatron's, because it is hooked, patched or traced")
    return None


def _obstacle(model: Any) -> str | None:
    config = model.config
    obstacles = {
        "use_mup": config.use_mup,
        "defer_embedding_wgrad_compute": config.defer_embedding_wgrad_compute,
        "fp32_residual_connection": config.fp32_residual_connection,
        "logit_dtype": model.logit_dtype not in (None, config.params_dtype),
        "parallel_output=False": not model.parallel_output,
        "a model that computes its own loss": not _has_stock_loss(model),
        **compat.head_obstacles(model),
    }
    return next((name for name, present in obstacles.items() if present), None)


def _has_stock_loss(model: Any) -> bool:
    loss = getattr(model.compute_language_model_loss, "__func__", None)
    return (
        loss is LanguageModule.compute_language_model_loss
        and is_stock(model, "compute_language_model_loss")
        and (not hasattr(model, "_scale_logits") or is_stock(model, "_scale_logits"))
    )


def _does_not_work_with(obstacle: str) -> ValueError:
    return ValueError(
        f"fp8_output_head and loss_chunk_tokens do not work with {obstacle}; turn them off"
    )
