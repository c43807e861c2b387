import pytest
from support.jobs import MPIRUN, ROOT, has_open_mpi, losses, preloaded_python
from support.shell import shell

MODELS = ("llama3", "gpt3", "qwen3-moe", "deepseek-v3")
HYBRID = "--spec megatron_plugin hybrid_stack_spec --hybrid-layer-pattern *-*E"


@pytest.mark.parametrize(
    ("name", "extra"), [*((name, "") for name in MODELS), ("qwen3-moe", HYBRID)]
)
def test_an_example_trains(name, extra):
    flags = (ROOT / "examples" / f"{name}.flags").read_text().split()
    shorter = f"--train-iters 3 --micro-batch-size 1 --lr 1e-3 {extra}".split()
    log = preloaded_python("-m", "megatron_plugin", "pretrain", *flags, *shorter)
    assert "te-backend: linear layers compute in FP8" in log
    assert losses(log)[3] < losses(log)[1]


def test_the_torchrun_script_checks_and_trains():
    log = shell("examples/torchrun.sh --num-layers 1 --seq-length 32", ROOT)
    assert "ring gather" in log and len(losses(log)) == 10


def test_the_mpirun_script_starts_both_commands_on_each_rank(tmp_path):
    """The commands themselves run under mpirun in the tests of `check` and of overlap."""
    if not has_open_mpi():
        pytest.skip("needs Open MPI's mpirun, which Debian has in openmpi-bin")
    stand_in = tmp_path / "te-backend"
    stand_in.write_text('#!/bin/sh\necho "$OMPI_COMM_WORLD_RANK $CUDA_DEVICE_MAX_CONNECTIONS $*"\n')
    stand_in.chmod(0o755)
    mpirun = " ".join([*MPIRUN.split(), "--host", "localhost:2"])
    log = shell(f"PATH={tmp_path}:$PATH examples/mpirun.sh --lr 0.5", ROOT, MPIRUN=mpirun)
    flags = " ".join((ROOT / "examples" / "overlap.flags").read_text().split())
    commands = ("check", f"pretrain {flags} --lr 0.5")
    assert {f"{rank} 1 {command}" for rank in "01" for command in commands} <= {*log.splitlines()}
