"""Keeps FP8 state right under Megatron's per-layer CUDA graphs (`cuda_graph_impl="local"`).

One graph serves every microbatch, so the once-a-step work stays outside it: the graph reads the
FP8 weights and the scales from fixed addresses, which are rewritten between replays.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel.random import get_all_rng_states

from te_backend import GroupedLinear, Linear
from te_backend.layers.core import is_training_pass
from te_backend.layers.gradients import capturing_for_ddp

# Megatron asks TE's global state for the recipe. Ours lives in the layers.
no_global_state = SimpleNamespace(get_fp8_recipe=lambda: None)


def build_runner(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    original(runner, *args, **kwargs)
    runner.fp8_enabled = False  # guards Megatron's handling of TE's state, and nothing else
    runner.fp8_layers = [
        module
        for module in runner.base_module.modules()
        if isinstance(module, Linear | GroupedLinear) and module.core.weight_cast
    ]


def replay(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    trains = is_training_pass(runner.base_module.training)
    for layer in runner.fp8_layers:
        core = layer.core
        core.refresh_recipe()
        if not trains:
            core.weight_cast.invalidate()
        if core.caches_weight:
            core.weight_cast.refresh(
                layer._weights() if isinstance(layer, GroupedLinear) else layer.weight
            )
        if not trains:  # weights that were swapped in for it may be swapped out again
            core.weight_cast.invalidate()
        for history in core.histories:
            history.wait_for_amax()
            history.is_reduced = False
    if torch.is_grad_enabled() and trains:
        return original(runner, *args, **kwargs)
    # Evaluation replays the training graph, whose kernels record amax.
    recorded = [history.recorded for layer in runner.fp8_layers for history in layer.core.histories]
    before = torch.cat(recorded) if recorded else None
    result = original(runner, *args, **kwargs)
    if before is not None:
        torch._foreach_copy_(recorded, before.split([len(amax) for amax in recorded]))
    return result


def capture(original: Callable[[], Any]) -> Any:
    """Megatron captures after the first step, and warms up on made-up data."""
    from megatron.core.transformer.cuda_graphs import _CudagraphGlobalRecord as records

    layers = [layer for runner, *_ in records.cudagraph_record for layer in runner.fp8_layers]
    pools = {h.pool: None for layer in layers for h in layer.core.histories if h.pool is not None}
    # Taking in the step's amax now, not at the next one, keeps the measuring pass out of the graph.
    for pool in pools:
        pool.update()
    rewinds = _same_random_numbers_after() if records.cudagraph_record else contextlib.nullcontext()
    with rewinds, capturing_for_ddp():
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
