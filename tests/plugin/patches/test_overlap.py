"""`tp_comm_overlap` through Megatron: its core API, and its own training loop."""

from unittest import mock

import pytest
import torch
from support.jobs import losses, pretrain
from support.models import (
    FP8,
    FP32,
    GPT,
    LLAMA,
    Trainer,
    assert_same_training,
    make_config,
    make_model,
    start_megatron,
)
from support.numerics import error
from support.overlap import no_plain_collectives
from support.ranks import run_ranks

from te_backend import Linear
from te_backend.parallel.tensor.userbuffers_comm import UserbuffersComm

SP = dict(sequence_parallel=True)
OVERLAP = dict(SP, tp_comm_overlap=True)


def train(**fields):
    trainer = Trainer(make_model(**fields))
    steps = [(trainer.gradients(), trainer.optimizer.step()[1]) for _ in range(3)]
    return torch.stack([losses for losses, _ in steps]), torch.tensor([float(n) for _, n in steps])


def overlapped_sites(model):
    return {
        (name.rpartition(".")[2], site): route.schedule.method
        for name, module in model.named_modules()
        if isinstance(module, Linear)
        and module.core.gathered_shards * module.core.scattered_shards > 1
        for site, route in module.core.comms._asdict().items()
        if isinstance(route, UserbuffersComm)
    }


def with_no_set_up_call():
    start_megatron(tp=2)
    models = {
        "fp32": dict(GPT, **FP32, tp_comm_overlap_rs_dgrad=True),
        "moe fp32": dict(LLAMA, **FP32, num_moe_experts=2, moe_shared_expert_intermediate_size=32),
        "bf16": LLAMA,
        **{name: dict(LLAMA, **fields) for name, fields in FP8.items()},
    }
    for name, fields in models.items():
        plain, overlapped = train(**fields, **SP), train(**fields, **OVERLAP)
        bounds = (1e-5, 1e-4) if "fp32" in name else (1e-3, 5e-3)
        for ours, theirs, bound in zip(overlapped, plain, bounds, strict=True):
            assert error(ours, theirs) < bound, name

    model = make_model(**LLAMA, **FP8["tensorwise"], **OVERLAP)
    assert len(overlapped_sites(model)) == 10
    hidden = torch.randn(16, 2, 64).to(model.output_layer.weight).requires_grad_()
    with no_plain_collectives():
        model.decoder(hidden, None).sum().backward()
    off = dict(tp_comm_overlap_ag=False, tp_comm_bulk_dgrad=False, tp_comm_bulk_wgrad=False)
    assert overlapped_sites(make_model(**LLAMA, **OVERLAP, **off)) == {
        ("linear_proj", "forward"): "ring_exchange",
        ("linear_fc2", "forward"): "ring_exchange",
    }

    delayed = dict(LLAMA, **FP8["delayed"], **OVERLAP)
    recompute = dict(
        recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
    )
    assert_same_training(
        Trainer(make_model(**delayed)), Trainer(make_model(**delayed, **recompute))
    )
    with pytest.raises(ValueError, match="tp_comm_overlap without sequence_parallel"):
        make_config(tp_comm_overlap=True)
    return True


def test_the_core_api_needs_no_set_up_call():
    assert all(run_ranks(2, with_no_set_up_call))


def test_mpi_starts_while_every_pipeline_stage_builds_its_model(megatron):
    with mock.patch("te_backend.parallel.tensor.bootstrap.mpi_world") as start:
        make_model(tp_comm_overlap=True)
        assert not start.called
        make_model(tp_comm_overlap=True, tp_comm_bootstrap_backend="mpi")
        assert start.called


def amax_over_unequal_stages():
    from megatron.core import parallel_state

    runs = {}
    for tp_only, asynchronous in ((False, False), (False, True), (True, True)):
        start_megatron(pp=2, async_amax_reduction=asynchronous)
        fields = dict(num_layers=3, num_layers_in_first_pipeline_stage=1, tp_only_amax_red=tp_only)
        trainer = Trainer(make_model(**LLAMA, **FP8["delayed"], **fields), microbatches=4)
        for _ in range(3):
            trainer.step()
            trainer.model.eval()
            with torch.no_grad():
                trainer.forward_backward([7, 8], forward_only=True)
            trainer.model.train()
        history = trainer.model.decoder.layers[0].mlp.linear_fc2.core.histories[0]
        runs[tp_only, asynchronous] = [history.expected.cpu(), *trainer.main_grads().values()]
    assert all(map(torch.equal, runs[False, False], runs[False, True]))
    return (
        parallel_state.get_pipeline_model_parallel_rank(),
        runs[False, True][0],
        runs[True, True][0],
    )


def test_amax_reduction_with_unequal_stages_and_data_parallelism():
    results = run_ranks(4, amax_over_unequal_stages)
    for stage in range(2):
        first, second = (amaxes for place, *amaxes in results if place == stage)
        assert first[0] == second[0] > 0
        assert first[1] != second[1]  # with tp_only_amax_red, each keeps to its own batches


def test_pretrain_under_mpirun_matches_the_run_without_overlap(tmp_path):
    (tmp_path / "overlap.yaml").write_text(
        "fc2_fprop: {method: pipeline, num_splits: 2, num_sm: 16}\nqkv_fprop: {aggregate: 1}\n"
    )
    flags = (
        "--mock-data --bf16 --fp8-format hybrid --tensor-model-parallel-size 2 --sequence-parallel "
        "--deterministic-mode --hidden-size 256 --num-layers 1 --global-batch-size 4"
    )
    log = pretrain(
        f"{flags} --tp-comm-overlap --tp-comm-overlap-cfg {tmp_path}/overlap.yaml "
        "--tp-comm-bootstrap-backend mpi",
        ranks=2,
        launcher="mpirun",
    )
    assert "communication overlaps the GEMMs" in log and "overlap fell back" not in log
    assert log.count("no effect here: num_sm") == 1
    plain = losses(pretrain(flags, ranks=2))
    assert len(plain) == 6 and losses(log) == pytest.approx(plain, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "graphs", ["local", "full_iteration --no-check-for-nan-in-loss-and-grad"], ids=["local", "full"]
)
def test_cuda_graphs_with_overlap_give_the_eager_losses(tmp_path, graphs):
    (tmp_path / "options.yaml").write_text("async_amax_reduction: true\n")
    flags = (
        "--mock-data --bf16 --fp8-format hybrid --tensor-model-parallel-size 2 --sequence-parallel "
        "--tp-comm-overlap --deterministic-mode --hidden-dropout 0 --attention-dropout 0"
    )
    log = pretrain(
        f"{flags} --cuda-graph-impl {graphs}", ranks=2, TE_BACKEND_CONFIG=f"{tmp_path}/options.yaml"
    )
    assert "overlap fell back" not in log
    assert losses(log) == losses(pretrain(flags, ranks=2))


def test_an_interleaved_pipeline_on_four_ranks_matches_the_run_without_overlap():
    flags = (
        "--mock-data --bf16 --fp8-format hybrid --tensor-model-parallel-size 2 --sequence-parallel "
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 "
        "--deterministic-mode --train-iters 3 --use-distributed-optimizer --overlap-grad-reduce"
    )
    log = pretrain(f"{flags} --tp-comm-overlap", ranks=4)
    assert "communication overlaps the GEMMs" in log and "overlap fell back" not in log
    plain = losses(pretrain(flags, ranks=4))
    assert len(plain) == 3 and losses(log) == pytest.approx(plain, rel=1e-3)
