"""Megatron's FSDP and torch's FSDP2 in FP8, against Megatron's DDP."""

import functools
import re
from importlib.metadata import version

import pytest
from support.jobs import TINY, losses, preloaded_python, pretrain
from support.models import FP8, batch, make_model, token_losses
from support.releases import has_module, require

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
EXPERTS = "--num-experts 4 --moe-router-topk 2 --swiglu --disable-bias-linear"
VARIABLES = dict(NCCL_ALGO="Ring", CUDA_DEVICE_MAX_CONNECTIONS="8")


def on_two_ranks(flags, **settings):
    return pretrain(flags, ranks=2, **VARIABLES, **settings)


@functools.cache
def steps(flags):
    found = re.findall(r"lm loss: (\S+).*grad norm: (\S+)", on_two_ranks(flags))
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


@pytest.mark.every_release
def test_torchs_trains_and_resumes_from_0_19_on_and_is_refused_before(tmp_path):
    """Only the norms are compared, since older trainers log a resumed job's loss as a mean."""
    require(has_module("training"), "a trainer")
    if version("megatron-core").startswith(("0.17.", "0.18.")):
        assert "install 0.19 or newer" in on_two_ranks(f"{TORCHS} --bf16", check=False)
        return
    whole = steps(f"{TORCHS} --bf16 --save {tmp_path} --save-interval 2")
    assert len(whole) == 8 and whole == pytest.approx(ddp_steps(JOB), rel=5e-3)
    assert steps(f"{TORCHS} --bf16 --load {tmp_path} --ckpt-step 2")[1::2] == whole[5::2]


def test_torchs_trains_as_ddp_does_without_fp8():
    torchs, job = (flags.replace("--fp8-format hybrid", "") for flags in (TORCHS, JOB))
    assert steps(f"{torchs} --bf16") == pytest.approx(ddp_steps(job), rel=1e-3)


def test_torchs_divides_a_per_token_loss_as_ddp_does():
    torchs, job = (f"{flags} --calculate-per-token-loss" for flags in (TORCHS, JOB))
    found, expected = steps(f"{torchs} --bf16"), ddp_steps(job)
    assert found == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("flag", ["--finetune", "--no-load-optim"])
def test_torchs_starts_adam_afresh_where_its_moments_are_not_loaded(tmp_path, flag):
    job = f"{TORCHS} --bf16"
    steps(f"{job} --save {tmp_path}/whole --save-interval 2")
    steps(f"{job} --save {tmp_path}/weights --save-interval 2 --no-save-optim")
    found, expected = (
        steps(f"{job} --load {tmp_path}/{name} --ckpt-step 2 {flag}")
        for name in ("whole", "weights")
    )
    assert len(found) >= 4 and found == expected


@pytest.mark.parametrize("held", ["", "--fp8-param-gather"], ids=["bf16", "fp8"])
def test_megatrons_fine_tunes_from_a_checkpoints_weights_as_ddp_does(tmp_path, held):
    found = []
    for name, job in (
        ("fsdp", f"{MEGATRONS} {held}"),
        ("ddp", "--no-gradient-accumulation-fusion"),
    ):
        job = f"{JOB} --bf16 {job}"
        scratch = steps(f"{job} --save {tmp_path}/{name} --save-interval 4")
        found.append(steps(f"{job} --load {tmp_path}/{name} --finetune")[::2])
    assert found[0] == pytest.approx(found[1], rel=2e-3) and found[0][0] < 0.95 * scratch[0]


@pytest.mark.parametrize("grouped", ["--moe-grouped-gemm", ""], ids=["grouped", "sequential"])
def test_torchs_saves_experts_that_ddp_can_load(tmp_path, grouped):
    whole = steps_that_resume_exactly(f"{TORCHS} --bf16 {EXPERTS} {grouped}", tmp_path)
    loaded = ddp_steps(f"{JOB} {EXPERTS} {grouped} --load {tmp_path} --ckpt-step 2 --no-load-optim")
    assert loaded[0] == whole[4]


def test_megatrons_saves_experts_of_which_a_rank_has_no_part(tmp_path):
    steps_that_resume_exactly(f"{JOB} --bf16 {MEGATRONS} {EXPERTS} --moe-grouped-gemm", tmp_path)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ("--fp8-recipe tensorwise", ""),
        ("--fp8-recipe tensorwise", "--no-strict-fsdp-dtensor-load"),
        ("--fp8-amax-history-len 3", ""),
        ("--expert-model-parallel-size 2", ""),
    ],
)
def test_megatrons_loads_weights_whose_histories_do_not_fit(tmp_path, saved, loaded):
    job = f"{JOB} --bf16 {MEGATRONS} {EXPERTS} --moe-grouped-gemm"
    whole = steps(f"{job} {saved} --save {tmp_path} --save-interval 2")
    log = on_two_ranks(f"{job} --load {tmp_path} --ckpt-step 2 --no-load-rng {loaded}")
    assert "has no amax history that fits" in log
    # Weights that were not loaded would give about the first step's loss.
    assert losses(log)[3] == pytest.approx(whole[4], abs=abs(whole[0] - whole[4]) / 10)


