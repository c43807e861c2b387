"""Gives CUDA graphs the generators that they need, in a job that has asked for TE's RNG tracker.

TE's tracker is always safe in graphs, so such a job need not ask for `use_cudagraphable_rng`.
"""

import torch
from megatron.core.tensor_parallel import random

from megatron_plugin.runtime.patching import Feature, Original, Patch, wrap


def make_graph_safe(tracker: random.CudaRNGStatesTracker) -> None:
    """Each of its streams goes on where it is."""
    if not (tracker.use_cudagraphable_rng or tracker.is_inference_rng_tracker):
        for name, state in tracker.get_states().items():
            tracker.states_[name] = random.convert_cuda_rng_state(state, to_graphable=True)
        tracker.use_cudagraphable_rng = True


def _init(original: Original, *args: object, **kwargs: object) -> None:
    if torch.cuda.is_available():
        make_graph_safe(random.get_cuda_rng_tracker())
    original(*args, **kwargs)


FEATURE = Feature(
    "random numbers in CUDA graphs",
    [
        Patch(f"{graphs}.__init__", wrap(_init), "a graph cannot use a plain tracker's states")
        for graphs in (
            "core.transformer.cuda_graphs:CudaGraphManager",
            "core.full_cuda_graph:FullCudaGraphWrapper",
        )
    ],
    is_configured=lambda config: config.cuda_graph_impl != "none",
)
