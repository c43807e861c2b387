"""What a layer remembers between calls: its FP8 weights and its amax histories."""

import copy
import gc
import io
import math
import pickle

import pytest
import torch
from support.numerics import FP8_BACKWARD, FP8_FORWARD, RECIPES, error, with_grads
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_backend import (
    DelayedScaling,
    GroupedLinear,
    Linear,
    NormLinear,
    TensorwiseScaling,
    begin_step,
)
from te_backend.fp8 import buffer_guard, delayed, weight_cast
from te_backend.optimizer import FusedAdam

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def count_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def two_layers(recipe, device):
    settings = dict(recipe=recipe, deterministic=True, device=device)
    return nn.Sequential(NormLinear(64, 96, **settings), nn.ReLU(), Linear(96, 64, **settings))


def train_step(model, x, run=None):
    begin_step(model)
    model.zero_grad()
    outputs = [(run or model)(part.clone().requires_grad_()) for part in x.chunk(2)]
    for output in outputs:  # both forward passes come before either backward pass
        output.square().mean().backward()
    for parameter in model.parameters():
        parameter.data.sub_(parameter.grad)
    return torch.cat(outputs)


def forward_error(layer, x):
    return error(layer(x), x.double() @ layer.weight.double().t())


@every_recipe
def test_weights_are_cast_once_a_step(device, recipe, monkeypatch):
    casts = count_calls(monkeypatch, weight_cast, "cast")
    layer = Linear(64, 64, False, recipe=recipe, device=device)
    x = torch.randn(64, 64, device=device, requires_grad=True)
    for step in range(3):
        layer.weight.data.normal_(std=10**step)  # as an optimizer does, unseen by torch
        begin_step(layer)
        for _ in range(5):
            assert forward_error(layer, x) < FP8_FORWARD
            layer(x).sum().backward()
        assert len(casts) == step + 1


@every_recipe
@pytest.mark.parametrize("saver", ["hooks", "checkpoint"])
def test_autograds_aliases_of_a_weight_cause_no_cast(device, recipe, saver, monkeypatch):
    layer = Linear(64, 64, False, recipe=recipe, deterministic=True, device=device)
    uncached = copy.deepcopy(layer)
    uncached.core.caches_weight = False
    inputs = torch.randn(3, 64, 64, device=device)

    def run(layer, x):
        if saver == "checkpoint":
            return checkpoint(layer, x, use_reentrant=False)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return layer(x)

    def step(layer):
        begin_step(layer)
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = [run(layer, x) for x in leaves]  # all in flight, as in a pipeline
        for output in outputs:
            output.square().sum().backward()
        return [*outputs, *(x.grad for x in leaves), layer.weight.grad]

    expected = step(uncached)
    casts = count_calls(monkeypatch, weight_cast, "cast")
    assert all(map(torch.equal, step(layer), expected)) and len(casts) == 1


@every_recipe
def test_a_pickled_layer_holds_no_other_layers_weights(recipe):
    model = torch.nn.Sequential(Linear(16, 16, recipe=recipe), torch.nn.Linear(16, 2**14))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(2):
        begin_step(model)
        model(torch.randn(16, 16)).sum().backward()
        optimizer.step()
    assert len(pickle.dumps(model[0])) < model[1].weight.nbytes / 10


@every_recipe
def test_no_stale_weight_is_ever_used(device, recipe):
    layer = Linear(64, 64, False, recipe=recipe, device=device)
    x = torch.randn(64, 64, device=device)
    layer(x)
    layer.weight.data.normal_()  # nobody announces steps
    assert forward_error(layer, x) < FP8_FORWARD
    for _ in range(2):
        begin_step(layer)
        layer(x)
    layer.load_state_dict({"weight": 50 * torch.randn(64, 64)})
    assert forward_error(layer, 50 * x) < FP8_FORWARD
    layer.weight.data = torch.randn_like(layer.weight)  # as DDP does
    assert forward_error(layer, x) < FP8_FORWARD
    layer.weight.data.normal_()
    assert forward_error(layer.eval(), x) < FP8_FORWARD


