"""`te-backend check`, as a user starts it. Faults are planted by a wrapper around the command."""

import json
import math
import re
from xml.etree import ElementTree

import pytest
import torch
from support.jobs import DATA, preloaded_python, python

from megatron_plugin.cli.check import kernels, machine, model, schedules
from megatron_plugin.cli.check.outcome import within
from megatron_plugin.cli.check.report import name_ranks
from te_backend.attention import choice, flash4
from te_backend.ops import gemm_plan, gemm_trial, norm

ON_GPU = torch.cuda.is_available()
SMALL = ("--tokens", 256, "--hidden-size", 256, "--no-te") if ON_GPU else ("--tokens", 32)
JOB_OPTIONS = """
statistics: [{{}}]
dumps: [{{steps: 2}}]
interventions: [{{layers: decoder.layers.30.*, recipe: "off"}}]
statistics_folder: {folder}
"""
WRAPPER = """
import os, signal, time
from megatron_plugin import cli
from megatron_plugin.cli.check import machine
from te_backend.parallel.tensor import overlap, userbuffers_comm
is_faulty = "1" in (os.environ.get("RANK"), os.environ.get("OMPI_COMM_WORLD_RANK"))
{fault}
cli.main()
"""


def run(folder, *flags, fault=None, **launch):
    """The log, the JSON report, its checks by name, and the JUnit suite."""
    program = ("-m", "megatron_plugin") if fault is None else ("-c", WRAPPER.format(fault=fault))
    files = ("--json", folder / "report.json", "--junit", folder / "report.xml")
    start = python if launch else preloaded_python
    log = start(*program, "check", *SMALL, *files, *flags, ranks=2, check=not fault, **launch)
    report = json.loads(files[1].read_text())
    checks = {check["name"]: check for check in report["checks"]}
    return log, report, checks, ElementTree.parse(files[3]).find("testsuite")


def names(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


def fields(value, path=()):
    """The path to each field of a report. A check is found by its name."""
    if isinstance(value, dict):
        path = (*path, value["name"]) if "name" in value else path
        for key, inner in value.items():
            yield (*path, key)
            yield from fields(inner, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, path)


def test_two_ranks_pass_under_mpirun(tmp_path):
    pytest.importorskip("mpi4py")
    of_a_job = tmp_path / "options.yaml"
    of_a_job.write_text(JOB_OPTIONS.format(folder=tmp_path / "statistics"))
    launch = dict(launcher="mpirun", fresh=True, TE_BACKEND_CONFIG=str(of_a_job))
    log, report, checks, suite = run(tmp_path, "--bootstrap", "mpi", **launch)
    assert not (tmp_path / "statistics").exists()
    assert (report["format_version"], report["passed"], report["complete"]) == (1, True, True)
    assert (report["settings"]["launcher"], report["settings"]["tp"]) == ("Open MPI", 2)
    assert report["groups"] == [{"ranks": [0, 1], "shares_a_card": ON_GPU}]
    assert [rank["versions"]["torch"] for rank in report["ranks"]] == [torch.__version__] * 2
    assert "Open MPI" in report["ranks"][1]["versions"]["MPI"]
    released = json.loads((DATA / "release-0.1" / "check.json").read_text())
    assert set(fields(released)) - set(fields(report)) == set()  # Users' scripts read them.

    every_kernel = {f"kernel {name}" for name in kernels.CASES}
    timings = {f"time {name}" for name in ("step", "qkv", "proj", "fc1", "fc2")}
    without_a_peer = {"DDP overlap", "time TE"}
    assert names(checks, "skipped") == without_a_peer | (set() if ON_GPU else every_kernel)
    assert names(checks, "measured") == timings
    assert names(checks, "passed") == set(checks) - timings - names(checks, "skipped")
    assert {"transport", "pipelined sum blockwise", "same gradient norm"} <= set(checks)
    assert {"context p2p", "context all_gather", "context a2a", "experts"} <= set(checks)
    assert re.findall("^checking (.*)", log, re.MULTILINE) == list(checks)
    assert len(set(checks["training with overlap"]["ranks"][1]["figures"]["loss"])) == 6
    assert checks["time fc1"]["ranks"][0]["figures"]["backward_sum"]["overlapped_seconds"] > 0
    assert log.count("these timings show no overlap gain") == 1
    assert "Apex are not installed" not in log  # Megatron's fallbacks are not what runs.

    assert [case.get("name") for case in suite] == list(checks)
    assert (suite.get("tests"), suite.get("failures")) == (str(len(checks)), "0")
    assert len(suite.findall("*/skipped")) == len(names(checks, "skipped"))


@pytest.mark.every_release
def test_one_rank_trains():
    log = preloaded_python("-m", "megatron_plugin", "check", *SMALL)
    assert re.search(r"passed.*loss [\d.]+ to [\d.]+", log) and "FAILED" not in log


def test_replicas_train_with_ddps_overlap(tmp_path):
    overlapped = run(tmp_path, "--tp", 1)[2]["DDP overlap"]
    assert overlapped["status"] == "passed" and "without" in overlapped["detail"]


def test_a_lost_piece_of_context_and_misplaced_rows_of_experts_are_named(tmp_path):
    fault = """
from megatron_plugin.cli.check import schedules
from te_backend.ops.moe.token_permutation import TokenPermutation
from te_backend.parallel.context.strategies import Ring
schedules.CASES.clear()
if is_faulty:
    Ring.sum_shares = lambda *args, real=Ring.sum_shares: real(*args).roll(1, 0)
    real = TokenPermutation.of_chunks
    TokenPermutation.of_chunks = lambda sizes, order, rows: real(sizes, order.flip(0), rows)
"""
    assert names(run(tmp_path, fault=fault)[2], "failed") == {"context p2p", "experts"}


def test_a_wrong_sum_and_then_an_exception_name_their_rank(tmp_path):
    fault = """
def loses_a_row(own, others, output, real=overlap.sum_parts):
    real(own, others, output)
    output[-1] = own[-1]
def refuses(*args):
    raise RuntimeError("planted")
if is_faulty:
    overlap.sum_parts, overlap._reduce_scatter_in_pipeline = loses_a_row, refuses
"""
    log, report, checks, suite = run(tmp_path, fault=fault)
    sums = {f"ring sum{how} {recipe}" for how in ("", " aggregated") for recipe in kernels.RECIPES}
    assert names(checks, "failed") == {*sums, "pipelined sum bf16"}
    assert all(checks[name]["failed_ranks"] == [1] for name in names(checks, "failed"))
    assert checks["pipelined sum bf16"]["detail"] == "rank 1: RuntimeError: planted"
    assert not report["passed"] and not report["complete"]
    assert "FAILED ring sum bf16 on rank 1;" in log
    assert len(suite.findall("*/failure")) == len(sums) + 1


def test_a_fallback_is_no_pass_and_a_dead_rank_is_named(tmp_path):
    fault = """
userbuffers_comm._connect = lambda *_: "planted"
def dies(self, *args, real=userbuffers_comm.UserbuffersComm.matmul_reduce):
    if is_faulty:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, *args)
userbuffers_comm.UserbuffersComm.matmul_reduce = dies
"""
    log, _, checks, _ = run(tmp_path, fault=fault)
    gathers = {
        f"{name} {r}" for name in schedules.CASES if "gather" in name for r in kernels.RECIPES
    }
    assert names(checks, "fallback") == {"transport", *gathers}
    assert "rank 1: no answer" in checks["ring sum bf16"]["detail"]
    assert "FAILED ring sum bf16 on rank 1\n" in log


def test_a_rank_that_hangs_is_named(tmp_path):
    fault = "if is_faulty: machine.describe = lambda _: time.sleep(500)"
    _, report, checks, _ = run(tmp_path, "--timeout", 2, fault=fault, launcher="mpirun")
    assert 1 in checks["devices"]["failed_ranks"] and not report["complete"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 0", "argument --tp: '0' is not a whole number"),
        ("--recipe mxfp8", "invalid choice: 'mxfp8'"),
        ("--hidden 64", "unrecognized arguments: --hidden"),
        ("--tp 2", "--tp 2 does not divide the world size, which is 1"),
        ("--json {folder}/absent/a", "absent/a: No such file or directory"),
        ("--junit {folder}", "Is a directory"),
        ("--json {folder}/a --junit {folder}/a", "name the same file"),
    ],
)
def test_a_bad_command_ends_with_one_line(tmp_path, flags, message):
    flags = flags.format(folder=tmp_path).split()
    [line] = python("-m", "megatron_plugin", "check", *flags, check=False, fresh=True).splitlines()
    assert line.startswith("error: ") and message in line


