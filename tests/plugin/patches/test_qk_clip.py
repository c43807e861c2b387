"""`qk_clip` on split weights and under CUDA graphs, against whole weights in an eager run."""

import gc
import re
from types import SimpleNamespace

import pytest
import torch
from support import recorded_graphs
from support.jobs import TINY, WITH_TORCHS_MUON, preloaded_python, pretrain
from support.models import (
    DEVICE,
    FP8,
    FP32,
    LLAMA,
    MLA,
    Trainer,
    batch,
    enter_capture_stream,
    load,
    make_model,
    save,
    start_megatron,
    token_losses,
)
from support.numerics import error
from support.ranks import run_ranks

THRESHOLD, ALPHA = 6.0, 0.25
CLIPPED = dict(
    num_layers=1,
    init_method_std=0.2,
    qk_clip=True,
    qk_clip_threshold=THRESHOLD,
    qk_clip_alpha=ALPHA,
)
AWARE = dict(use_precision_aware_optimizer=True)
OFFLOAD = dict(AWARE, optimizer_cpu_offload=True, optimizer_offload_fraction=1.0)
# For each: the model's fields, and the optimizer's.
OPTIMIZERS = {
    "plain": ({}, {}),
    "remainders": ({}, AWARE),
    "offload": ({}, OFFLOAD),
    "offload-of-others": ({}, dict(OFFLOAD, optimizer_offload_fraction=0.1)),
    "fp32-neighbour": ({}, {}),
    "fp8-params": (dict(FP8["blockwise"], fp8_param=True), {}),
}


def clip(model):
    """What Megatron's trainer calls after each step. It returns the largest logit."""
    from megatron.core.optimizer.qk_clip import clip_qk

    return clip_qk([SimpleNamespace(module=SimpleNamespace(module=model))])


def master_of(trainer, weight):
    [optimizer] = trainer.optimizer.chained_optimizers
    master = getattr(weight, "main_param", None)
    if master is None:
        master = optimizer._get_main_param_and_optimizer_states(weight)["param"]
    return master.detach().to(DEVICE, copy=True).view(weight.shape)


@pytest.mark.every_release
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_distributed_optimizers_masters_are_scaled_and_stay_so(megatron, name):
    fields, adam = OPTIMIZERS[name]
    model = make_model(**LLAMA, **CLIPPED, **fields)
    if name == "fp32-neighbour":  # as an FP32 router is, in the same group of parameters
        model.decoder.layers[0].mlp.unused = torch.nn.Linear(8, 8, device=DEVICE)
    sharding = dict(use_distributed_optimizer=True, fp8_param_gather="fp8_param" in fields)
    trainer, attention = (
        Trainer(model, adam=adam, **sharding),
        model.decoder.layers[0].self_attention,
    )
    trainer.step()
    weight = attention.linear_qkv.weight
    before = master_of(trainer, weight)
    logits = torch.tensor([4 * THRESHOLD, 1.0, 2.0, 3.0], device=DEVICE)
    attention.core_attention.current_max_attn_logits = logits
    clip(model)
    # Each of the two groups has two queries, a key and a value. Only the first is over.
    factors = torch.tensor([0.25**ALPHA] * 2 + [0.25 ** (1 - ALPHA)] + [1] * 5, device=DEVICE)
    clipped = master_of(trainer, weight)
    assert error(clipped, before * factors.repeat_interleave(16)[:, None]) < 1e-6
    values = weight.detach().clone()
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.0
    trainer.step()  # It only writes the weights from the masters again.
    assert torch.equal(master_of(trainer, weight), clipped)
    assert torch.equal(weight.detach().clone(), values)
    logits[2] = torch.nan
    attention.core_attention.current_max_attn_logits = logits
    with pytest.raises(RuntimeError, match="a logit of layer 1 is NaN"):
        attention.clip_qk()
    assert torch.equal(master_of(trainer, weight), clipped)


def clipped_steps(model, is_gathering=False, **ddp):
    """Each step's largest logit, and then the losses of a batch."""
    trainer, logits = Trainer(model, **ddp), []
    for _ in range(3):
        trainer.step()
        if is_gathering:  # as under `overlap_param_gather_with_optimizer_step`
            trainer.ddp.start_param_sync(force_dispatch=True)
        logits.append(clip(model))
    with torch.no_grad():
        return torch.tensor(logits), token_losses(model.eval(), batch(7)).cpu()


MODELS = {"gqa": LLAMA, "mla": MLA}


def on_two_ranks(folder):
    overlap = dict(overlap_grad_reduce=True, overlap_param_gather=True)
    results = []
    for tp, settings in ((1, {}), (1, overlap), (1, dict(overlap, is_gathering=True)), (2, {})):
        start_megatron(tp=tp)
        for name, fields in MODELS.items():
            model = load(make_model(**fields, **CLIPPED, **FP32), folder / name)
            results.append(
                (name, *clipped_steps(model, use_distributed_optimizer=True, **settings))
            )
    return results


def test_two_ranks_clip_as_one_does(megatron, tmp_path):
    expected = {
        name: clipped_steps(save(make_model(**fields, **CLIPPED, **FP32), tmp_path / name))
        for name, fields in MODELS.items()
    }
    assert all(logits[0] > 1.2 * THRESHOLD for logits, _ in expected.values())
    for first, second in zip(*run_ranks(2, on_two_ranks, tmp_path), strict=True):
        logits, losses = expected[first[0]]
        assert error(torch.maximum(first[1], second[1]), logits) < 1e-4
        assert error(first[2], losses) < 1e-4 and error(second[2], losses) < 1e-4


