"""Evaluation sees the weights that are there, and gives what a training pass would."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from support.numerics import RECIPES

from te_backend import DelayedScaling, GroupedLinear, Linear, TensorwiseScaling, begin_step
from te_backend.fp8 import weight_snapshot

MODES = {
    "eval": (False, contextlib.nullcontext),
    "eval-no_grad": (False, torch.no_grad),
    "no_grad": (True, torch.no_grad),
    "inference_mode": (True, torch.inference_mode),
}


def build(grouped, recipe, device):
    """A layer, and a function that runs it."""
    settings = dict(bias=False, recipe=recipe, deterministic=True, device=device)
    layer = GroupedLinear(2, 32, 32, **settings) if grouped else Linear(32, 32, **settings)
    return layer, lambda layer, x: layer(x, [9, 7]) if grouped else layer(x)


def score(layer, run, x, mode="eval-no_grad"):
    training, context = MODES[mode]
    layer.train(training)
    with context():
        output = run(layer, x)
    layer.train()
    return output


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_weights_swapped_without_a_trace_are_seen(device, recipe, grouped, mode):
    (layer, run), x = build(grouped, recipe, device), torch.randn(16, 32, device=device)
    aliases = [weight.data for weight in layer.parameters()]  # as DDP's buffer is one
    begin_step(layer)
    before = run(layer, x)
    assert torch.equal(score(layer, run, x, mode), before)
    torch._foreach_mul_(aliases, -2)
    assert torch.equal(score(layer, run, x, mode), -2 * before)
    torch._foreach_mul_(aliases, 2)
    assert torch.equal(run(layer, x), -4 * before)


def writers(layer, way):
    """For each weight, a function that gives a tensor through which to write it."""
    weights = [*layer.parameters()]
    if way == "alias":
        return [lambda alias=weight.data: alias for weight in weights]
    if way == "data":
        return [lambda weight=weight: weight.data for weight in weights]
    if way == "buffer":
        buffer = torch.nn.utils.parameters_to_vector(weights).detach()
        torch.nn.utils.vector_to_parameters(buffer, weights)
        parts = buffer.split([weight.numel() for weight in weights])
        return [lambda p=p, w=w: p.view_as(w) for p, w in zip(parts, weights, strict=True)]
    return [weight.detach for weight in weights]


every_way = pytest.mark.parametrize("way", ["data", "alias", "buffer", "in-place"])


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("grouped", [False, True])
@every_way
def test_a_write_is_seen_in_the_middle_of_a_step(device, recipe, grouped, way):
    (layer, run), x = build(grouped, recipe, device), torch.randn(16, 32, device=device)
    targets = writers(layer, way)
    begin_step(layer)
    before = run(layer, x)
    torch._foreach_mul_([target() for target in targets], -2)
    assert torch.equal(run(layer, x), -2 * before)
    while targets:  # An alias may be gone before the next pass.
        targets.pop()().mul_(2)
    assert torch.equal(run(layer, x), -4 * before)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_scoring_equals_the_training_pass_and_disturbs_nothing(device, grouped, mode, algorithm):
    recipe = DelayedScaling(history_length=2, algorithm=algorithm, margin=1)
    layer, run = build(grouped, recipe, device)
    unscored = copy.deepcopy(layer)
    optimizer = torch.optim.SGD([*layer.parameters(), *unscored.parameters()], lr=0.01)
    for size in (1, 3, 0.2, 0.7, 5):
        x = size * torch.randn(16, 32, device=device)
        state = copy.deepcopy(layer.state_dict())
        scores = [score(layer, run, x, mode)]  # before the step is announced
        score(layer, run, 100 * x, mode)
        assert all(map(torch.equal, state.values(), layer.state_dict().values()))
        begin_step(layer), begin_step(unscored)
        scores.append(score(layer, run, x, mode))
        output, plain = run(layer, x), run(unscored, x)
        scores.append(score(layer, run, x, mode))
        assert all(torch.equal(output, other) for other in (*scores, plain))
        optimizer.zero_grad()
        (output.square().mean() + plain.square().mean()).backward()
        optimizer.step()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("way", ["alias", "in-place"])
def test_a_write_that_raises_no_version_is_seen_in_the_middle_of_a_step(device, grouped, way):
    layer, run = build(grouped, TensorwiseScaling(), device)
    x, targets = torch.randn(16, 32, device=device), writers(layer, way)
    begin_step(layer)
    before = run(layer, x)
    for target in targets:
        target().data.mul_(-2)  # as a collective would
    assert torch.equal(run(layer, x), -2 * before)


def test_a_resumed_layer_scores_as_it_will_train(device):
    (layer, run), (resumed, _) = (build(False, DelayedScaling(), device) for _ in range(2))
    x = torch.randn(16, 32, device=device)
    for size in (3, 7):
        begin_step(layer)
        layer(size * x)
    resumed.load_state_dict(layer.state_dict())
    scored = score(resumed, run, x)
    begin_step(resumed)
    assert torch.equal(resumed(x), scored)


@pytest.mark.parametrize("lapse", ["unannounced", "eval"])
def test_a_history_that_training_no_longer_feeds_is_not_used(device, lapse):
    (layer, run), x = build(False, DelayedScaling(), device), torch.randn(16, 32, device=device)
    current, _ = build(False, TensorwiseScaling(), device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for step in range(3):
        if step < 2 or lapse == "eval":
            begin_step(layer)
        layer.train(step < 2 or lapse != "eval")(x).sum().backward()
        optimizer.step()
    current.load_state_dict(layer.state_dict())
    assert torch.equal(score(layer, run, 100 * x), current(100 * x))


def by_hand(layer):
    with torch.no_grad():
        for weight in layer.parameters():
            weight -= 0.01 * weight.grad


def another_optimizer_steps():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("update", ["optimizer", "by-hand"])
@pytest.mark.parametrize("then", ["announced", "unannounced", "announced-before-another-step"])
def test_scoring_equals_training_however_the_step_ended(device, grouped, update, then):
    layer, run = build(grouped, DelayedScaling(), device)
    optimizer, x = torch.optim.SGD(layer.parameters(), lr=0.01), torch.randn(16, 32, device=device)
    for size in (1, 2.3, 3.7):
        begin_step(layer)
        run(layer, size * x).square().mean().backward()
        by_hand(layer) if update == "by-hand" else optimizer.step()
        optimizer.zero_grad()
    scored = score(layer, run, 3 * x)
    if then != "unannounced":
        begin_step(layer)
    if then == "announced-before-another-step":
        another_optimizer_steps()
        assert torch.equal(score(layer, run, 3 * x), scored)
    for _ in range(2):
        assert torch.equal(run(layer, 3 * x), scored)
        assert torch.equal(score(layer, run, 3 * x), scored)


def test_a_loaded_history_is_dropped_when_nobody_announces_steps(device):
    layer, resumed = (build(False, DelayedScaling(), device)[0] for _ in range(2))
    current, x = build(False, TensorwiseScaling(), device)[0], torch.randn(16, 32, device=device)
    begin_step(layer)
    layer(x)
    resumed.load_state_dict(layer.state_dict())
    resumed(x).sum().backward()
    resumed.weight.data.sub_(0.01 * resumed.weight.grad)
    current.load_state_dict(resumed.state_dict())
    assert torch.equal(resumed(100 * x), current(100 * x))


@pytest.mark.parametrize("kind", ["frozen", "unchanged", "autocast"])
@pytest.mark.parametrize("announced", [False, True])
@every_way
def test_an_update_of_any_layer_ends_the_step_of_all(device, kind, announced, way):
    first, last = (build(False, DelayedScaling(), device)[0] for _ in range(2))
    model = torch.nn.Sequential(first.requires_grad_(kind != "frozen"), last)
    [target] = writers(last, way)

    def run(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=kind == "autocast"):
            return model(x)

    for size in (1, 2.3, 3.7):
        begin_step(model)
        run(model, size * torch.randn(16, 32, device=device)).square().mean().backward()
        target().sub_(last.weight.grad, alpha=0.01)
    x, unscored = 5 * torch.randn(16, 32, device=device), copy.deepcopy(model)
    scored = score(model, run, x)
    if announced:
        begin_step(model)
    begin_step(unscored)
    assert torch.equal(run(model, x), scored) and torch.equal(run(unscored, x), scored)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("caches", [False, True])
@every_way
def test_an_update_by_hand_ends_the_step_and_a_read_does_not(device, grouped, caches, way):
    layer, run = build(grouped, DelayedScaling(history_length=2), device)
    layer.core.caches_weight = caches
    *_, (weight, writer) = zip(layer.parameters(), writers(layer, way), strict=True)
    for size in (1, 3, 0.2, 7):
        x = size * torch.randn(16, 32, device=device)
        scored = score(layer, run, x)
        begin_step(layer)
        output = run(layer, x)
        assert torch.equal(output, scored)
        output.square().mean().backward()
        assert all(weight.data.norm() for weight in layer.parameters())
        assert torch.equal(score(layer, run, x), output) and torch.equal(run(layer, x), output)
        writer().sub_(weight.grad, alpha=0.01)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("update", ["optimizer", "by-hand"])
@every_way
def test_scoring_other_weights_between_microbatches_disturbs_nothing(device, grouped, update, way):
    layer, run = build(grouped, DelayedScaling(), device)
    unscored = copy.deepcopy(layer)
    optimizer = torch.optim.SGD([*layer.parameters(), *unscored.parameters()], lr=0.01)
    targets = writers(layer, way)
    for step in range(4):
        begin_step(layer), begin_step(unscored)
        for size in (1, 0.5, 2 + step):
            x = size * torch.randn(16, 32, device=device)
            for factor in (0.5, 2):  # The second puts the weights back.
                for target in targets:
                    target().mul_(factor)
                score(layer, run, x)
            outputs = run(layer, x), run(unscored, x)
            assert torch.equal(*outputs)
            sum(output.square().mean() for output in outputs).backward()
        optimizer.step() if update == "optimizer" else (by_hand(layer), by_hand(unscored))
        optimizer.zero_grad()
    assert all(map(torch.equal, layer.state_dict().values(), unscored.state_dict().values()))


@pytest.mark.parametrize("case", ["captured", "frozen-for-scoring"])
def test_an_update_by_hand_is_seen_all_the_same(device, case):
    layer, run = build(False, DelayedScaling(), device)
    for size in (1, 3, 7):
        x = size * torch.randn(16, 32, device=device)
        scored = score(layer.requires_grad_(case != "frozen-for-scoring"), run, x)
        begin_step(layer.requires_grad_())
        with mock.patch.object(weight_snapshot, "is_capturing", lambda _: case == "captured"):
            output = layer(x)
        assert torch.equal(output, scored)
        output.square().mean().backward()
        by_hand(layer)


def test_a_loop_with_an_optimizer_reads_its_weights_in_the_first_step_alone(device):
    layer, x = build(False, DelayedScaling(), device)[0], torch.randn(16, 32, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with mock.patch.object(weight_snapshot, "checksums", wraps=weight_snapshot.checksums) as read:
        for _ in range(3):
            begin_step(layer)
            layer(x).sum().backward()
            layer(x).sum().backward()
            optimizer.step()
            layer.eval()(x), layer.train()
    assert read.call_count == 1


@pytest.mark.parametrize("grouped", [False, True])
def test_no_cast_is_reused_between_an_optimizers_step_and_the_next_step(device, grouped):
    (layer, run), x = (
        build(grouped, TensorwiseScaling(), device),
        torch.randn(16, 32, device=device),
    )
    aliases = [weight.data for weight in layer.parameters()]
    begin_step(layer)
    another_optimizer_steps()
    before = run(layer, x)
    torch._foreach_mul_(aliases, -2)
    assert torch.equal(run(layer, x), -2 * before)
