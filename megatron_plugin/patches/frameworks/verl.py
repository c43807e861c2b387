"""verl's Megatron engine."""

from torch import nn

from megatron_plugin.runtime.patching import Original, Patch, wrap
from te_backend.layers.owner import CoreOwner


def _clear_workspaces(original: Original, model_chunk: nn.Module) -> int:
    layers = [module for module in model_chunk.modules() if isinstance(module, CoreOwner)]
    for layer in layers:
        has_graphs = getattr(getattr(layer, "config", None), "cuda_graph_impl", "none") != "none"
        if layer.core.weight_cast and not has_graphs:
            layer.core.weight_cast.release()
    return original(model_chunk)


PATCHES = [
    Patch(
        "verl.utils.megatron_utils:_clear_te_fp8_weight_workspaces",
        wrap(_clear_workspaces),
        "the weights' FP8 copies would stay on the GPU while the model is offloaded",
    ),
]
