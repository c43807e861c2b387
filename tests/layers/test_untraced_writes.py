"""A write that leaves no trace in torch never gives a stale result in silence."""

import ctypes

import pytest
import torch
from support.numerics import RECIPES

from te_backend import GroupedLinear, Linear, TensorwiseScaling, begin_step
from te_backend.fp8 import weight_audit
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_cast import Fp8ParameterCast
from te_backend.fp8.weight_store import WeightStore
from te_backend.layers.owner import announce_step, end_step
from te_backend.ops.fingerprint import Fingerprint

MESSAGE = "increment_version"
WIDE = 1040  # Weights this large are compared by samples.
grouped_or_not = pytest.mark.parametrize("grouped", [False, True])


def build(device, grouped=False, recipe=None, size=32):
    """A layer, and a function that runs it on a fixed input."""
    settings = dict(bias=False, recipe=recipe or TensorwiseScaling(), deterministic=True)
    layer = GroupedLinear(2, size, size, **settings) if grouped else Linear(size, size, **settings)
    x = torch.randn(16, size, device=device, requires_grad=True)
    return layer.to(device), lambda: layer(x, [9, 7]) if grouped else layer(x)


def negation_of(weight, part=slice(None)):
    """A function that negates a part of the flat weight: a graph's replay, or a raw pointer."""
    if weight.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            weight.detach().view(-1)[part].neg_()
        return graph.replay
    memory = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    return torch.frombuffer(memory, dtype=torch.float32)[part].neg_


def last_weight(layer):
    return [*layer.parameters()][-1]


@grouped_or_not
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_the_backward_pass_raises_and_a_retry_is_right(device, grouped, recipe):
    layer, run = build(device, grouped, recipe)
    negations = [*map(negation_of, layer.parameters())]
    begin_step(layer)
    (before := run()).sum().backward()
    for negate in negations:
        negate()
    with pytest.raises(RuntimeError, match=MESSAGE):
        run().sum().backward()
    (after := run()).sum().backward()
    assert torch.equal(after, -before)


@grouped_or_not
def test_raising_the_version_gives_the_new_weights_result(device, grouped):
    layer, run = build(device, grouped)
    negations = [*map(negation_of, layer.parameters())]
    begin_step(layer)
    before = run()
    for negate in negations:
        negate()
    torch.autograd.graph.increment_version([*layer.parameters()])
    (after := run()).sum().backward()
    assert torch.equal(after, -before)


@pytest.mark.parametrize("microbatches", [None, 3], ids=["own loop", "schedule"])
def test_one_element_of_a_large_weight_is_found_within_the_step(device, microbatches):
    layer, run = build(device, size=WIDE)
    negate = negation_of(layer.weight, slice(-5, -4))
    announce_step(layer, False, microbatches)
    run().sum().backward()
    negate()
    with pytest.raises(RuntimeError, match=MESSAGE):
        for _ in range(2 if microbatches else 1):
            run().sum().backward()


@grouped_or_not
def test_a_swap_for_one_microbatch_is_found(device, grouped):
    layer, run = build(device, grouped, size=WIDE)
    negate = negation_of(last_weight(layer))
    announce_step(layer, False, microbatches=3)
    with pytest.raises(RuntimeError, match=MESSAGE):
        for _ in range(3):
            run().sum().backward()
            negate()
        end_step([layer])


@pytest.mark.parametrize("passes", [(1, 1, 1), (3, 3), (1, 1, 3), (3, 1, 2)], ids=str)
def test_an_update_between_steps_is_no_fault(device, passes):
    layer, run = build(device)
    negate, wanted = negation_of(layer.weight), run().detach()
    for count in passes:
        begin_step(layer)
        for _ in range(count):
            (output := run()).sum().backward()
            assert torch.equal(output, wanted)
        negate(), wanted.neg_()


