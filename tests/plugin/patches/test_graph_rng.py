"""A job that asks for TE's RNG tracker, and for nothing else, can build CUDA graphs."""

from unittest import mock

import pytest
import torch
from support.models import make_config, start_megatron
from support.ranks import run_ranks


def tes_tracker():
    from megatron.core.tensor_parallel import random

    random.model_parallel_cuda_manual_seed(1, te_rng_tracker=True, force_reset_rng=True)
    return random.get_cuda_rng_tracker()


def build_graphs(kind):
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.transformer.cuda_graphs import CudaGraphManager

    if kind == "local":
        config = make_config()
        config.cuda_graph_impl = "local"
        return CudaGraphManager(config)
    return FullCudaGraphWrapper(print)


@pytest.mark.every_release
@pytest.mark.parametrize("kind", ["local", "full_iteration"])
def test_graphs_get_a_generator_for_each_state(megatron, monkeypatch, kind):
    """The CPU's generator has no graph-safe form, so a pair stands for that."""
    from megatron.core.tensor_parallel import random

    from megatron_plugin.patches import graph_rng

    monkeypatch.setattr(random, "_CUDA_RNG_STATE_TRACKER", random.get_cuda_rng_tracker())
    monkeypatch.setattr(random, "convert_cuda_rng_state", lambda x, to_graphable: (x, to_graphable))
    monkeypatch.setattr(graph_rng, "torch", mock.Mock(**{"cuda.is_available": lambda: True}))
    tracker = tes_tracker()
    before = tracker.get_states()
    with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
        build_graphs(kind)
        build_graphs(kind)
    assert tracker.use_cudagraphable_rng
    assert before and random.get_all_rng_states() == {name: (x, True) for name, x in before.items()}


def draws(kind):
    start_megatron()
    tracker, found = tes_tracker(), []
    for step in range(3):
        if kind and step == 1:
            build_graphs(kind)
        with tracker.fork():
            found.append(torch.rand(8, device="cuda"))
        found.append(torch.rand(8, device="cuda"))
    return torch.stack(found).cpu(), tracker.use_cudagraphable_rng


def plain_and_graph_safe():
    return [draws(kind) for kind in (None, "local", "full_iteration")]


@pytest.mark.gpu
def test_the_random_numbers_go_on_as_they_would_have():
    (expected, _), *others = run_ranks(1, plain_and_graph_safe)[0]
    for found, is_graph_safe in others:
        assert is_graph_safe and torch.equal(found, expected)