def test_every_kernel_agrees_with_its_reference(device):
    outcomes = {name: kernels.compare(name, torch.device(device)) for name in kernels.CASES}
    assert {name: each for name, each in outcomes.items() if each.status != "passed"} == {}


@pytest.mark.parametrize("form", ["plain", "transposed"])
def test_a_wrong_kernel_fails(monkeypatch, device, form):
    real, calls = norm.norm_forward, []

    def wrong_at_first(*args):
        output, saved = real(*args)
        calls.append(args)
        if len(calls) == 1:
            (output.plain if form == "plain" else output.transposed.data.view(torch.uint8))[0] = 0
        return output, saved

    monkeypatch.setattr(norm, "norm_forward", wrong_at_first)
    assert kernels.compare("norm", torch.device(device)).status == "failed"


def test_soft_capping_that_passes_an_installed_flash4_by_fails(monkeypatch, device):
    monkeypatch.setattr(kernels, "runs_hopper_kernels", lambda _: True)
    monkeypatch.setattr(flash4, "is_installed", lambda: True)
    monkeypatch.setitem(choice.KERNELS, "flash4", flash4.KERNEL._replace(objection=lambda *_: "no"))
    with pytest.raises(RuntimeError, match="fell back from flash4"):
        kernels.compare("soft-capped attention", torch.device(device))


def test_every_gemm_has_settled_on_an_algorithm_before_a_step_is_timed():
    calls = gemm_plan.USES_BEFORE_TUNING + gemm_trial.FINALISTS * gemm_trial.ROUNDS
    assert (model.STEPS["cuda"][0] - 1) * model.MICROBATCHES > calls


def test_nan_is_never_within_a_bound():
    assert within([0.0, math.nan, 0.5], 1).status == "failed"


def test_only_the_rank_with_other_versions_is_flagged():
    machines = [{"versions": {"NCCL": version}} for version in ("2.28", "2.27", "2.28")]
    outcomes = [machine.compare_versions(machines, rank) for rank in range(3)]
    assert [each.status for each in outcomes] == ["passed", "warning", "passed"]
    assert outcomes[1].detail == "NCCL is 2.27, but 2.28 elsewhere"


@pytest.mark.parametrize(
    ("hosts", "tp"), [("a" * 16, 8), ("aaaabbbb", 4), ("aaaaaabb", 2), ("abab", 1), ("aaa", 1)]
)
def test_the_default_group_fits_a_node(hosts, tp):
    assert machine.default_tp(list(hosts)) == tp


def test_ranks_are_named_in_runs():
    assert (name_ranks([3]), name_ranks([5, 0, 1, 2])) == ("rank 3", "ranks 0-2, 5")
