"""With real Transformer Engine installed beside te-backend."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.jobs import losses, pretrain, python, search_path

pytestmark = pytest.mark.skipif(
    "TE_PATH" not in os.environ, reason="needs Transformer Engine, in the folder TE_PATH"
)


def train(folder, with_te, *arguments):
    python("-m", "support.beside_te", folder / "found", *arguments, PYTHONPATH=search_path(with_te))
    return torch.load(folder / "found")


def test_enabled_it_runs_none_of_tes_code_and_gives_the_same_bits(tmp_path):
    with ThreadPoolExecutor() as pool:
        alone, beside = pool.map(train, (tmp_path / "alone", tmp_path / "beside"), (False, True))
    assert beside["calls"] == []
    for name, expected in alone["losses"].items():
        assert torch.equal(beside["losses"][name], expected), name


def test_a_whole_job_logs_the_same_losses():
    flags = "--mock-data --bf16 --fp8-format hybrid --deterministic-mode --log-params-norm"
    flags += " --position-embedding-type rope"
    flags += " --cuda-graph-impl local" * torch.cuda.is_available()
    with ThreadPoolExecutor() as pool:
        alone, beside = pool.map(lambda te: pretrain(flags, PYTHONPATH=search_path(te)), (0, 1))
    assert len(losses(alone)) == 6 and losses(beside) == losses(alone)


@pytest.mark.gpu
def test_not_enabled_it_leaves_the_job_to_te(tmp_path):
    found = train(tmp_path / "stock", True, "stock")
    assert found["losses"].isfinite().all()
    for function in ("general_gemm", "DotProductAttention.forward", "FusedAdam.step"):
        assert any(call.startswith(function) for call in found["calls"]), function


@pytest.mark.gpu
def test_a_users_own_te_layer_stays_in_fp8_once_a_framework_is_imported(tmp_path):
    (tmp_path / "verl.py").touch()
    script = f"""
import sys, torch, megatron_plugin, transformer_engine.pytorch as te
own = te.fp8_autocast
megatron_plugin.enable()
sys.path.insert(0, {str(tmp_path)!r})
import megatron.core, verl
assert te.fp8_autocast is not own
layer, x = te.Linear(64, 64), torch.randn(64, 64, device="cuda")
exact = layer(x)
with te.fp8_autocast(enabled=True):
    print("error", float((layer(x) - exact).norm() / exact.norm()))
"""
    log = python("-c", script, PYTHONPATH=search_path(with_te=True))
    assert 0.01 < float(re.search(r"error (\S+)", log)[1]) < 0.1
