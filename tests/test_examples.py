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
    shorter = f"--train-iters 5 --micro-batch-size 1 --seq-length 64 --lr 1e-3 {extra}".split()
    log = preloaded_python("-m", "megatron_plugin", "pretrain", *flags, *shorter)
    assert "te-backend: linear layers compute in FP8" in log
    assert losses(log)[5] < losses(log)[1]


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_a_launch_script_checks_and_trains(launcher):
    if launcher == "mpirun" and not has_open_mpi():
        pytest.skip("needs Open MPI's mpirun, which Debian has in openmpi-bin")
    mpirun = " ".join([*MPIRUN.split(), "--host", "localhost:2"])
    log = shell(f"examples/{launcher}.sh --num-layers 1 --seq-length 32", ROOT, MPIRUN=mpirun)
    assert "ring gather" in log and len(losses(log)) == 10
