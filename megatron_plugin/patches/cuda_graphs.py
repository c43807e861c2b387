"""Keeps FP8 state right under Megatron's per-layer CUDA graphs (`cuda_graph_impl="local"`).

One graph serves every microbatch, so the once-a-step work stays outside it: the graph reads the
FP8 weights and the scales from fixed addresses, which are rewritten between replays.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel.random import get_all_rng_states
from megatron.core.transformer import cuda_graphs

from megatron_plugin.modules.attention import TEDotProductAttention
from megatron_plugin.patches.targets import BLOCKS
from megatron_plugin.runtime import compat
from megatron_plugin.runtime.patching import (
    Feature,
    IfMissing,
    Original,
    Patch,
    do_nothing,
    replace_with,
    wrap,
)
from te_backend import GroupedLinear, Linear
from te_backend.fp8.buffer_guard import guarded_pass, is_guarded
from te_backend.fp8.delayed import AmaxHistory
from te_backend.fp8.scale_choice import Scales
from te_backend.fp8.weight_audit import raise_if_stale
from te_backend.fp8.weight_cast import FrozenCopies, refreshed_before_replays
from te_backend.fp8.weight_state import seal
from te_backend.layers.core import LinearCore, is_training_pass
from te_backend.layers.gradients import capturing_for_ddp, placeholder_grad

if TYPE_CHECKING:
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.transformer.transformer_block import TransformerBlock

# Megatron asks TE's global state for the recipe. Ours lives in the layers.
_NO_GLOBAL_STATE = SimpleNamespace(
    get_fp8_recipe=do_nothing, set_skip_fp8_weight_update_tensor=do_nothing
)
# The modules of a layer that the graph of one of its methods does not hold.
_LEFT_OUT = {
    "_forward_attention": ("mlp.",),
    "_forward_mlp_router": ("self_attention.", "mlp.experts.", "mlp.fc2_latent_proj"),
    "_forward_mlp_postprocess": (
        *("self_attention.", "mlp.experts."),
        *("mlp.shared_experts.", "mlp.fc1_latent_proj"),
    ),
}
_frozen_copies = weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, FrozenCopies]()


def _runner_init(
    original: Original, runner: cuda_graphs._CudaGraphRunner, *args: object, **kwargs: object
) -> None:
    original(runner, *args, **kwargs)
    runner.fp8_enabled = False  # This guards Megatron's handling of TE's state, and nothing else.
    left_out = _LEFT_OUT.get(getattr(runner.func, "__name__", ""), ())
    named_modules = getattr(runner.base_module, "named_modules", tuple)  # A sampler has none.
    vars(runner)["fp8_layers"] = [
        module
        for name, module in named_modules()
        if isinstance(module, Linear | GroupedLinear)
        and module.core.weight_cast
        and not name.startswith(left_out)
    ]
    vars(runner)["attention_layers"] = [
        module
        for _, module in named_modules()
        if isinstance(module, TEDotProductAttention) and module.return_max_logit
    ]


def _fp8_layers(runner: cuda_graphs._CudaGraphRunner) -> list[Linear | GroupedLinear]:
    return vars(runner)["fp8_layers"]


def _max_logits(runner: cuda_graphs._CudaGraphRunner) -> list[torch.Tensor]:
    found = (layer.current_max_attn_logits for layer in vars(runner).get("attention_layers", ()))
    return [logits for logits in found if logits is not None]


def _replay(
    original: Original, runner: cuda_graphs._CudaGraphRunner, *args: object, **kwargs: object
) -> object:
    if not (vars(runner).get("fp8_layers") or vars(runner).get("attention_layers")):
        return original(runner, *args, **kwargs)
    trains = is_training_pass(getattr(runner.base_module, "training", False))
    outdated: list[AmaxHistory] = []  # of inputs, whose step has ended
    refreshed: list[torch.Tensor] = []
    for layer in _fp8_layers(runner):
        core, is_grouped = layer.core, isinstance(layer, GroupedLinear)
        weights = layer._weights() if isinstance(layer, GroupedLinear) else [layer.weight]
        core.refresh_recipe()
        assert core.weight_cast is not None
        if not trains:
            core.weight_cast.invalidate()
        if core.caches_weight:
            core.weight_cast.refresh(weights if is_grouped else weights[0], trains)
            if not is_guarded(weights[0]):
                refreshed += [weight for weight in weights if weight.requires_grad]
        if not trains:  # weights that were swapped in for it may be swapped out again
            core.weight_cast.invalidate()
        for history in core.histories:
            history.wait_for_amax()
            history.is_reduced &= not trains
        # A graph for generation holds its own choice of scales.
        if core.histories and runner.grad_enabled and _takes_next_scales(core, weights, trains):
            outdated.append(core.histories[0])
    if torch.is_grad_enabled() and trains:
        outputs = original(runner, *args, **kwargs)
        seal(refreshed)  # Megatron has compared their addresses, which would pass for a write.
        return outputs
    # Evaluation replays the training graph, whose kernels record amax and the largest logits,
    # and read this step's scales.
    recorded = [
        history.recorded for layer in _fp8_layers(runner) for history in layer.core.histories
    ]
    recorded += _max_logits(runner)
    with _restored_after([*recorded, *(history.expected for history in outdated)]):
        for history in outdated:
            history.expected.copy_(history.next_expected(history.recorded))
        return original(runner, *args, **kwargs)


def _takes_next_scales(core: LinearCore, weights: Sequence[torch.Tensor], trains: bool) -> bool:
    """Whether this is scoring between two steps. It also tells the layer of a training pass."""
    ranks_agree = core.gathered_shards == 1 or core.histories[0].is_reduced
    choice = core.scale_choice
    scales = choice.of_pass(weights, trains=trains, may_watch=False, ranks_agree=ranks_agree)
    return scales is Scales.NEXT and not trains


@contextlib.contextmanager
def _restored_after(vectors: list[torch.Tensor]) -> Iterator[None]:
    before = torch.cat(vectors) if vectors else None
    try:
        yield
    finally:
        if before is not None:
            torch._foreach_copy_(vectors, before.split([len(vector) for vector in vectors]))


def _create_cudagraphs(original: Original) -> object:
    """Megatron captures after the first step, and warms up on made-up data."""
    records = cuda_graphs._CudagraphGlobalRecord
    layers = [layer for runner, *_ in records.cudagraph_record for layer in _fp8_layers(runner)]
    pools = {h.pool: None for layer in layers for h in layer.core.histories if h.pool is not None}
    # Taking in the step's amax now, not at the next one, keeps the measuring pass out of the graph.
    for pool in pools:
        pool.update()
    for layer in layers:  # The step has ended, but the graphs stand for the passes of later ones.
        layer.core.scale_choice.begin_step()
    rewinds = _same_random_numbers_after() if records.cudagraph_record else contextlib.nullcontext()
    logits = [one for runner, *_ in records.cudagraph_record for one in _max_logits(runner)]
    with (
        rewinds,
        _restored_after(logits),
        guarded_pass(),
        capturing_for_ddp(),
        refreshed_before_replays({}),  # `_replay` refreshes all copies, so none need be noted.
    ):
        result = original()
    for pool in pools:
        pool.recorded.zero_()
    return result


@contextlib.contextmanager
def _same_random_numbers_after() -> Iterator[None]:
    generators = [torch.cuda.default_generators[torch.cuda.current_device()]]
    generators += get_all_rng_states().values()
    offsets = [generator.get_offset() for generator in generators]
    yield
    for generator, offset in zip(generators, offsets, strict=True):
        generator.set_offset(offset)


def _whole_iteration(
    original: Original, wrapper: "FullCudaGraphWrapper", *args: object, **kwargs: object
) -> object:
    """The graph casts the weights that it trains. A frozen one is cast here, if it has changed."""
    stage = "validation" if kwargs.get("forward_only") else "training"
    graph = wrapper.cuda_graph[stage]
    copies: FrozenCopies = {} if graph is None else _frozen_copies.get(graph, {})
    for weight_cast, weight in copies.items():
        weight_cast.invalidate()
        weight_cast.refresh(weight, trains=stage == "training")
    with refreshed_before_replays(copies):
        result = original(wrapper, *args, **kwargs)
    if (graph := wrapper.cuda_graph[stage]) is not None:
        _frozen_copies[graph] = copies
    raise_if_stale()
    return result


def _create_bwd_graph(original: Original, runner: cuda_graphs._CudaGraphRunner) -> None:
    """Each replay hands autograd a clone of every weight gradient that the graph has made."""
    original(runner)
    grads, first = list(runner.static_grad_inputs), runner.num_dgrads
    for place, parameter in enumerate(runner.params_to_backprop, first):
        if grads[place] is None:  # The graph adds it into `main_grad`.
            grads[place] = SimpleNamespace(clone=partial(placeholder_grad, parameter))
    runner.static_grad_inputs = tuple(grads)


def _ddp_init(
    original: Original, ddp: DistributedDataParallel, *args: object, **kwargs: object
) -> None:
    """Autograd ties a backward pass to the stream on which DDP was built. Where every gradient goes
    into `main_grad`, nothing draws that stream into a capture, so the capture must run on it."""
    original(ddp, *args, **kwargs)
    if compat.cuda_graph_impl(ddp.config) == "local":
        stream = torch.cuda.current_stream()
        if stream != torch.cuda.default_stream():
            torch.cuda.graph.default_capture_stream = stream


def _block_forward(
    original: Original, block: "TransformerBlock", *args: object, **kwargs: object
) -> object:
    """Graphs that were given one tensor share a buffer for it, which no backward pass may cross."""
    angles = kwargs.get("rotary_pos_emb")
    is_constant = isinstance(angles, torch.Tensor) and not angles.requires_grad
    if is_constant and block.training and block.config.cuda_graph_impl == "local":
        kwargs["rotary_pos_emb"] = cast(torch.Tensor, angles).detach()
    return original(block, *args, **kwargs)


def _initialize_rng_tracker(
    original: Original,
    use_te_rng_tracker: bool = False,
    inference_rng_tracker: bool = False,
    use_cudagraphable_rng: bool = False,
    *args: object,
    **kwargs: object,
) -> None:
    """Only graphs get the graph-safe form, whose live generators recompute would not rewind."""
    is_graph_safe = use_cudagraphable_rng and torch.cuda.is_available()
    original(False, inference_rng_tracker, is_graph_safe, *args, **kwargs)


_GRAPHS = "core.transformer.cuda_graphs"
_TE_STATE = "under FP8, per-layer CUDA graphs reach for TE's global state"

FEATURE = Feature(
    "CUDA graphs",
    [
        Patch(
            "core.tensor_parallel.random:initialize_rng_tracker",
            wrap(_initialize_rng_tracker),
            "Megatron's own tracker serves in place of TE's",
            everywhere=True,
        ),
        Patch(
            f"{_GRAPHS}:FP8GlobalStateManager",
            replace_with(_NO_GLOBAL_STATE),
            _TE_STATE,
            if_missing=IfMissing.DEFINE,
        ),
        Patch(
            f"{_GRAPHS}:_set_skip_fp8_weight_update_tensor",
            replace_with(do_nothing),
            _TE_STATE,
            if_missing=IfMissing.SKIP,
        ),
        Patch(f"{_GRAPHS}:_CudaGraphRunner.__init__", wrap(_runner_init), _TE_STATE),
        Patch(
            f"{_GRAPHS}:_CudaGraphRunner.replay_graph_capture",
            wrap(_replay),
            "weights are cast once a step, outside the graph",
        ),
        Patch(
            f"{_GRAPHS}:_CudaGraphRunner.create_bwd_graph",
            wrap(_create_bwd_graph),
            "it expects a gradient for every weight",
            when=compat.source_has(f"{_GRAPHS}:_CudagraphReplayNode.backward", "g.clone() for g"),
        ),
        Patch(
            "core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
            wrap(_ddp_init),
            "graphs would be captured on another stream than DDP's",
            when=torch.cuda.is_available()
            and not compat.source_has(
                f"{_GRAPHS}:_CudaGraphRunner.create_bwd_graph", "global_capture_stream"
            ),
        ),
        *(
            Patch(
                f"{block}.forward",
                wrap(_block_forward),
                "a pipeline's microbatches share their cached RoPE angles, which stops the capture",
            )
            for block in BLOCKS
        ),
        Patch(
            "core.full_cuda_graph:FullCudaGraphWrapper.__call__",
            wrap(_whole_iteration),
            "every replay would cast the frozen weights",
        ),
        Patch(
            f"{_GRAPHS}:create_cudagraphs",
            wrap(_create_cudagraphs),
            "warming up must not enter the amax history",
            everywhere=True,
        ),
    ],
    is_configured=lambda config: config.cuda_graph_impl != "none",
)