@pytest.mark.parametrize("job", [f"{JOB} {MEGATRONS}", TORCHS], ids=["megatron", "torch"])
def test_mamba_is_evaluated_as_under_ddp(job):
    script = "from support import mixers; mixers.stand_in(); from megatron_plugin import cli"
    mamba = (
        "--spec megatron_plugin hybrid_stack_spec --hybrid-layer-pattern M --mamba-num-groups 2 "
        "--mamba-head-dim 8 --mamba-state-dim 16 --bf16 --no-gradient-accumulation-fusion "
        "--eval-iters 1 --eval-interval 2"
    )

    def validation_losses(flags):
        arguments = f"pretrain {TINY} {flags} {mamba}".split()
        log = preloaded_python("-c", f"{script}; cli.main()", *arguments, ranks=2, **VARIABLES)
        return [*map(float, re.findall(r"lm loss value: (\S+)", log))]

    found = validation_losses(job)
    assert len(found) >= 2 and found == pytest.approx(validation_losses(JOB), rel=2e-3)


def test_megatrons_logs_the_largest_logit_as_ddp_does():
    flags = f"{JOB} --bf16 --train-iters 1 --log-max-attention-logit"
    script = (
        "from megatron.training import training as t; from megatron_plugin import cli\n"
        "clip = t.clip_qk; t.clip_qk = lambda *a, **k: print(f'top {clip(*a, **k)} ')\n"
        "cli.main()"
    )
    found, expected = (
        preloaded_python("-c", script, "pretrain", *f"{TINY} {job}".split(), ranks=2, **VARIABLES)
        for job in (f"{flags} {MEGATRONS}", flags)
    )
    tops = [{*map(float, re.findall(r"top (\d+\.\d+)", log))} for log in (found, expected)]
    assert tops[0] == tops[1] and min(tops[0]) > 0


@pytest.mark.parametrize(
    ("flags", "messages"),
    [
        (
            f"{JOB} {MEGATRONS} --fp16 --optimizer-cpu-offload --use-precision-aware-optimizer "
            "--fp8-output-proj",
            ["--fp16 under", "offload under", "loss_chunk_tokens under FSDP"],
        ),
        (
            f"{JOB} {MEGATRONS} --bf16 --fp8-param-gather "
            "--data-parallel-sharding-strategy no_shard",
            ["FSDP without sharding"],
        ),
        (
            f"{TORCHS} --bf16 --num-layers 1 --spec megatron_plugin hybrid_stack_spec "
            "--hybrid-layer-pattern M --load /nowhere",
            ["cannot save or load Mamba"],
        ),
        (
            f"{TORCHS} --bf16 {EXPERTS} --tensor-model-parallel-size 2 --sequence-parallel "
            "--expert-tensor-parallel-size 1 --ckpt-format torch_dcp --load /nowhere",
            ["experts over the wrong ranks", "cannot load --ckpt-format torch_dcp"],
        ),
    ],
    ids=["megatron", "unsharded", "mamba", "torch"],
)
def test_what_would_be_ignored_or_fail_later_is_refused(flags, messages):
    log = on_two_ranks(flags, check=False)
    assert [message for message in messages if message not in log] == [], log


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (2, f"{EXPERTS} --num-experts 3", "the 3 rows of module.decoder.layers.0.mlp.router"),
        (3, "--swiglu --hidden-size 96 --ffn-hidden-size 96 --vocab-size 384", "even number"),
    ],
    ids=["rows", "halves"],
)
def test_torchs_refuses_shards_that_could_not_be_saved_only_if_it_saves(
    tmp_path, ranks, flags, message
):
    job = f"{TORCHS} --bf16 --global-batch-size 12 --position-embedding-type rope {flags}"
    assert len(losses(pretrain(job, ranks=ranks, **VARIABLES))) == 4
    saving = f"{job} --save {tmp_path} --save-interval 2"
    log = pretrain(saving, ranks=ranks, check=False, **VARIABLES)
    assert message in log and not losses(log)


@pytest.mark.parametrize(
    "flags",
    [
        TORCHS,
        pytest.param(f"{JOB} --use-precision-aware-optimizer", marks=pytest.mark.every_release),
        f"{JOB} --use-precision-aware-optimizer --optimizer-cpu-offload",
    ],
    ids=["fsdp2", "precision-aware", "offload"],
)
def test_the_logged_norm_counts_each_parameter_once(flags):
    require(has_module("training"), "a trainer")
    model = f"{EXPERTS} --lr 1e-9"  # The masters then stay equal to the weights.
    assert first_params_norm(f"{flags} {model}") == first_params_norm(f"{JOB} {model}")


def test_megatrons_initializes_learnable_sinks_from_the_meta_device():
    flags = f"{JOB} {MEGATRONS} --softmax-type learnable"
    found = first_params_norm(f"{flags} --init-model-with-meta-device")
    assert found == pytest.approx(first_params_norm(flags), rel=0.01)


def first_params_norm(flags):
    log = on_two_ranks(f"{flags} --bf16 --log-params-norm --train-iters 1")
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
