"""The check's comparison with Transformer Engine. TE itself runs only in the last test: in the
others, small programs or this backend stand in for it."""

import json
import os
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.jobs import free_port, preloaded_python, python, search_path

from megatron_plugin.cli.check import apex_wgrad, beside_te, plan, training
from megatron_plugin.cli.check.outcome import Outcome

CPU = torch.device("cpu")
FLAGS = dict(tp=1, tokens=32, hidden_size=64, recipe="bf16", bootstrap="mpi", timeout=60)
OURS = {"loss": [7.0, 6.5], "step_seconds": 0.2, "step_spread": 0.01}
PRELUDE = """
import json, os, pathlib, signal, sys, time
order = json.loads(sys.argv[1])
run = {"loss": [7.0, 6.4], "gradient_norm": [1, 1], "step_seconds": 0.25, "te_version": "2.21"}
run["step_spread"] = 0.02
def finish(): pathlib.Path(order["result"]).write_text(json.dumps(run))
"""
CRASHES = """
import sys
from megatron_plugin import cli
from megatron_plugin.cli.check import beside_te
beside_te.why_not = lambda *_: None
beside_te.PROGRAM = [sys.executable, "-S", "-c", "import os; os.kill(os.getpid(), 9)"]
cli.main()
"""
ON_OUR_LAYERS = """
import json, os, sys
from megatron_plugin.cli.check import te_process
import megatron_plugin
te_process.load_te = lambda: megatron_plugin.enable() or "a stand-in"
rank, order = os.environ["RANK"], json.loads(sys.argv[1])
order |= dict(rank=int(rank), result=order["result"] + rank, parent=os.getppid())
sys.argv[1] = json.dumps(order)
os.environ["MASTER_PORT"] = str(order["port"])
te_process.main()
"""


@pytest.fixture
def time_with(monkeypatch):
    def outcomes(program, ranks=1, **flags):
        monkeypatch.setattr(beside_te, "PROGRAM", [sys.executable, "-S", "-c", PRELUDE + program])
        store, given = dist.HashStore(), Namespace(**FLAGS | flags)
        jobs = [beside_te.Job(given, rank, ranks, CPU, store) for rank in range(ranks)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda job: job.time(False, OURS), jobs))

    return outcomes


def test_tes_step_is_set_against_ours_in_a_process_that_selects_neither_us_nor_mpi(
    time_with, monkeypatch
):
    for name in ("TE_BACKEND", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_FD", "NVTE_FUSED_ATTN"):
        monkeypatch.setenv(name, "planted")
    seen = "run['seen'] = [key for key in os.environ if os.environ[key] == 'planted']; finish()"
    [outcome] = time_with(seen)
    assert outcome.status == "measured" and outcome.figures["seen"] == ["NVTE_FUSED_ATTN"]
    assert outcome.detail.startswith("250.0 ms a step on TE 2.21, 200.0 here, 1.25x")
    assert "rough" not in outcome.detail


def test_uneven_steps_are_pointed_out(time_with):
    [outcome] = time_with("run['step_spread'] = 0.4; finish()")
    assert outcome.status == "measured" and "steps vary by 40%" in outcome.detail


@pytest.mark.parametrize(
    ("program", "detail"),
    [
        ("raise RuntimeError('no multicast')", "exited with 1: RuntimeError: no multicast"),
        ("finish(); os.kill(os.getpid(), signal.SIGKILL)", "was killed (Killed)"),
        ("run['loss'][1] = float('nan'); finish()", "TE's training gave losses [7.0, nan]"),
        ("pass", "No such file"),
    ],
)
def test_a_failure_in_te_is_a_warning(time_with, program, detail):
    [outcome] = time_with(program)
    assert outcome.status == "warning" and detail in outcome.detail


def test_a_hang_is_ended_before_the_check_times_out(time_with):
    start = time.monotonic()
    [outcome] = time_with("print(os.getpid(), flush=True); time.sleep(60)", timeout=1)
    assert outcome.status == "warning" and "was ended" in outcome.detail
    assert time.monotonic() - start < 10
    assert not Path("/proc", outcome.figures["log"].strip() or "absent").exists()


def test_no_rank_waits_for_a_process_that_is_lost(time_with):
    outcomes = time_with("sys.exit(3) if order['rank'] else time.sleep(60)", ranks=2)
    assert [outcome.status for outcome in outcomes] == ["skipped", "warning"]


def test_the_check_passes_though_te_crashes(tmp_path):
    small = ("--tokens", 16, "--hidden-size", 16, "--recipe", "bf16")
    preloaded_python("-c", CRASHES, "check", *small, "--json", tmp_path / "report")
    report = json.loads((tmp_path / "report").read_text())
    assert (report["format_version"], report["passed"], report["complete"]) == (1, True, True)
    assert (report["checks"][-1]["name"], report["checks"][-1]["status"]) == ("time TE", "warning")


def test_two_processes_meet_in_the_checks_store_and_train(tmp_path):
    port = free_port()
    store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    order = dict(FLAGS, tp=2, name="TE", overlap=False, size=2, device=device, port=port)
    order["result"] = str(tmp_path / "result")
    preloaded_python("-c", ON_OUR_LAYERS, json.dumps(order), ranks=2)
    first, second = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("result*")))
    assert first == second and len(set(first["loss"])) == 6 and first["step_seconds"] > 0
    assert store.check(["check/TE/done/0", "check/TE/done/1"])