@every_recipe
def test_steps_that_nobody_announces_stay_accurate(device, recipe):
    layer = Linear(64, 64, False, recipe=recipe, device=device)
    optimizer = FusedAdam(layer.parameters(), lr=0.1)
    x = torch.randn(64, 64, device=device)
    for step in range(5):
        if step < 2:
            begin_step(layer)
        elif step > 2:  # The first such step has the history of the one before, as any step does.
            x = 10 * x
        assert forward_error(layer, x) < FP8_FORWARD
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()


@pytest.mark.gpu
@every_recipe
def test_moving_to_the_cpu_frees_the_gpu(recipe):
    def used_layer():
        layer = Linear(1024, 1024, False, recipe=recipe, device="cuda", dtype=torch.bfloat16)
        for _ in range(2):
            begin_step(layer)
            layer(torch.randn(16, 1024, device="cuda").bfloat16())
        return layer

    used_layer()  # allocates cuBLASLt's workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    layer = used_layer().to("cpu")
    gc.collect()
    assert torch.cuda.memory_allocated() == before
    assert forward_error(layer, torch.randn(16, 1024).bfloat16()) < FP8_FORWARD


@pytest.mark.parametrize("zeros_first", [False, True])
def test_delayed_without_a_history_is_current_scaling(device, zeros_first):
    first = Linear(64, 64, recipe=DelayedScaling(), deterministic=True, device=device)
    second = Linear(64, 64, recipe=TensorwiseScaling(), deterministic=True, device=device)
    second.load_state_dict(first.state_dict())
    x, grad = torch.randn(2, 64, 64, device=device)
    if zeros_first:
        begin_step(first)
        with_grads(first, [0 * x], 0 * grad)
    begin_step(first)
    (output, (grad_input,), _), theirs = (with_grads(m, [x], grad * 1e-7) for m in (first, second))
    assert torch.equal(output, theirs[0]) and torch.equal(grad_input, theirs[1][0])
    assert error(grad_input, grad * 1e-7 @ first.weight) < FP8_BACKWARD


@pytest.mark.parametrize(
    ("fields", "clipped_at"),
    [
        (dict(algorithm="most_recent"), 2),
        (dict(history_length=2), 4),
        (dict(history_length=3), 8),
        (dict(algorithm="most_recent", margin=3), 16),
    ],
)
def test_delayed_scales_come_from_the_history(device, fields, clipped_at):
    layer = Linear(1, 1, False, recipe=DelayedScaling(**fields), device=device)
    nn.init.ones_(layer.weight)
    for amax in (8.0, 4.0, 2.0, 1000.0):
        begin_step(layer)
        output = layer(torch.tensor([[amax]], device=device))
    assert output.item() == pytest.approx(clipped_at, rel=1e-3)


def test_one_launch_updates_all_layers(device, monkeypatch):
    updates = count_calls(monkeypatch, delayed, "update_scales")
    begin_step(two_layers(DelayedScaling(), device).bfloat16())
    [(recorded, *_)] = updates
    assert recorded.shape == (4,) and recorded.dtype == torch.float32


@every_recipe
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("poisoned", [0, 1], ids=["input", "gradient"])
def test_a_non_finite_step_is_seen_and_then_forgotten(device, recipe, value, poisoned):
    layer = Linear(64, 64, recipe=recipe, deterministic=True, device=device)
    clean, tensors = copy.deepcopy(layer), torch.randn(2, 32, 64, device=device)

    def step(model, x, grad):
        begin_step(model)
        model.zero_grad()
        model(x).backward(grad)
        return model.weight.grad

    step(layer, *tensors), step(clean, *tensors)
    bad = tensors.clone()
    bad[poisoned, 5, 9] = value
    assert not step(layer, *bad).isfinite().all()
    assert torch.equal(step(layer, *tensors), step(clean, *tensors))


