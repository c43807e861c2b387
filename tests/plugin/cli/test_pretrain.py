"""`te-backend pretrain`, through Megatron's own training loop."""

import functools
import os
import signal
import time

import pytest
from support.jobs import TINY, losses, pretrain, start_ranks
from support.releases import has_module, require

FP8 = "--mock-data --bf16 --fp8-format hybrid"


def test_default_flags_need_no_additions():
    model = "--num-layers 2 --position-embedding-type rope --num-experts 2 --moe-layer-freq 2"
    log = pretrain(f"{FP8} {model} --global-batch-size 4")
    assert "te-backend: linear layers compute in FP8 (delayed scaling, hybrid)" in log
    assert losses(log)[6] < losses(log)[1]


@pytest.mark.every_release
def test_it_trains_saves_and_resumes(tmp_path):
    flags = (
        f"{FP8} --num-layers 2 --global-batch-size 2 --position-embedding-type rope "
        "--num-experts 2 --moe-layer-freq [0,1] --mtp-num-layers 1 --use-distributed-optimizer "
        "--deterministic-mode"
    )
    if not has_module("training"):
        last_line = pretrain(flags, check=False).splitlines()[-1]
        assert last_line.endswith("run a Megatron-LM checkout's pretrain_gpt.py with TE_BACKEND=1")
        return
    run = functools.partial(pretrain, NCCL_ALGO="Ring")  # Older releases ask for it.
    whole = losses(run(f"{flags} --save {tmp_path} --save-interval 3"))
    resumed = losses(run(f"{flags} --load {tmp_path} --ckpt-step 3"))
    assert whole[6] < whole[1] and list(resumed) == [4, 5, 6]
    # For a launch's second step, older trainers log the mean of its first two.
    assert (resumed[4], resumed[6]) == (whole[4], whole[6])

    for record in tmp_path.glob("latest_*"):
        record.unlink()
    last_line = run(f"{flags} --load {tmp_path}", check=False).splitlines()[-1]
    assert "latest_checkpointed_iteration.txt is missing; write 6 into it" in last_line


@pytest.mark.every_release
def test_fp8_parameters_resume_with_no_other_flag(tmp_path):
    require(has_module("training"), "a trainer")
    flags = f"{FP8} --num-layers 1 --use-distributed-optimizer --fp8-param-gather --train-iters 3"
    run = functools.partial(pretrain, NCCL_ALGO="Ring")
    whole = losses(run(f"{flags} --deterministic-mode --save {tmp_path} --save-interval 2"))
    assert losses(run(f"{flags} --deterministic-mode --load {tmp_path} --ckpt-step 2")) == {
        3: whole[3]
    }


@pytest.mark.parametrize("precision", ["--bf16", ""], ids=["bf16", "fp32"])
def test_sgd_resumes_with_its_momentum(tmp_path, precision):
    flags = f"--mock-data --num-layers 1 --optimizer sgd --lr 0.1 --deterministic-mode {precision}"
    run = functools.partial(pretrain, NCCL_ALGO="Ring")
    whole = losses(run(f"{flags} --save {tmp_path} --save-interval 3"))
    resumed = losses(run(f"{flags} --load {tmp_path} --ckpt-step 3"))
    assert resumed == {step: whole[step] for step in (4, 5, 6)}


def test_fp16_with_tensor_sequence_and_interleaved_pipeline_parallelism():
    log = pretrain(
        "--mock-data --fp16 --initial-loss-scale 1024 --fp8-format hybrid --swiglu "
        "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
        "--num-layers-per-virtual-pipeline-stage 1 --spec megatron_plugin get_gpt_layer_spec "
        "--global-batch-size 4 --eval-interval 6",
        ranks=4,
    )
    assert log.count("te-backend: linear layers compute in FP8") == 1
    assert losses(log)[6] < losses(log)[1]