@pytest.mark.parametrize(
    ("no_te", "is_installed", "device", "reason"),
    [
        (False, True, "cuda", None),
        (True, True, "cuda", "--no-te is set"),
        (False, False, "cuda", "Transformer Engine is not installed on every rank"),
        (False, True, "cpu", "Transformer Engine needs a GPU"),
    ],
)
def test_it_is_skipped_with_the_reason(monkeypatch, no_te, is_installed, device, reason):
    module = SimpleNamespace(__spec__="a spec") if is_installed else None
    monkeypatch.setitem(sys.modules, "transformer_engine", module)
    assert beside_te.why_not(Namespace(no_te=no_te), torch.device(device)) == reason


def test_without_apex_tes_gemm_adds_to_gradients_of_either_width(monkeypatch):
    def general_gemm(a, b, *, out_dtype, layout, out, accumulate, grad):
        assert (layout, accumulate, out_dtype) == ("NT", True, out.dtype)
        out += b.t() @ a

    extensions = ModuleType("extensions")
    extensions.general_gemm = general_gemm
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.cpp_extensions", extensions)
    monkeypatch.setattr(apex_wgrad, "APEX_MODULE", "absent_apex")
    apex_wgrad.provide_apex_wgrad()
    module = sys.modules.pop("absent_apex")
    for name, dtype in (("fp32", torch.float32), ("fp16", torch.bfloat16)):
        total = torch.ones(3, 2, dtype=dtype)
        getattr(module, f"wgrad_gemm_accum_{name}")(torch.ones(4, 2), torch.ones(4, 3), total)
        assert total.eq(5).all()


@pytest.mark.gpu
@pytest.mark.skipif("TE_PATH" not in os.environ, reason="needs Transformer Engine, in TE_PATH")
def test_real_te_trains_the_same_model(tmp_path):
    flags = ("--tokens", 256, "--hidden-size", 256, "--recipe", "bf16", "--json", tmp_path / "a")
    python("-m", "megatron_plugin", "check", *flags, PYTHONPATH=search_path(with_te=True))
    checks = {check["name"]: check for check in json.loads(flags[-1].read_text())["checks"]}
    assert checks["time TE"]["status"] == "measured", checks["time TE"]["detail"]
    theirs, ours = (
        checks[name]["ranks"][0]["figures"]["loss"]
        for name in ("time TE", "training without overlap")
    )
    assert theirs == pytest.approx(ours, rel=0.02)


@pytest.mark.parametrize(("shares", "status"), [(True, "skipped"), (False, "measured")])
def test_tes_overlap_is_not_tried_on_a_shared_gpu(monkeypatch, shares, status):
    found = {}
    session = mock.Mock(
        shared=lambda _: [None], check=lambda name, run: found.update({name: run()})
    )
    session.patience.total_seconds.return_value = 60
    monkeypatch.setattr(beside_te.Job, "time", lambda *_: Outcome("measured", ""))
    checks = plan._Plan(Namespace(), session, {"groups": [{"shares_a_card": shares}]})
    checks._device = CPU
    checks._time_te(mock.Mock(runs=dict.fromkeys(training.Overlap, OURS)))
    statuses = {name: outcome.status for name, outcome in found.items()}
    assert statuses == {"time TE": "measured", "time TE with overlap": status}
