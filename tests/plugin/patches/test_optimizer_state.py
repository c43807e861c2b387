"""The precision-aware optimizer and optimizer offload, against Megatron's ordinary optimizer."""

import re

import pytest
import torch
from support import checkpoints
from support.jobs import losses, pretrain
from support.models import FP8, LLAMA, Trainer, make_model
from support.numerics import error

pytestmark = pytest.mark.usefixtures("megatron")
AWARE = dict(use_precision_aware_optimizer=True)
NARROW = dict(AWARE, exp_avg_dtype=torch.bfloat16, exp_avg_sq_dtype=torch.bfloat16)
HALF_MASTERS = dict(AWARE, main_params_dtype=torch.float16)
OFFLOAD = dict(AWARE, optimizer_cpu_offload=True, optimizer_offload_fraction=0.5)
SHARDED = dict(use_distributed_optimizer=True)
FP8_PARAMS = dict(LLAMA, **FP8["delayed"], fp8_param=True)
# For each: the model's fields, the optimizer's and DDP's.
JOBS = {
    "fp32-moments": (LLAMA, AWARE, SHARDED),
    "bridge": (
        dict(LLAMA, **FP8["delayed"]),
        dict(NARROW, main_grads_dtype=torch.bfloat16),
        dict(SHARDED, grad_reduce_in_fp32=False),
    ),
    "tensorwise": (
        dict(LLAMA, **FP8["tensorwise"]),
        dict(NARROW, fp8_recipe="tensorwise"),
        SHARDED,
    ),
    "fp16-masters": (
        dict(LLAMA, **FP8["tensorwise"]),
        dict(HALF_MASTERS, fp8_recipe="tensorwise", store_param_remainders=False),
        SHARDED,
    ),
    "fp8-params": (FP8_PARAMS, NARROW, dict(SHARDED, fp8_param_gather=True)),
    "offload": (dict(LLAMA, **FP8["delayed"]), OFFLOAD, SHARDED),
    "all-offloaded": (
        LLAMA,
        dict(OFFLOAD, optimizer_offload_fraction=1.0, overlap_cpu_optimizer_d2h_h2d=True),
        SHARDED,
    ),
}


def masters(trainer):
    [optimizer] = trainer.optimizer.chained_optimizers
    states = map(optimizer._get_main_param_and_optimizer_states, trainer.model.parameters())
    return torch.cat([state["param"].detach().cpu() for state in states])


@pytest.mark.every_release
@pytest.mark.parametrize("name", JOBS)
def test_the_masters_move_as_under_the_ordinary_optimizer(name):
    fields, adam, ddp = JOBS[name]
    ordinary = Trainer(make_model(**fields), **ddp | dict(grad_reduce_in_fp32=True))
    ours, start = Trainer(make_model(**fields), adam=adam, **ddp), masters(ordinary).clone()
    for _ in range(3):
        ordinary.gradients(), ours.gradients()
        for theirs, own in zip(ordinary.model.parameters(), ours.model.parameters(), strict=True):
            # A weight that was rounded the other way moves an FP8 model's gradients by far more.
            if ours.steps == 1:
                assert error(own.main_grad, theirs.main_grad) < 4e-3
            own.main_grad.copy_(theirs.main_grad)
        norms = [float(trainer.optimizer.step()[1]) for trainer in (ordinary, ours)]
        assert norms[1] == pytest.approx(norms[0], rel=1e-3) and norms[0] > 1  # So it clips.
    # BF16 rounds with an error near 0.17%, here in the gradient, its clipping and both moments.
    allowed = 5e-3 if "exp_avg_dtype" in adam else 2e-5
    assert error(masters(ours) - start, masters(ordinary) - start) < allowed
    if not fields.get("fp8_param"):
        weights = torch.cat([weight.detach().flatten() for weight in ours.model.parameters()])
        assert torch.equal(weights.cpu(), masters(ours).bfloat16())
    inner = ours.optimizer.chained_optimizers[0].optimizer
    dtypes = {state["exp_avg"].dtype for state in inner.state.values()}
    assert dtypes == {adam.get("exp_avg_dtype", torch.float32)}
    if "main_params_dtype" in adam:
        assert {state["master_param"].itemsize for state in inner.state.values()} == {2}
    if adam.get("optimizer_cpu_offload"):
        on_host = sum(copy.numel() for copy in inner.cpu_copys_map_gpu_param)
        assert on_host / len(start) == pytest.approx(adam["optimizer_offload_fraction"], abs=0.1)