JOB = (
    "--num-layers 1 --global-batch-size 4 --train-iters 3 --eval-iters 0 --mock-data --bf16 "
    "--deterministic-mode --untie-embeddings-and-output-weights --init-method-std 0.2 "
    "--log-params-norm --qk-clip --qk-clip-threshold 1"
)
IN_FP8 = "--fp8-format e4m3 --fp8-recipe blockwise"
SHARDED = f"{IN_FP8} --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
UNFUSED = "--no-gradient-accumulation-fusion"
# For each: the job, and the one with whole weights in BF16 that Megatron's own code clips.
JOBS = {
    "adam": (f"{SHARDED} --fp8-param-gather", IN_FP8),
    "muon": (
        f"{IN_FP8} --use-distributed-optimizer --fp8-param-gather --optimizer muon "
        "--layer-wise-param-layout compact",
        f"{IN_FP8} --optimizer muon",
    ),
    "fsdp2": (f"--use-torch-fsdp2 {UNFUSED}", UNFUSED),
}


def steps(flags):
    """Each step's loss and norm of the parameters."""
    queues = "8" if "fsdp" in flags else "1"
    arguments = f"pretrain {TINY} {JOB} {flags}".split()
    variables = dict(NCCL_ALGO="Ring", CUDA_DEVICE_MAX_CONNECTIONS=queues)
    log = preloaded_python("-c", WITH_TORCHS_MUON, *arguments, ranks=2, **variables)
    found = re.findall(r"lm loss: (\S+).*params norm: (\S+)", log)
    return [float(number) for step in found for number in step]


@pytest.mark.parametrize("name", JOBS)
def test_a_sharded_job_follows_a_whole_one_and_resumes_exactly(tmp_path, name):
    flags, plain = JOBS[name]
    whole = steps(f"{flags} --save {tmp_path} --save-interval 1")
    assert len(whole) == 6 and steps(f"{flags} --load {tmp_path} --ckpt-step 1") == whole[2:]
    expected = steps(plain)
    assert whole[::2] == pytest.approx(expected[::2], rel=5e-3)
    if name != "fsdp2":  # There the log has the norm of the BF16 weights, not of their masters.
        assert whole[1::2] == pytest.approx(expected[1::2], rel=1e-4)


def test_an_fp32_job_is_clipped_as_a_bf16_one():
    alike = "--use-cpu-initialization"  # It draws the weights in FP32 for any dtype.
    log = pretrain(JOB.replace("--bf16", alike), ranks=2, NCCL_ALGO="Ring")
    norms = [*map(float, re.findall(r"params norm: (\S+)", log))]
    assert norms == pytest.approx(steps(alike)[1::2], rel=1e-3)
    assert norms != pytest.approx(steps(f"{alike} --qk-clip-threshold 1000")[1::2], rel=1e-2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use-megatron-fsdp --ckpt-format fsdp_dtensor", "qk_clip under Megatron's FSDP"),
        (
            "--tensor-model-parallel-size 2 --group-query-attention --num-query-groups 1",
            "fewer query groups than tensor-parallel ranks",
        ),
    ],
    ids=["fsdp", "split-groups"],
)
def test_what_megatron_fails_on_in_the_first_step_is_refused(flags, message):
    assert message in pretrain(f"{JOB} {flags}", ranks=2, check=False)


def with_graphs(impl):
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper
    from megatron.core.transformer import cuda_graphs

    start_megatron(graphs=DEVICE == "cuda")
    if DEVICE == "cpu":
        recorded_graphs.install()

    def outcome(**fields):
        enter_capture_stream()
        model = make_model(**LLAMA, **CLIPPED, **fields)
        trainer, found = Trainer(model, use_distributed_optimizer=True), []
        if fields.get("cuda_graph_impl") == "full_iteration":
            trainer.schedule = FullCudaGraphWrapper(trainer.schedule, cuda_graph_warmup_steps=1)
        for step in range(4):
            found += [trainer.step().tolist(), clip(model)]
            with torch.no_grad():  # Evaluation replays the graphs of training, and must not count.
                for seed in range(4):
                    token_losses(model.eval(), batch(50 + 4 * step + seed))
            found.append(clip(model.train()))
        return found

    for precision in ({}, FP8["delayed"]):
        expected = outcome(**precision)
        assert min(expected[1::3]) > 0 and expected[1] > THRESHOLD and not any(expected[2::3])
        assert outcome(**precision, cuda_graph_impl=impl) == expected
        assert FullCudaGraphWrapper.cuda_graph["training"] or (
            cuda_graphs._CudagraphGlobalRecord.cudagraph_created
        )
        FullCudaGraphWrapper.reset_cuda_graph()
        gc.collect()
        cuda_graphs.delete_cuda_graphs()


@pytest.mark.parametrize("impl", ["local", pytest.param("full_iteration", marks=pytest.mark.gpu)])
def test_graphs_change_no_bit_of_the_logits_or_the_clipping(impl):
    run_ranks(1, with_graphs, impl)
