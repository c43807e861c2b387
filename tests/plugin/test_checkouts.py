"""Megatron-LM's own pretrain_gpt.py, unedited, from each checkout that `MEGATRON_LM` names."""

import os
import re
import shlex
import site
import sys
import sysconfig
from pathlib import Path

import pytest
from support.jobs import TINY, free_port, losses, python, search_path

CHECKOUTS = [
    Path(path).resolve() for path in os.environ.get("MEGATRON_LM", "").split(os.pathsep) if path
]
JOB = f"""
    {TINY} --num-layers 2 --global-batch-size 4 --mock-data --bf16 --fp8-format hybrid
    --fp8-recipe delayed --fp8-amax-history-len 3 --fp8-amax-compute-algo max --swiglu
    --normalization RMSNorm --disable-bias-linear --position-embedding-type rope --num-experts 2
    --moe-layer-freq [0,1] --moe-grouped-gemm --use-distributed-optimizer
"""
IN_FP8 = "te-backend: linear layers compute in FP8 (delayed scaling, hybrid)"

pytestmark = pytest.mark.skipif(
    not CHECKOUTS, reason="needs Megatron-LM: set MEGATRON_LM to the paths of its checkouts"
)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    # A checkout builds its dataset helper with these two, which may belong to another Python.
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    for name, line in {
        "python3": f'exec {shlex.quote(sys.executable)} "$@"',
        "python3-config": f"echo {suffix}",
    }.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    if not any(Path(place, "te_backend_startup.pth").exists() for place in site.getsitepackages()):
        start_up = "import megatron_plugin.startup\nmegatron_plugin.startup.install()\n"
        (folder / "sitecustomize.py").write_text(start_up)
    return dict(
        PATH=os.pathsep.join([str(folder), os.environ["PATH"]]),
        PYTHONPATH=os.pathsep.join([str(folder), search_path(with_te=False)]),
        fresh=True,
        MAKEFLAGS=None,
        NCCL_ALGO="Ring",  # --deterministic-mode asks for these two.
        NVTE_ALLOW_NONDETERMINISTIC_ALGO="0",
    )


@pytest.fixture
def launch(environment):
    """Runs a checkout's script under torchrun."""

    def run(checkout, flags, ranks=1, **variables):
        script = checkout / "pretrain_gpt.py"
        log = python(script, *f"{JOB} {flags}".split(), ranks=ranks, **environment, **variables)
        # The wheel is installed too, so this shows whose Megatron has run.
        assert re.search(f"Entering directory .{re.escape(str(checkout))}/megatron/core", log)
        assert log.count(IN_FP8) == 1 and "Megatron's own code runs" not in log
        return log

    return run


@pytest.mark.parametrize("checkout", CHECKOUTS, ids=lambda path: path.name)
def test_it_trains_saves_and_resumes_under_either_switch(launch, checkout, tmp_path):
    flags = f"--deterministic-mode --save {tmp_path} --save-interval 3"
    whole = losses(launch(checkout, flags, TE_BACKEND="1"))
    assert list(whole) == [1, 2, 3, 4, 5, 6] and whole[6] < whole[1]

    by_spec = "--spec megatron_plugin get_gpt_layer_spec"
    log = launch(checkout, f"--deterministic-mode --load {tmp_path} --ckpt-step 3 {by_spec}")
    resumed = losses(log)
    # For a launch's second step, these trainers log the mean of its first two.
    assert list(resumed) == [4, 5, 6] and (resumed[4], resumed[6]) == (whole[4], whole[6])


def test_two_ranks_overlap_tensor_parallel_communication(launch):
    flags = "--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap"
    log = launch(CHECKOUTS[0], flags, ranks=2, TE_BACKEND="1")
    assert losses(log)[6] < losses(log)[1]
    assert "te-backend: tensor-parallel communication overlaps the GEMMs" in log


@pytest.mark.parametrize("checkout", CHECKOUTS, ids=lambda path: path.name)
def test_a_refused_job_hears_all_its_problems_at_once(environment, checkout):
    flags = f"{JOB} --fp8-recipe mxfp8 --symmetric-ar-type one_shot".split()
    script = checkout / "pretrain_gpt.py"
    # An older script refuses only after the rendezvous. A launcher would add a traceback.
    place = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    log = python(script, *flags, check=False, TE_BACKEND="1", **place, **environment)
    message = log[log.index("error: this job has 2 problems:") :]
    assert "fp8_recipe='mxfp8'" in message and "symmetric_ar_type" in message
    assert len(message.splitlines()) == 3 and "Traceback" not in log
