"""`te-backend pretrain`, through Megatron's own training loop."""

import pytest
from support.jobs import losses, pretrain

FP8 = "--mock-data --bf16 --fp8-format hybrid"


def test_default_flags_need_no_additions():
    log = pretrain(f"{FP8} --position-embedding-type rope --num-experts 2 --moe-layer-freq 2")
    assert "te-backend: linear layers compute in FP8 (delayed scaling, hybrid)" in log
    assert losses(log)[6] < losses(log)[1]


def test_fp16_with_tensor_sequence_and_interleaved_pipeline_parallelism():
    log = pretrain(
        "--mock-data --fp16 --initial-loss-scale 1024 --fp8-format hybrid --swiglu "
        "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
        "--num-layers-per-virtual-pipeline-stage 1 --spec megatron_plugin get_gpt_layer_spec",
        ranks=4,
    )
    assert log.count("te-backend: linear layers compute in FP8") == 1
    assert losses(log)[6] < losses(log)[1]


def test_the_distributed_optimizer_resumes_exactly(tmp_path):
    flags = (
        f"{FP8} --fp8-recipe tensorwise --deterministic-mode --use-distributed-optimizer "
        f"--overlap-grad-reduce --overlap-param-gather --save {tmp_path} --save-interval 3"
    )
    whole = losses(pretrain(flags, ranks=2))
    resumed = losses(pretrain(f"{flags} --load {tmp_path} --ckpt-step 3", ranks=2))
    assert resumed == {step: whole[step] for step in (4, 5, 6)}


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
        ("--mock-data --reset-attention-mask", "does not support --reset-attention-mask"),
        (f"{FP8} --fp8-recipe mxfp8", "fp8_recipe='mxfp8' (choose one of delayed"),
    ],
)
def test_a_bad_job_ends_with_one_line(tmp_path, flags, message):
    (tmp_path / "empty.idx").touch()
    log = pretrain(f"--split 9,1,0 {flags.format(folder=tmp_path)}", check=False)
    assert message in log.splitlines()[-1] and "Traceback" not in log