@pytest.mark.every_release
@pytest.mark.parametrize("name", ["tensorwise", "fp16-masters", "fp8-params", "offload"])
def test_a_resumed_job_has_the_same_bits(tmp_path, name):
    fields, adam, ddp = JOBS[name]
    checkpoints.check_resume(tmp_path, fields, adam=adam, **ddp)


def test_checkpoints_pass_to_the_ordinary_optimizer_and_back(tmp_path):
    first, second, third = (
        Trainer(make_model(**LLAMA), adam=adam, **SHARDED) for adam in (NARROW, None, NARROW)
    )
    first.train(2)
    checkpoints.resume(second, checkpoints.save(checkpoints.sharded(first), tmp_path / "a"))
    checkpoints.resume(third, checkpoints.save(checkpoints.sharded(second), tmp_path / "b"))
    assert torch.equal(masters(second), masters(first))
    assert torch.equal(third.train(2), first.train(2))


@pytest.mark.every_release
@pytest.mark.parametrize("adam", [dict(AWARE, store_param_remainders=False), AWARE, OFFLOAD])
def test_weights_that_are_loaded_later_replace_the_masters(adam):
    trainer = Trainer(make_model(**LLAMA), adam=adam, **SHARDED)
    trainer.step()
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight.zero_()
    trainer.optimizer.reload_model_params()
    assert not masters(trainer).any()


@pytest.mark.every_release
def test_offloaded_state_loads_safely_and_making_it_moves_no_weight(tmp_path):
    """Checkpoints in torch's format are read with `weights_only`, the model's weights first."""
    trainer = Trainer(make_model(**LLAMA), adam=OFFLOAD, **SHARDED)
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight.add_(1)
    loaded = checkpoints.weights(trainer.model)
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict())
    checkpoints.assert_equal(checkpoints.weights(trainer.model), loaded)
    torch.save(trainer.optimizer.state_dict(), tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True)["optimizer"]["param_groups"]


def test_an_fp16_job_is_refused_only_where_megatron_could_not_clip():
    job = "--num-layers 1 --mock-data --fp16 --initial-loss-scale 1024 --fp8-format hybrid"
    job += " --use-distributed-optimizer --eval-iters 0"
    aware = f"{job} --use-precision-aware-optimizer"
    assert "cannot clip the FP16 gradients" in pretrain(aware, check=False)
    expected = losses(pretrain(job))
    assert len(expected) == 6
    for cure in ("--accumulate-allreduce-grads-in-fp32", "--fp8-param-gather"):
        assert losses(pretrain(f"{aware} {cure}")) == pytest.approx(expected, rel=2e-3), cure


def test_what_the_optimizer_lacks_is_refused():
    with pytest.raises(ValueError, match=r"exp_avg_dtype=torch.float16 \(use fp32 or bf16"):
        Trainer(make_model(), adam=dict(AWARE, exp_avg_dtype=torch.float16), **SHARDED)
    with pytest.raises(ValueError, match="fp8_param with optimizer_cpu_offload"):
        Trainer(make_model(**FP8_PARAMS), adam=OFFLOAD, **SHARDED, fp8_param_gather=True)


@pytest.mark.parametrize(
    "flags",
    [
        "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --main-grads-dtype bf16 "
        "--overlap-grad-reduce --overlap-param-gather --dist-ckpt-optim-fully-reshardable",
        "--optimizer-cpu-offload --optimizer-offload-fraction 0.5",
    ],
    ids=["narrow", "offload"],
)
def test_two_ranks_train_and_resume_through_the_trainer(tmp_path, flags):
    job = (
        "--num-layers 1 --global-batch-size 4 --mock-data --bf16 --fp8-format hybrid "
        "--deterministic-mode --eval-iters 0 --use-distributed-optimizer "
        f"--use-precision-aware-optimizer --save {tmp_path} --save-interval 3 {flags}"
    )
    whole = pretrain(job, ranks=2, NCCL_ALGO="Ring")
    resumed = pretrain(f"{job} --load {tmp_path} --ckpt-step 3", ranks=2, NCCL_ALGO="Ring")
    assert losses(whole)[6] < losses(whole)[1] - 0.1 and list(losses(resumed)) == [4, 5, 6]
    steps = [re.findall(r"lm loss: .*grad norm: \S+", log) for log in (whole, resumed)]
    assert steps[0][3:] == steps[1]