@every_recipe
@pytest.mark.parametrize("mode", ["eval", "no_grad", "inference_mode"])
def test_evaluation_leaves_training_alone(device, recipe, mode):
    plain = two_layers(recipe, device)
    evaluated = copy.deepcopy(plain)
    for x in torch.randn(4, 32, 64, device=device):
        evaluated.train(mode != "eval")
        with torch.enable_grad() if mode == "eval" else getattr(torch, mode)():
            begin_step(evaluated)
            evaluated[2](100 * torch.randn(8, 96, device=device))
        assert torch.equal(train_step(plain, x), train_step(evaluated.train(), x))


@every_recipe
@pytest.mark.parametrize("grouped", [False, True])
def test_a_layer_built_in_inference_mode_follows_its_weights(device, recipe, grouped):
    settings = dict(bias=False, recipe=recipe, device=device, dtype=torch.bfloat16)
    x = torch.randn(32, 64, device=device).bfloat16()
    with torch.inference_mode():
        layer = GroupedLinear(2, 64, 64, **settings) if grouped else Linear(64, 64, **settings)
        begin_step(layer)
        for _ in range(2):
            weights = [weight.neg_().double().t() for weight in layer.parameters()]
            expected = torch.cat([*map(torch.mm, x.double().chunk(len(weights)), weights)])
            assert error(layer(x, [16, 16]) if grouped else layer(x), expected) < FP8_FORWARD


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_changes_no_bit(device, recipe, reentrant):
    plain = two_layers(recipe, device)
    again = copy.deepcopy(plain)
    for x in torch.randn(4, 32, 64, device=device):
        output = train_step(again, x, lambda x: checkpoint(again, x, use_reentrant=reentrant))
        assert torch.equal(output, train_step(plain, x))
    assert all(map(torch.equal, plain.parameters(), again.parameters()))


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_a_state_dict_resumes_exactly_and_in_place(device, algorithm, steps):
    recipe = DelayedScaling(history_length=3, algorithm=algorithm, margin=1)
    plain, resumed = two_layers(recipe, device), two_layers(recipe, device)
    data = torch.randn(6, 32, 64, device=device)
    for x in data[:steps]:
        train_step(plain, x)
    for x in data[:2]:
        train_step(resumed, 3 * x)
    tensors = [t for h in resumed[2].core.histories for t in (h.recorded, h.expected, h.entries)]
    addresses = [tensor.data_ptr() for tensor in tensors]
    resumed.load_state_dict(plain.state_dict())
    for x in data[steps:]:
        assert torch.equal(train_step(plain, x), train_step(resumed, x))
    assert all(map(torch.equal, plain.state_dict().values(), resumed.state_dict().values()))
    tensors = [t for h in resumed[2].core.histories for t in (h.recorded, h.expected, h.entries)]
    assert [tensor.data_ptr() for tensor in tensors] == addresses


def test_a_step_that_overflowed_is_saved_and_then_forgotten(device):
    layer, resumed = (Linear(1, 1, recipe=RECIPES["delayed"], device=device) for _ in range(2))
    for amax in (2.0, math.inf):
        begin_step(layer)
        layer(torch.tensor([[amax]], device=device))
    resumed.load_state_dict(layer.state_dict())
    begin_step(resumed)
    assert resumed.state_dict()["amax_history_v1"][0].tolist() == [0, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("key", "state", "message"),
    [
        ("amax_history_v2", torch.ones(2, 5), "0.amax_history_v2 is in version 2"),
        ("amax_history_v1", torch.ones(2, 1), "0.amax_history_v1 is damaged"),
        ("amax_history_v1", None, "0.amax_history_v1 is damaged"),
    ],
)
def test_a_bad_history_leaves_the_layer_alone(key, state, message):
    model = nn.Sequential(Linear(8, 8, False, recipe=DelayedScaling()))
    with pytest.raises(ValueError, match=message):
        model.load_state_dict({"0.weight": torch.zeros(8, 8), f"0.{key}": state})
    assert model[0].weight.all()