def test_a_step_reads_whole_weights_twice_at_most(device, monkeypatch):
    layer, run = build(device, size=WIDE)
    reads, compare = [], Fingerprint.compare

    def take(*args):
        reads.append("take")
        return Fingerprint(*args)

    def note(fingerprint, tensors, report, sample, spoilt):
        reads.append(sample[1])
        compare(fingerprint, tensors, report, sample, spoilt)

    take.can_be_taken = Fingerprint.can_be_taken
    monkeypatch.setattr(weight_audit, "Fingerprint", take)
    monkeypatch.setattr(Fingerprint, "compare", note)
    for microbatches in (4, 1, 1, 1):
        announce_step(layer, False, microbatches)
        for _ in range(microbatches):
            run().sum().backward()
        end_step([layer])
    assert reads == ["take", 251, 251, 1, "take"]


@grouped_or_not
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_frozen_layer_scores_nan_and_then_says_why(device, grouped, recipe):
    layer, run = build(device, grouped, recipe)
    negations = [*map(negation_of, layer.requires_grad_(False).parameters())]
    with torch.no_grad():
        before = run()
        for negate in negations:
            negate()
        assert run().isnan().all()
        with pytest.raises(RuntimeError, match=MESSAGE):
            run()
        assert torch.equal(run(), -before)


def test_one_element_of_a_large_frozen_weight_is_found_at_once(device):
    layer, run = build(device, size=WIDE)
    negate = negation_of(layer.requires_grad_(False).weight, slice(-5, -4))
    with torch.inference_mode():
        run(), negate()
        assert run().isnan().all()
        with pytest.raises(RuntimeError, match=MESSAGE):
            run()


@pytest.mark.parametrize("learner", ["layer", "head"])
def test_no_update_follows_though_the_input_needs_no_gradient(device, learner):
    layer, _ = build(device)
    head, x = torch.nn.Linear(32, 1, device=device), torch.randn(16, 32, device=device)
    negate = negation_of(layer.requires_grad_(learner == "layer").weight)
    optimizer, before = torch.optim.SGD(head.parameters(), lr=1), head.weight.clone()
    begin_step(layer)
    head(layer(x)).sum().backward()
    negate()
    with pytest.raises(RuntimeError, match=MESSAGE):
        head(layer(x)).sum().backward()
        assert learner == "head"
        optimizer.step()
    assert torch.equal(head.weight, before)


def with_fp8_parameter(layer, learns):
    layer.weight = torch.nn.Parameter(Fp8Parameter(WeightStore(layer.weight, False)), learns)
    layer.core.weight_cast = Fp8ParameterCast(layer.core.weight_cast)
    return layer.weight.store.bytes.data


def test_raising_a_frozen_fp8_parameters_version_is_enough(device):
    layer, run = build(device)
    memory = with_fp8_parameter(layer, learns=False)
    (before := run()).sum().backward()
    memory.bitwise_xor_(128)
    torch.autograd.graph.increment_version(layer.weight)
    (after := run()).sum().backward()
    assert torch.equal(after, -before)


def test_a_pipelines_last_pass_compares_all_of_an_fp8_parameter(device):
    layer, run = build(device, size=2 * WIDE)
    memory = with_fp8_parameter(layer, learns=True)
    announce_step(layer, False, microbatches=3)
    run(), run().sum().backward()
    memory[-1, -1] ^= 128
    with pytest.raises(RuntimeError, match=MESSAGE):
        run().sum().backward()


def test_a_frozen_layer_in_training_raises_in_backward(device):
    layer, run = build(device)
    negate = negation_of(layer.requires_grad_(False).weight)
    run().sum().backward()
    negate()
    with pytest.raises(RuntimeError, match=MESSAGE):
        run().sum().backward()


@pytest.mark.gpu
@grouped_or_not
def test_a_graph_of_one_microbatch_casts_for_itself(grouped):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        layer, run = build("cuda", grouped)
        begin_step(layer)
        before = run().detach()
        graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(3)], []
        for graph in graphs:
            with torch.cuda.graph(graph, stream=stream):
                if graph is graphs[1]:
                    begin_step(layer)
                outputs.append(run())
        for graph, output in zip(graphs[::-1], outputs[::-1], strict=True):
            for weight in layer.parameters():
                weight.detach().neg_()
            graph.replay()
            assert torch.equal(output, before.neg_())
