"""Megatron's FSDP and torch's FSDP2 in FP8, against Megatron's DDP."""

import functools
import re

import pytest
from support.jobs import pretrain
from support.models import FP8, batch, make_model, token_losses

JOB = (
    "--num-layers 1 --mock-data --fp8-format hybrid --deterministic-mode --train-iters 4 "
    "--micro-batch-size 1 --global-batch-size 4 "
    "--untie-embeddings-and-output-weights --eval-iters 0 --use-distributed-optimizer"
)
MEGATRONS = (
    "--use-megatron-fsdp --ckpt-format fsdp_dtensor --megatron-fsdp-main-grads-dtype fp32 "
    "--data-parallel-sharding-strategy optim_grads_params"
)
TORCHS = JOB.replace(
    "--use-distributed-optimizer", "--use-torch-fsdp2 --no-gradient-accumulation-fusion"
)


@functools.cache
def steps(flags):
    log = pretrain(flags, ranks=2, NCCL_ALGO="Ring", CUDA_DEVICE_MAX_CONNECTIONS="8")
    found = re.findall(r"lm loss: (\S+).*grad norm: (\S+)", log)
    return [float(number) for step in found for number in step]


def ddp_steps(job):
    """Under FSDP, each microbatch's gradient passes through autograd in BF16."""
    return steps(f"{job} --bf16 --no-gradient-accumulation-fusion")


def steps_that_resume_exactly(flags, folder):
    whole = steps(f"{flags} --save {folder} --save-interval 2")
    assert len(whole) == 8 and steps(f"{flags} --load {folder} --ckpt-step 2") == whole[4:]
    return whole


@pytest.mark.parametrize("job", [f"{JOB} {MEGATRONS}", TORCHS], ids=["megatron", "torch"])
def test_mla_with_one_down_projection_resumes_exactly(tmp_path, job):
    mla = (
        "--multi-latent-attention --mla-down-proj-fusion --q-lora-rank 32 --kv-lora-rank 32 "
        "--qk-head-dim 16 --qk-pos-emb-head-dim 16 --v-head-dim 16 --position-embedding-type rope"
    )
    steps_that_resume_exactly(f"{job} --bf16 {mla}", tmp_path)


def test_megatrons_trains_as_ddp_does_and_resumes_exactly(tmp_path):
    whole = steps_that_resume_exactly(f"{JOB} --bf16 {MEGATRONS} --fp8-param-gather", tmp_path)
    assert whole == pytest.approx(ddp_steps(JOB), rel=2e-3)


def test_megatrons_holds_fp32_parameters_in_fp8(tmp_path):
    flags = f"{JOB} {MEGATRONS} --fp8-param-gather --no-gradient-reduce-div-fusion"
    whole = steps_that_resume_exactly(flags, tmp_path)
    assert whole == pytest.approx(steps(f"{JOB} --no-gradient-accumulation-fusion"), rel=2e-3)


def test_torchs_trains_as_ddp_does_and_resumes_exactly(tmp_path):
    larger = "--micro-batch-size 8 --global-batch-size 32"  # More tokens average rounding out.
    whole = steps_that_resume_exactly(f"{TORCHS} --bf16 {larger}", tmp_path)
    expected = ddp_steps(f"{JOB} {larger}")
    assert whole[:2] == expected[:2]
    assert whole[::2] == pytest.approx(expected[::2], rel=3e-4)
    assert whole == pytest.approx(expected, rel=2e-3)


def test_torchs_trains_as_ddp_does_without_fp8():
    torchs, job = (flags.replace("--fp8-format hybrid", "") for flags in (TORCHS, JOB))
    assert steps(f"{torchs} --bf16") == pytest.approx(ddp_steps(job), rel=1e-3)


def first_params_norm(flags):
    variables = dict(NCCL_ALGO="Ring", CUDA_DEVICE_MAX_CONNECTIONS="8")
    log = pretrain(f"{flags} --bf16 --log-params-norm --train-iters 1", ranks=2, **variables)
    return float(re.search(r"params norm: (\S+)", log)[1])


@pytest.mark.parametrize("flags", [f"{JOB} {MEGATRONS}", TORCHS], ids=["megatron", "torch"])
def test_a_model_from_the_meta_device_is_initialized_as_the_config_says(flags):
    """With torch's own initialization, the position embeddings would triple this norm."""
    found = first_params_norm(f"{flags} --init-model-with-meta-device")
    assert found == pytest.approx(first_params_norm(flags), rel=0.01)


def test_no_rank_keeps_fp8_copies_of_whole_weights(megatron):
    from megatron.core import distributed

    model = make_model(**FP8["tensorwise"], gradient_accumulation_fusion=False)
    settings = distributed.TorchFullyShardedDataParallelConfig()
    wrapped = distributed.TorchFullyShardedDataParallel(model.config, settings, model)
    model.set_is_first_microbatch()
    token_losses(wrapped, batch(0)).mean().backward()
    layer = model.decoder.layers[0].mlp.linear_fc1
    assert layer.weight.grad.to_local().any() and layer.core.weight_cast._copy.rowwise is None