@pytest.mark.parametrize(
    "field",
    [dict(history_length=2.5), dict(margin="1"), dict(fp8_wgrad="no"), dict(fast_backward=2)],
)
def test_a_recipe_refuses_values_of_another_type(field):
    with pytest.raises(TypeError, match=f"{next(iter(field))} is .*; set it to"):
        DelayedScaling(**field)


def move_in_buffer(layer, buffers):
    buffers[0][3] = 2 * layer.weight1.detach()
    layer.weight1.data = buffers[0][3]


WRITES = {
    "weight": lambda layer, buffers: layer.weight1.mul_(2),
    "data": lambda layer, buffers: layer.weight1.data.mul_(2),
    "buffer": lambda layer, buffers: buffers[0][1].mul_(2),
    "dropped buffer": lambda layer, buffers: buffers.pop()[1].mul_(2),
    "moved": move_in_buffer,
    "replaced": lambda layer, _: setattr(layer, "weight1", nn.Parameter(2 * layer.weight1)),
}


def experts_in_a_buffer(device):
    layer = GroupedLinear(3, 16, 16, False, recipe=TensorwiseScaling(), device=device)
    buffer = torch.randn(4, 16, 16, device=device)
    for group in range(3):
        getattr(layer, f"weight{group}").data = buffer[group]
    return layer, [buffer], torch.randn(4, 16, device=device)


@pytest.mark.parametrize("write", WRITES)
@buffer_guard.guarded_pass()
def test_experts_in_a_buffer_are_cast_again_only_after_a_write(device, write, monkeypatch):
    layer, buffers, x = experts_in_a_buffer(device)
    buffer_guard.guard(buffers[0], is_being_gathered=lambda: False)
    casts = count_calls(monkeypatch, weight_cast, "cast_stack")
    begin_step(layer)
    before = layer(x, [0, 4, 0])
    assert layer.weight0.data.any()  # A read counts as a write, since it may have been one.
    assert all(torch.equal(layer(x, [0, 4, 0]), before) for _ in range(3)) and len(casts) == 2
    # On torch 2.16, `pickle.loads` takes no tensor once Megatron has been imported.
    torch.save(layer, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert torch.equal(loaded(x, [0, 4, 0]), before)
    with torch.no_grad():
        WRITES[write](layer, buffers)
    assert torch.equal(layer(x, [0, 4, 0]), 2 * before)


@pytest.mark.parametrize("buffer_is", ["unguarded", "guarded", "dropped", "being gathered"])
def test_a_write_that_raises_no_version_is_seen_between_passes(device, buffer_is):
    layer, buffers, x = experts_in_a_buffer(device)
    alias = buffers[0].data
    if buffer_is != "unguarded":
        buffer_guard.guard(buffers[0], is_being_gathered=lambda: buffer_is == "being gathered")
    if buffer_is == "dropped":
        buffers.clear()
    begin_step(layer)
    outputs = []
    for _ in range(3):
        with buffer_guard.guarded_pass():
            outputs.append(layer(x, [0, 4, 0]))
        alias.mul_(2)
    assert torch.equal(outputs[1], 2 * outputs[0]) and torch.equal(outputs[2], 4 * outputs[0])


def test_a_guard_outlasts_a_pass_inside_it_but_not_a_backward_pass_that_raises(device, monkeypatch):
    layer, [buffer], x = experts_in_a_buffer(device)
    buffer_guard.guard(buffer, is_being_gathered=lambda: False)
    casts = count_calls(monkeypatch, weight_cast, "cast_stack")
    begin_step(layer)
    with buffer_guard.guarded_pass():
        with buffer_guard.guarded_pass():
            before = layer(x, [0, 4, 0])
        layer(x, [0, 4, 0])
    assert len(casts) == 1
    before.register_hook(lambda _: buffer_guard.begin_pass() or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        before.sum().backward()
    buffer.data.mul_(2)
    assert torch.equal(layer(x, [0, 4, 0]), 2 * before)
