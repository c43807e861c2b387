"""The fused optimizer step, against Megatron's separate passes."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from support.models import FP8, LLAMA, Trainer, make_model, start_megatron
from support.numerics import error
from support.ranks import run_ranks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from te_backend import optimizer as te_optimizer
from te_backend.ops.deferred_grad import DeferredGrad

pytestmark = pytest.mark.usefixtures("megatron")
SMALL = dict(LLAMA, num_layers=1)
SHARDED = dict(use_distributed_optimizer=True)
NARROW = dict(grad_reduce_in_fp32=False)
HALF = dict(SMALL, bf16=False, fp16=True, params_dtype=torch.half, pipeline_dtype=torch.half)
SCALED = dict(fp16=True, initial_loss_scale=256.0, hysteresis=1)
FP8_PARAMS = dict(SMALL, **FP8["delayed"], fp8_param=True), {}, dict(SHARDED, fp8_param_gather=True)
# For each: the model's fields, the optimizer's and DDP's.
JOBS = {
    "sharded": (SMALL, {}, SHARDED),
    "unclipped": (SMALL, dict(clip_grad=0.0), SHARDED | NARROW),
    "whole": (SMALL, {}, NARROW),
    "zeros-counted": (SMALL, dict(log_num_zeros_in_grad=True), SHARDED | NARROW),
    "fp8-params": (*FP8_PARAMS[:2], FP8_PARAMS[2] | NARROW),
    "fp16": (HALF, SCALED, SHARDED | NARROW),
    "fp16-whole": (HALF, SCALED, {}),
}


def trainer_of(name):
    fields, adam, ddp = JOBS[name]
    trainer = Trainer(make_model(**fields), adam=adam, **ddp)
    trainer.model.config.grad_scale_func = trainer.optimizer.scale_loss
    return trainer


def fill_grads(trainer, seed):
    """In place of a backward pass. Their norm is far above 1, so that they are clipped."""
    trainer.ddp.zero_grad_buffer()
    trainer.optimizer.zero_grad()
    generator = torch.Generator().manual_seed(seed)
    for weight in trainer.model.parameters():
        weight.main_grad.copy_(torch.randn(weight.shape, generator=generator) * 8)


def masters_of(trainer):
    return [master for group in trainer.optimizer.param_groups for master in group["params"]]


def everything(trainer):
    """All that a step writes, and that anybody could read after it."""
    found = [x for w in trainer.model.parameters() for x in (w.detach().clone(), w.main_grad)]
    for part in trainer.optimizer.chained_optimizers:
        for master in part.get_parameters():
            found += [master, master.grad, *part.state.get(master, {}).values()]
    return torch.cat([x.detach().flatten().float() for x in (*found, part.get_loss_scale())])


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def step_unfused(trainer):
    with mock.patch("megatron_plugin.patches.optimizer_step.fusable_parts", return_value=[]):
        return trainer.optimizer.step()


@contextlib.contextmanager
def updates_made():
    updates, real = [], te_optimizer.master_adam
    spy = lambda step, given, *rest: updates.extend(given) or real(step, given, *rest)  # noqa: E731
    with mock.patch.object(te_optimizer, "master_adam", spy):
        yield updates


def is_fused(updates):
    return bool(updates) and all(x.weight is not None or x.amax is not None for x in updates)


@pytest.mark.every_release
@pytest.mark.parametrize("name", JOBS)
def test_it_leaves_what_the_separate_passes_leave(name):
    fused, unfused = trainer_of(name), trainer_of(name)
    for seed in range(3):
        overflows = "fp16" in name and seed == 1
        for trainer in (fused, unfused):
            fill_grads(trainer, seed) if seed else trainer.gradients()
            if overflows:
                next(trainer.model.parameters()).main_grad[3, 5] = torch.inf
        with updates_made() as updates:
            found = fused.optimizer.step()
        assert found == step_unfused(unfused) and found[0] == is_fused(updates) == (not overflows)
        if name != "zeros-counted":  # No gradient was copied.
            grad_dtype = next(fused.model.parameters()).main_grad.dtype
            assert all(update.grad.dtype == grad_dtype for update in updates)
        assert_same(everything(fused), everything(unfused))


def test_it_follows_torchs_clipping_and_adamw():
    trainer = trainer_of("whole")
    weights = [*trainer.model.parameters()]
    exact = [weight.detach().double() for weight in weights]
    start = torch.cat([x.flatten() for x in exact])
    reference = torch.optim.AdamW(exact, lr=1e-3, weight_decay=0.01)
    for seed in range(3):
        fill_grads(trainer, seed)
        for twin, weight in zip(exact, weights, strict=True):
            twin.grad = weight.main_grad.double()
        norm = torch.nn.utils.clip_grad_norm_(exact, 1.0)
        reference.step()
        assert float(trainer.optimizer.step()[1]) == pytest.approx(float(norm), rel=1e-5)
    masters = torch.cat([weight.main_param.flatten() for weight in weights])
    assert error(masters - start, torch.cat([x.flatten() for x in exact]) - start) < 1e-5
    assert all(torch.equal(weight, weight.main_param.bfloat16()) for weight in weights)


def hook_adam(part, look):
    return part.optimizer.register_step_pre_hook(lambda *_: look())


def hook_every_optimizer(part, look):
    return register_optimizer_step_pre_hook(lambda *_: look())


def looking_first(owner, name, look):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: look() or real(*args))


def patch_instance(part, look):
    return looking_first(part, "step_with_ready_grads", look)


def patch_class(part, look):
    return looking_first(type(part), "step_with_ready_grads", look)


def patch_adam(part, look):
    return looking_first(part.optimizer, "step", look)


def patch_clipping(part, look):
    from megatron.core.optimizer import optimizer

    real = optimizer.clip_grad_by_total_norm_fp32
    clip = lambda *args, **kwargs: real(*args, **kwargs) or look()  # noqa: E731
    return mock.patch.object(optimizer, real.__name__, clip)


def subclass(part, look):
    class Own(type(part)):
        def step_with_ready_grads(self):
            return look() or super().step_with_ready_grads()

    part.__class__ = Own
    return contextlib.nullcontext()


@pytest.mark.every_release
def test_whoever_looks_inside_a_step_sees_clipped_gradients():
    trainer, norms = trainer_of("sharded"), []
    [part] = trainer.optimizer.chained_optimizers

    def look():
        norms.append(float(trainer.ddp.buffers[0].grad_data.norm()))

    ways = (hook_adam, hook_every_optimizer, patch_instance, patch_class, patch_adam)
    for way in (*ways, patch_clipping, subclass):
        fill_grads(trainer, 0)
        with updates_made() as updates:
            trainer.optimizer.step()
        assert is_fused(updates), way
        fill_grads(trainer, 0)
        with way(part, look):
            trainer.optimizer.step()
        assert norms.pop() == pytest.approx(1, rel=1e-4), way


@pytest.mark.every_release
def test_the_parts_of_a_step_do_their_own_work_when_called_alone():
    by_parts, whole = trainer_of("whole"), trainer_of("whole")
    [part] = by_parts.optimizer.chained_optimizers
    for trainer in (by_parts, whole):
        fill_grads(trainer, 0)
    assert not part.prepare_grads()
    assert {type(master.grad) for master in masters_of(by_parts)} == {torch.Tensor}
    part.clip_grad_norm(1.0)
    part.step_with_ready_grads()
    with updates_made() as updates:
        whole.optimizer.chained_optimizers[0].step()
    assert is_fused(updates)
    assert_same(everything(by_parts), everything(whole))


def test_a_masters_gradient_is_widened_when_it_is_read_and_never_stale():
    trainer = trainer_of("whole")
    fill_grads(trainer, 0)
    trainer.optimizer.step()
    read, copied, unread, *_ = masters = masters_of(trainer)
    assert all(isinstance(x.grad, DeferredGrad) and x.grad.source.itemsize == 2 for x in masters)
    assert not {*vars(read.grad)} & {*dir(torch.Tensor)} and 0 < read.grad.norm() < 1
    values = read.grad.cpu().numpy().copy()
    assert torch.equal(copy.deepcopy(copied.grad), copied.grad.data) and copied.grad.data_ptr()
    trainer.ddp.zero_grad_buffer()
    assert values.any() and read.grad.tolist() == values.tolist()
    with pytest.raises(RuntimeError, match=r"read it before `zero_grad_buffer\(\)`"):
        unread.grad.sum()
    for name in ("ndim", "nbytes", "itemsize", "is_sparse", "is_cpu", "is_leaf"):
        assert getattr(unread.grad, name) == getattr(unread, name)
    for ask in (len, torch.Tensor.element_size, torch.Tensor.stride, torch.is_floating_point):
        assert ask(unread.grad) == ask(unread)
    assert_same(torch.zeros_like(unread.grad), torch.zeros_like(unread))
    copy.deepcopy(trainer.optimizer.state_dict())
    twins = copy.deepcopy(masters)
    assert torch.equal(twins[0].grad, read.grad) and torch.equal(twins[2], unread)
    with pytest.raises(RuntimeError, match="has changed since the step"):
        twins[2].grad.sum()
    assert not twins[2].grad.data.zero_().any()
    trainer.optimizer.zero_grad(set_to_none=False)
    assert not any(master.grad.any() for master in masters)


@pytest.mark.parametrize("write", [lambda x: x * 1.02, torch.neg, lambda x: x.roll(1)])
@pytest.mark.parametrize("name", ["whole", "unclipped", "fp16"])
def test_a_write_that_bumps_no_version_is_noticed(name, write):
    trainer = trainer_of(name)
    masters_of(trainer)[0].shared = True  # The step's norm leaves such a gradient out.
    fill_grads(trainer, 0)
    trainer.optimizer.step()
    for weight in trainer.model.parameters():
        weight.main_grad.data.copy_(write(weight.main_grad))
    for master in masters_of(trainer):
        with pytest.raises(RuntimeError, match="has changed since the step"):
            master.grad.norm()


def experts_on_two_ranks():
    """The chain has two optimizers, and shards end inside weights. At last one rank fuses."""
    start_megatron(ep=2)
    fields, _, ddp = FP8_PARAMS
    ours, unfused = (Trainer(make_model(**fields, num_moe_experts=2), **ddp) for _ in range(2))
    assert len(ours.optimizer.chained_optimizers) == 2
    for seed in range(2):
        fill_grads(ours, seed), fill_grads(unfused, seed)
        with updates_made() as updates:
            fuses = seed == 0 or torch.distributed.get_rank() == 0
            found = ours.optimizer.step() if fuses else step_unfused(ours)
        assert found == step_unfused(unfused) and is_fused(updates) == fuses
        assert_same(everything(ours), everything(unfused))


@pytest.mark.every_release
def test_ranks_agree_whether_or_not_each_fuses():
    run_ranks(2, experts_on_two_ranks)
