"""What keeps an MoE layer that has been built out of the CUDA graphs that were asked for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from megatron_plugin.modules.moe_dispatcher import LocalDispatcher
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.refusal import unsupported

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_layer import TransformerLayer

_COUNTS = unsupported(
    "CUDA graphs of experts whose counts are read back (name only attn, mlp, moe_router and "
    "moe_preprocess in cuda_graph_modules, or use moe_grouped_gemm without expert parallelism, or "
    "the alltoall dispatcher with moe_pad_expert_input_to_capacity)"
)


def problems(layer: "TransformerLayer") -> Iterator[str]:
    """Of a transformer layer with experts."""
    config, moe = layer.config, cast(MoELayer, layer.mlp)
    if config.cuda_graph_impl == "none":
        return
    if getattr(layer, "use_partial_cudagraphs", False):
        if moe.use_shared_expert and config.moe_shared_expert_overlap:
            # Their stream would leave the router's graph, and join in eager code.
            yield unsupported("moe_shared_expert_overlap with a graph of the router (turn it off)")
        is_local = isinstance(moe.token_dispatcher, LocalDispatcher)
        if config.moe_router_padding_for_quantization and not is_local:
            yield unsupported(
                "moe_router_padding_for_quantization with a graph of the router (turn it off: our "
                "kernels pad)"
            )
    elif _is_graphed_whole(layer) and _reads_counts(moe):
        # Megatron's engines pad each step that they graph.
        pads = getattr(config, "moe_pad_experts_for_cuda_graph_inference", False)
        is_padded_later = pads and config.moe_token_dispatcher_type == "alltoall"
        if not (is_padded_later and compat.cuda_graph_impl(config) == "local"):
            yield _COUNTS


def in_training(model: nn.Module) -> str | None:
    """The problem of a model whose experts are padded only as it generates."""
    for layer in model.modules():
        mlp = getattr(layer, "mlp", None)
        if isinstance(mlp, MoELayer) and _is_graphed_in_training(layer) and _reads_counts(mlp):
            return _COUNTS
    return None


def _is_graphed_whole(layer: "TransformerLayer") -> bool:
    has_no_parts = compat.cuda_graph_modules(layer.config) <= {"full_iteration"}
    return has_no_parts or hasattr(layer, "cudagraph_manager")


def _is_graphed_in_training(layer: nn.Module) -> bool:
    is_split = getattr(layer, "use_partial_cudagraphs", False)
    return hasattr(layer, "cudagraph_manager") and not is_split


def _reads_counts(layer: MoELayer) -> bool:
    kind = layer.config.moe_token_dispatcher_type
    return not isinstance(layer.token_dispatcher, LocalDispatcher) and (
        kind == "allgather"
        or (kind == "alltoall" and not layer.config.moe_pad_expert_input_to_capacity)
    )
