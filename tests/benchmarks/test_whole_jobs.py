"""benchmarks/whole_jobs.py, its processes, and the rank whose expert-parallel peers are mirrors."""

import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from support.benchmarks import load, rehearse, table
from support.models import DEVICE, make_config

import megatron_plugin

whole_jobs = load("whole_jobs")

TOKENS, TOP_K, EXPERTS = 16, 2, 2
TINY = f"""
    --num-layers 1 --hidden-size 32 --num-attention-heads 4 --kv-channels 16 --vocab-size 128
    --seq-length {TOKENS} --micro-batch-size 1 --global-batch-size 1 --moe-ffn-hidden-size 32
    --num-experts {EXPERTS} --moe-router-topk {TOP_K}
"""
WATCHED = """
import sys, timed_job
from megatron_plugin.modules import experts
def fused(mlp, x, groups, *others, real=experts.fused):
    print("RAN", sys._getframe(1).f_code.co_name, len(groups.counts), int(sum(groups.counts)))
    return real(mlp, x, groups, *others)
experts.fused = fused
timed_job.main()
"""
# In place of timed_job.py. Its figures are made up from its arguments.
STAND_IN = """
import json, pathlib, sys, time
backend, path, *flags = sys.argv[1:]
pathlib.Path(path).touch()
sys.stdin.read()
if backend == "te" and "--raise" in flags:
    raise RuntimeError("planted")
if backend == "te" and "--hang" in flags:
    time.sleep(60)
is_te, is_spread = backend == "te", "--expert-model-parallel-size" in flags
row = dict(ms=100 + 100 * is_te + 25 * is_spread, peak_gib=10 + is_te, card="a card")
pathlib.Path(path).write_text(json.dumps({**row, "losses": [5, 4 + is_te / 8], "flags": flags}))
"""


@pytest.mark.parametrize(
    ("ranks", "caller", "dispatcher"),
    [
        (1, "compute", "LocalDispatcher"),
        (
            8,
            "compute",
            "MoEAlltoAllTokenDispatcher, second permutation folded, counts summed on the host",
        ),
    ],
)
def test_a_rank_of_eight_computes_as_many_rows_as_one_alone(tmp_path, ranks, caller, dispatcher):
    flags = whole_jobs.read_flags(whole_jobs.JOBS["qwen3-moe"]) + TINY.split()
    flags = dict(whole_jobs.variants(flags, ranks))[ranks]
    log = rehearse("-c", WATCHED, "te_backend", tmp_path / "row", *flags)
    assert re.findall("RAN (.*)", log) == [f"{caller} {EXPERTS} {TOKENS * TOP_K}"] * 9
    row = json.loads((tmp_path / "row").read_text())
    assert row["dispatchers"] == [dispatcher] and row["ms"] > 0
    logged = [float(loss) for loss in re.findall(r"lm loss: (\S+)", log)]
    assert row["losses"] == pytest.approx(logged[:8], abs=1e-4)


def test_among_mirrors_a_rank_computes_a_layer_whose_experts_repeat(megatron):
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.spec_utils import build_module

    ranks, own = 4, 3
    config = make_config(
        num_layers=1,
        activation_func=F.gelu,
        gated_linear_unit=False,
        add_bias_linear=False,
        num_moe_experts=ranks * own,
        expert_model_parallel_size=ranks,
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        moe_token_dispatcher_type="alltoall",
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    groups.ep = groups.tp_ep = load("mirrored_ranks").MirroredGroup(ranks)
    (spec,) = megatron_plugin.get_gpt_layer_spec(config).layer_specs
    layer = build_module(spec, config=config, pg_collection=groups).mlp.to(DEVICE)
    x = torch.randn(40, 1, config.hidden_size, device=DEVICE, dtype=config.params_dtype)
    x.requires_grad_()

    up, down = (
        torch.stack([*linear.parameters()]).detach().float().repeat(ranks, 1, 1)
        for linear in (layer.experts.linear_fc1, layer.experts.linear_fc2)
    )
    by_expert = F.gelu(x[:, 0].float() @ up.mT) @ down.mT
    outputs = layer(x)[0], (by_expert * layer.router(x)[0].t()[..., None]).sum(0)[:, None]
    found, wanted = ((y, *torch.autograd.grad(y.sum(), x)) for y in outputs)
    for ours, plain in zip(found, wanted, strict=True):
        assert (ours - plain).norm() < 0.02 * plain.norm()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_jobs, "PROGRAM", [sys.executable, "-S", "-c", STAND_IN])
    return lambda words: whole_jobs.main([str(tmp_path / "rows"), *words.split()])


def test_the_table_sets_each_job_against_tes_and_a_rank_against_the_job(run, tmp_path, capsys):
    run("llama3-1b --expert-ranks 8 qwen3-moe")
    lines = table(capsys.readouterr().out)
    assert [" ".join(cells).strip() for cells in lines[1:]] == [
        "llama3-1b 200 100 2.00x 11.0 10.0 1.10x 0.1250",
        "qwen3-moe 200 100 2.00x 11.0 10.0 1.10x 0.1250",
        "qwen3-moe, one rank of EP=8 225 125 1.80x 11.0 10.0 1.10x 0.1250 90%",
    ]
    *_, theirs, ours = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    assert theirs["flags"] == ours["flags"] and ours["flags"][-4:-2] == ["--num-experts", "128"]
    run("")  # The rows exist, so none of the other jobs is run.
    assert table(capsys.readouterr().out) == lines


@pytest.mark.parametrize(("fault", "reason"), [("raise", "planted"), ("hang", "still running")])
def test_a_run_that_fails_costs_only_its_own_cells(run, monkeypatch, capsys, fault, reason):
    monkeypatch.setattr(whole_jobs, "PATIENCE", 1 if fault == "hang" else 60)
    with pytest.raises(SystemExit, match=r"failed: gpt-oss on te$"):
        run(f"gpt-oss -- --{fault}")
    printed = capsys.readouterr()
    assert table(printed.out)[1][:4] == ["gpt-oss", "failed", "100", ""] and reason in printed.err


def test_an_unknown_job_is_refused_with_the_known_ones(run):
    with pytest.raises(SystemExit, match="llama is neither a file nor one of deepseek-v3, gpt-oss"):
        run("llama")


def test_a_loss_that_is_not_a_number_shows_in_the_gap():
    pair = [{"losses": [5.0, float("nan"), 4.0]}, {"losses": [5.5, 4.5, 4.0]}]
    assert whole_jobs.cell(whole_jobs.loss_gap(pair), "{:.4f}") == "nan"
