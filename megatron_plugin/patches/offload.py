"""Activation offload. One offload of ours serves both of Megatron's kinds."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

import torch
from megatron.core.pipeline_parallel.utils import ScheduleNode
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from megatron_plugin.config import options
from megatron_plugin.config.validation import offloads
from megatron_plugin.modules.offload import BlockOffload
from megatron_plugin.patches.targets import BLOCKS, LAYER_PLAN
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.compat import innermost
from megatron_plugin.runtime.log import notice
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Original,
    Patch,
    do_nothing,
    replace_with,
    wrap,
)
from te_backend.offload.forward_pass import ForwardPass
from te_backend.offload.pool import PoolFull

if TYPE_CHECKING:
    from megatron.core.models.common.model_chunk_schedule_plan import (
        ModelChunkState,
        TransformerLayerSchedulePlan,
    )

_CAN_LET_GO_OF_INPUTS = not compat.schedule_empties_inputs()


def _set_is_first_microbatch(original: Original, model: MegatronModule) -> None:
    original(model)
    for name in ("encoder", "decoder"):
        if offload := getattr(getattr(innermost(model), name, None), "activation_offload", None):
            offload.begin_step()


def _block_init(
    original: Original, block: TransformerBlock, *args: object, **kwargs: object
) -> None:
    original(block, *args, **kwargs)
    config, vars(block)["activation_offload"] = block.config, None
    config._cpu_offloading_context = None  # Megatron's own linear layers would look into it.
    if not offloads(config) or getattr(block, "is_mtp_layer", False):
        return
    asks_for_none = not (config.cpu_offloading_num_layers or options.selected().offload_auto)
    if config.cpu_offloading and (asks_for_none or not config.cpu_offloading_activations):
        notice("cpu_offloading moves nothing: set cpu_offloading_num_layers and _activations")
    elif len(block.layers):
        vars(block)["activation_offload"] = BlockOffload(block)


def _block_forward(
    original: Original, block: TransformerBlock, *args: object, **kwargs: object
) -> object:
    offload = getattr(block, "activation_offload", None)
    if offload is None or not torch.is_grad_enabled():
        return original(block, *args, **kwargs)
    with _naming_the_limit(), offload.forward_pass():
        return original(block, *args, **kwargs)


def _layer_plan_init(
    original: Original,
    plan: "TransformerLayerSchedulePlan",
    layer: object,
    event: object,
    chunk_state: "ModelChunkState",
    *args: object,
    **kwargs: object,
) -> None:
    """Only the nodes on the compute stream offload, so memory is freed on the stream that waited
    for its copy."""
    original(plan, layer, event, chunk_state, *args, **kwargs)
    offload = getattr(vars(chunk_state)["model"].decoder, "activation_offload", None)
    if offload is None or (index := offload.index_of(layer)) is None:
        return
    passes = vars(chunk_state).setdefault("offload_passes", [])
    nodes = [
        node
        for name, node in vars(plan).items()
        if isinstance(node, ScheduleNode) and name not in ("moe_dispatch", "moe_combine")
    ]
    for node in nodes:
        piece = offload.piece(passes, index, node is nodes[0], node is nodes[-1])
        node.forward_func = partial(_run_piece, [piece], node.forward_func)
        node.free_input |= _CAN_LET_GO_OF_INPUTS  # or the node would hold what autograd has saved


def _run_piece(
    unused: list[AbstractContextManager[None]], forward: Original, *inputs: object
) -> object:
    """A second call recomputes, and backward follows it at once."""
    with _naming_the_limit(), unused.pop() if unused else contextlib.nullcontext():
        return forward(*inputs)


@contextlib.contextmanager
def _naming_the_limit() -> Iterator[None]:
    try:
        yield
    except PoolFull as error:
        error.add_note(
            "Set the option offload_pinned_gib, or fine_grained_offloading_buffer_size_gib."
        )
        raise


def _without_our_hooks(original: Original, manager: object, module: torch.nn.Module) -> None:
    """They mark where a layer and its experts begin, and both of those are called eagerly."""
    hooks = module._forward_pre_hooks
    if not hooks:
        return
    vars(module)["_forward_pre_hooks"] = {
        key: hook for key, hook in hooks.items() if not _is_our_hook(hook)
    }
    try:
        original(manager, module)
    finally:
        vars(module)["_forward_pre_hooks"] = hooks


def _is_our_hook(hook: object) -> bool:
    owner = getattr(hook.func, "__self__", None) if isinstance(hook, partial) else None
    return isinstance(owner, BlockOffload | ForwardPass)


def _no_offload_context(
    *args: object, **kwargs: object
) -> tuple[contextlib.nullcontext[None], None]:
    return contextlib.nullcontext(), None


def _interface_init(
    original: Original, interface: object, offload: bool, tensor: Tensor, name: str
) -> None:
    original(interface, offload=False, tensor=tensor, name=name)


def _group_commit(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
    return tensor


def _try_affinity(original: Original) -> None:
    try:
        original()
    except (RuntimeError, ImportError, AssertionError):
        if torch.cuda.is_available():
            notice("ranks are not bound to their GPU's cores: that needs cuda-python and pynvml")


_HOME = "core.activation_policy.offload.fine_grained_activation_offload"
if not compat.has_module(_HOME):
    _HOME = "core.pipeline_parallel.fine_grained_activation_offload"
_INTERFACE = f"{_HOME}:FineGrainedActivationOffloadingInterface"
_OURS = "our offload takes the place of TE's and of Megatron's, and serves full recompute too"

FEATURE = Feature(
    "activation offload",
    [
        *(Patch(f"{block}.__init__", wrap(_block_init), _OURS) for block in BLOCKS),
        *(Patch(f"{block}.forward", wrap(_block_forward), _OURS) for block in BLOCKS),
        Patch(
            "core.transformer.module:MegatronModule.set_is_first_microbatch",
            wrap(_set_is_first_microbatch),
            "the offload reports on a whole step",
        ),
        Patch(
            "core.transformer.transformer_block:get_cpu_offload_context",
            replace_with(_no_offload_context),
            _OURS,
        ),
        Patch(
            "core.transformer.cuda_graphs:CudaGraphManager.call_ddp_preforward_hook",
            wrap(_without_our_hooks),
            "it allows only DDP's hooks on a layer that has graphs",
            if_missing=IfMissing.SKIP,
        ),
        Patch(f"{_INTERFACE}.__init__", wrap(_interface_init), _OURS),
        *(
            Patch(f"{_INTERFACE}.{name}", replace_with(do_nothing), _OURS)
            for name in ("init_chunk_handler", "reset")
        ),
        *(
            Patch(f"{_INTERFACE}.{name}", replace_with(value), _OURS, if_missing=IfMissing.SKIP)
            for name, value in {
                "group_commit": _group_commit,
                "mark_not_offload": do_nothing,
                "mark_not_offloadable": do_nothing,
            }.items()
        ),
        Patch(
            "core.pipeline_parallel.utils:set_ideal_affinity_for_current_gpu",
            wrap(_try_affinity),
            "fine-grained offload would fail for want of two packages that only TE's images bring",
            if_missing=IfMissing.SKIP,
        ),
    ],
    is_configured=offloads,
)

OVERLAP_FEATURE = Feature(
    "activation offload with overlap_moe_expert_parallel_comm",
    [
        Patch(
            f"{LAYER_PLAN}.__init__",
            wrap(_layer_plan_init),
            "that schedule calls the layers' parts, and never the block",
        )
    ],
    is_configured=lambda config: config.overlap_moe_expert_parallel_comm and offloads(config),
)