def run_until(flags, folder, is_time=lambda log: False):
    """The losses and exit codes of a job of two ranks, which get SIGKILL once `is_time`."""
    log, deadline = folder / "log", time.monotonic() + 600
    log.write_text("")
    ranks = start_ranks(f"-m megatron_plugin pretrain {TINY} {flags}".split(), 2, log)
    try:
        while (codes := [rank.exitcode for rank in ranks]) != [0, 0]:
            text = log.read_text()
            assert not any(codes) and time.monotonic() < deadline, text[-6000:]
            if is_time(text):
                break
            time.sleep(0.02)
    finally:
        for rank in ranks:  # Else one may see its peer die, and exit by itself.
            if rank.is_alive():
                os.kill(rank.pid, signal.SIGSTOP)
        for rank in ranks:
            rank.kill()
            rank.join()
    return losses(log.read_text()), [rank.exitcode for rank in ranks]


def test_killed_jobs_resume_from_the_last_whole_checkpoint(tmp_path):
    flags = (
        f"{FP8} --fp8-amax-history-len 3 --fp8-amax-compute-algo max --deterministic-mode "
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --train-iters 9 "
        f"--save {tmp_path} --load {tmp_path} --save-interval 5 --num-layers 2 "
        "--global-batch-size 4"
    )
    # The last save writes its data, and then waits for ever to open this pipe.
    last = tmp_path / "iter_0000009"
    last.mkdir()
    os.mkfifo(last / ".metadata.tmp")
    killed = [-signal.SIGKILL] * 2

    whole, codes = run_until(flags, tmp_path, lambda _: any(last.glob("*.distcp")))
    assert codes == killed and list(whole) == list(range(1, 10))
    assert not (last / ".metadata").exists()

    cut_short, codes = run_until(flags, tmp_path, lambda log: 6 in losses(log))
    assert codes == killed and min(cut_short) == 6 and cut_short.items() <= whole.items()

    (last / ".metadata.tmp").unlink()
    resumed, codes = run_until(flags, tmp_path)
    assert codes == [0, 0] and resumed == {step: whole[step] for step in range(6, 10)}
    assert (last / "metadata.json").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "graphs", ["local", "full_iteration --no-check-for-nan-in-loss-and-grad"], ids=["local", "full"]
)
def test_cuda_graphs_give_the_eager_losses(graphs):
    flags = f"{FP8} --deterministic-mode --hidden-dropout 0 --attention-dropout 0"
    assert losses(pretrain(f"{flags} --cuda-graph-impl {graphs}")) == losses(pretrain(flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "there is no data; pass --data-path"),
        ("--data-path {folder}/absent", "absent.idx is missing"),
        ("--data-path {folder}/empty", "empty.idx is empty"),
        (
            "--mock-data --reset-attention-mask --no-create-attention-mask-in-dataloader",
            "--reset-attention-mask needs the mask",
        ),
        ("--mock-data --position-embedding-type relative", "has no --position-embedding-type"),
        ("--mock-data --position-embedding-type mrope --mrope-section 2 3 4", "add up to 8"),
        ("--mock-data --full-validation", "works only with --multiple-validation-sets"),
        ("--mock-data --num-attention-heads 3", "hidden_size % args.num_attention_heads == 0"),
        ("--mock-data --pretrained-checkpoint {folder}", "error: No checkpoint found"),
        ("--mock-data --spec megatron_plugin hybrid_stack_spec", "needs --hybrid-layer-pattern"),
        (f"{FP8} --fp8-param-gather --stream-ckpt-dequant", "with --stream-ckpt-dequant"),
        (f"{FP8} --fp8-recipe mxfp8", "fp8_recipe='mxfp8' (choose one of delayed"),
    ],
)
def test_a_bad_job_ends_with_one_line(tmp_path, flags, message):
    (tmp_path / "empty.idx").touch()
    log = pretrain(f"--split 9,1,0 {flags.format(folder=tmp_path)}", check=False)
    assert message in log.splitlines()[-1] and "Traceback" not in log
