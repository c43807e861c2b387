"""verl's Megatron engine."""

from torch import Tensor, nn

from megatron_plugin.runtime.patching import Original, Patch, wrap
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.layers.owner import CoreOwner


def _clear_workspaces(original: Original, model_chunk: nn.Module) -> int:
    layers = [module for module in model_chunk.modules() if isinstance(module, CoreOwner)]
    for layer in layers:
        has_graphs = getattr(getattr(layer, "config", None), "cuda_graph_impl", "none") != "none"
        if layer.core.weight_cast and not has_graphs:
            layer.core.weight_cast.release()
    return original(model_chunk)


def _can_free(original: Original, tensor: Tensor) -> bool:
    return not (tensor.is_cpu or isinstance(tensor, Fp8Parameter)) and original(tensor)


PATCHES = [
    Patch(
        "verl.utils.megatron_utils:_can_safely_resize_storage",
        wrap(_can_free),
        "an FP8 weight frees its own memory as it moves, and a weight on the host has not moved",
    ),
    Patch(
        "verl.utils.megatron_utils:_clear_te_fp8_weight_workspaces",
        wrap(_clear_workspaces),
        "the weights' FP8 copies would stay on the GPU while the model is offloaded",
    ),
]
