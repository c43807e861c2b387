"""A frozen weight is cast once, and again only after it has been written to in any way."""

import ctypes
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import te_backend
from te_backend import GroupedLinear, Linear, NormLinear, begin_step
from te_backend.fp8 import weight_cast
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_store import WeightStore

RECIPES = [te_backend.TensorwiseScaling(), te_backend.BlockwiseScaling()]


def frozen(device, recipe=RECIPES[0], kind=Linear):
    sizes = (2, 64, 64) if kind is GroupedLinear else (64, 64)
    return kind(*sizes, False, recipe=recipe, device=device).requires_grad_(False)


def step(layer):
    """Its output and its input's gradient."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(32, 64, generator=generator).to(layer.core.device).requires_grad_()
    begin_step(layer)
    output = layer(x, [20, 12]) if isinstance(layer, GroupedLinear) else layer(x)
    return torch.cat([output, *torch.autograd.grad(output.square().sum(), x)])


def uncached_step(layer):
    layer.core.caches_weight = False
    result = step(layer)
    layer.core.caches_weight = True
    return result


@pytest.fixture
def casts(monkeypatch):
    calls = []
    for name in ("cast", "cast_stack", "_form"):
        real = getattr(weight_cast, name)
        monkeypatch.setattr(weight_cast, name, lambda *a, real=real: calls.append(1) or real(*a))
    return calls


@pytest.mark.parametrize("kind", [Linear, NormLinear, GroupedLinear])
@pytest.mark.parametrize("recipe", [*RECIPES, te_backend.DelayedScaling()], ids=repr)
def test_later_steps_and_evaluations_cast_nothing(device, recipe, kind, casts):
    layer, adapter = frozen(device, recipe, kind), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(adapter.parameters())
    step(layer)
    casts.clear()
    for training in (True, False, True):
        optimizer.step()
        step(layer.train(training))
    assert not casts


def test_saved_tensor_hooks_cause_no_cast(device, casts):
    layer = frozen(device)
    expected = uncached_step(layer)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        step(layer)
        casts.clear()
        assert all(torch.equal(step(layer), expected) for _ in range(2)) and not casts
        layer.weight.detach().data.mul_(2)
        assert torch.equal(step(layer), uncached_step(layer))


def test_a_frozen_fp8_parameter_is_transposed_once(device, casts):
    layer = frozen(device)
    expected = step(layer)
    layer.weight = nn.Parameter(Fp8Parameter(WeightStore(layer.weight, False)), False)
    layer.core.weight_cast = weight_cast.Fp8ParameterCast(layer.core.weight_cast)
    assert torch.equal(step(layer), expected)
    casts.clear()
    assert torch.equal(step(layer), expected) and not casts
    layer.weight.data.mul_(2)
    assert torch.equal(step(layer)[:32], 2 * expected[:32])


def test_a_frozen_layer_keeps_no_activation(device):
    layer, kept = frozen(device), []
    x = torch.randn(32, 64, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(x)
    assert len(kept) == 1 and kept[0] is layer.weight


def by_collective(weight, new):
    dist.all_gather_into_tensor(weight, new)  # This leaves torch's version counter alone.


def by_swap(weight, new):
    torch.utils.swap_tensors(weight, nn.Parameter(new, False))


WRITES = {
    "in place": lambda weight, new: weight.copy_(new),
    "into .data": lambda weight, new: weight.data.copy_(new),
    "as .data": lambda weight, new: setattr(weight, "data", new.clone()),
    "view": lambda weight, new: weight.detach()[3:9].copy_(new[3:9]),
    "storage": lambda weight, new: weight.untyped_storage().copy_(new.untyped_storage()),
    "foreach": lambda weight, new: torch._foreach_copy_([weight], [new]),
    "collective": by_collective,
    "swap": by_swap,
}


@pytest.mark.parametrize("kind", [Linear, GroupedLinear])
@pytest.mark.parametrize("write", WRITES)
def test_every_write_reaches_the_next_pass(one_rank, device, write, kind):
    if (device == "cuda") != (dist.get_backend() == "nccl") and write == "collective":
        device = "cuda"
    layer = frozen(device, kind=kind)
    before = step(layer)
    weight = list(layer.parameters())[-1]
    WRITES[write](weight, torch.randn(64, 64, device=device))
    after = step(layer)
    assert torch.equal(after, uncached_step(layer)) and not torch.equal(after, before)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_write_through_an_older_alias_is_seen(device, is_dropped):
    layer = frozen(device)
    step(layer)
    aliases = [layer.weight.data]
    before = step(layer)
    aliases[0].mul_(2)
    if is_dropped:
        aliases.clear()
    assert torch.equal(step(layer)[:32], 2 * before[:32])


def test_layers_that_share_a_weight_both_see_a_write(device, casts):
    first, second = frozen(device), frozen(device)
    second.weight = first.weight
    before = [step(first), step(second)]
    casts.clear()
    assert torch.equal(step(first), step(second)) and not casts
    first.weight.untyped_storage().copy_((2 * first.weight).untyped_storage())
    for layer, old in zip((first, second), before, strict=True):
        assert torch.equal(step(layer)[:32], 2 * old[:32])


def test_inference_mode_casts_once_and_training_goes_on(device, casts):
    layer = Linear(64, 64, False, recipe=RECIPES[0], device=device)
    x = torch.randn(4, 64, device=device)
    with torch.inference_mode():
        first = layer(x)
        assert torch.equal(layer(x), first) and len(casts) == 1
    layer.weight.grad = -layer.weight.detach()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert torch.equal(step(layer), uncached_step(layer))
    with torch.inference_mode():
        assert torch.equal(layer(x), 2 * first)


def write_as_cudas_multi_tensor_kernels_do(weight):
    """Doubles it through its address, which leaves the copy-on-write mark and the version alone."""
    address = torch._C._data_address(weight)
    values = (ctypes.c_float * weight.numel()).from_address(address)
    torch.frombuffer(values, dtype=torch.float32).mul_(2)


@pytest.mark.parametrize("writer", ["foreach", "fused optimizer", "replayed optimizer"])
def test_a_write_that_keeps_the_mark_is_seen(writer):
    layer, x = Linear(64, 64, False, recipe=RECIPES[0], device="cpu"), torch.randn(4, 64)
    layer.requires_grad_(writer != "foreach")
    if writer == "replayed optimizer":
        layer(x).sum().backward()
    with torch.inference_mode():
        before = layer(x)
    write_as_cudas_multi_tensor_kernels_do(layer.weight)
    if writer == "foreach":
        torch.autograd.graph.increment_version(layer.weight)
    elif writer == "fused optimizer":
        torch.optim.SGD(nn.Linear(2, 2).parameters()).step()
    with torch.inference_mode():
        assert torch.equal(layer(x), 2 * before)


def test_inference_keeps_no_second_copy_of_fp8_experts(device):
    layer = frozen(device, kind=GroupedLinear)
    for name, weight in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(Fp8Parameter(WeightStore(weight, False)), False))
    with torch.inference_mode():
        layer(torch.randn(32, 64, device=device), [20, 12])
    assert layer.core.weight_cast._copy.rowwise is None


def test_a_weight_that_was_cast_can_be_saved_shared_and_freed():
    layer = frozen("cpu")
    expected = step(layer)
    torch.save(layer.weight, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True), layer.weight)
    values = layer.weight.clone()
    step(layer)
    layer.weight.untyped_storage().resize_(0)
    layer.weight.untyped_storage().resize_(values.nbytes)
    layer.weight.copy_(values).share_memory_()
    assert all(torch.equal(step(layer), expected) for _ in range(2))
