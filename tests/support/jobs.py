"""Whole programs, started as a user would start them."""

import functools
import multiprocessing.connection
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from support import forked, warm

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
TINY = """
    --num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --micro-batch-size 2 --global-batch-size 8 --train-iters 6
    --lr 3e-3 --tokenizer-type NullTokenizer --vocab-size 256 --log-interval 1
    --eval-iters 1 --eval-interval 3 --num-workers 0
"""
# Megatron takes Muon from an optional package. torch's own serves as well here.
WITH_TORCHS_MUON = """
import torch
from megatron.core import optimizer
from megatron_plugin.cli import main

def make_state(muon, config=None):
    for weight in (weight for group in muon.param_groups for weight in group["params"]):
        muon.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))

optimizer.HAVE_EMERGING_OPTIMIZERS = True
vars(optimizer._EMERGING_OPTIMIZERS["muon"]).update(
    optimizer_cls=torch.optim.Muon,
    config_to_cls=None,
    config_to_kwargs=lambda *_: {},
    init_state_fn=make_state,
)
main()
"""
# NCCL refuses two ranks on one GPU of one host, so each claims a host of its own.
SHARE_THE_GPU = 'NCCL_HOSTID="rank${RANK:-$OMPI_COMM_WORLD_RANK}" LOCAL_RANK=0 exec "$@"'
# Its own time limit ends the ranks too, which killing mpirun would not.
MPIRUN = """
    mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 580
    --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo
    --mca mpi_yield_when_idle 1
"""


@functools.cache
def has_open_mpi():
    if not shutil.which("mpirun"):
        return False
    return "Open MPI" in subprocess.run(["mpirun", "-V"], capture_output=True, text=True).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve_a_store():
    """For ranks to meet in. They would poll a file, and back off for 0.5 s from a late rank 0."""
    listener = socket.create_server(("127.0.0.1", 0))
    return torch.distributed.TCPStore(
        *listener.getsockname(),
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def search_path(with_te):
    """A `PYTHONPATH` for the programs among the tests."""
    paths = [with_te and os.environ["TE_PATH"], ROOT, ROOT / "tests", os.environ.get("PYTHONPATH")]
    return os.pathsep.join(map(str, filter(None, paths)))


def _launch(launcher, ranks):
    if launcher == "mpirun":
        if not has_open_mpi():
            pytest.skip("needs Open MPI's mpirun, which Debian has in openmpi-bin")
        return [*MPIRUN.split(), "--host", f"localhost:{ranks}", "-np", str(ranks)]
    assert launcher == "torchrun", launcher
    port = free_port()
    flags = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port} --no-python"
    return [sys.executable, "-m", "torch.distributed.run", *flags.split()]


def environment_with(**variables):
    """None takes a variable out."""
    merged = {**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": "1", **variables}
    return {name: value for name, value in merged.items() if value is not None}


def python(
    *arguments, ranks=None, launcher="torchrun", check=True, wrapper=(), fresh=False, **variables
):
    """All that the program printed. With `ranks`, it runs under "torchrun" or "mpirun".

    Unless it is to be `fresh` or has a `wrapper`, it may find torch already imported.
    """
    if not (fresh or wrapper):
        variables |= warm.variables()
    command = [*wrapper, sys.executable, *map(str, arguments)]
    if ranks:
        share = ["sh", "-c", SHARE_THE_GPU, "sh"] if torch.cuda.is_available() else []
        command = [*_launch(launcher, ranks), *share, *command]
    return run(command, environment_with(**variables), ROOT, check)


def start_ranks(arguments, ranks, log, **variables):
    """The processes of a program, with the variables that torchrun would give them."""
    places, store = [{}], serve_a_store() if ranks else None
    if ranks:
        job = dict(WORLD_SIZE=str(ranks), MASTER_ADDR=store.host, MASTER_PORT=str(store.port))
        job["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        places = [
            dict(job, RANK=str(rank), LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}")
            for rank in range(ranks)
        ]
    arguments = list(map(str, arguments))
    environments = [environment_with(**place | variables) for place in places]
    started = [forked.start(arguments, each, ROOT, log) for each in environments]
    for process in started:
        process.store = store  # It serves for as long as somebody holds it.
    return started


def preloaded_python(*arguments, ranks=None, check=True, **variables):
    """As `python`, but far faster, for a program that does not mind Megatron being imported."""
    with tempfile.NamedTemporaryFile("r") as log:
        processes = start_ranks(arguments, ranks, log.name, **variables)
        deadline = time.monotonic() + 600
        try:
            while time.monotonic() < deadline and (
                running := [process.sentinel for process in processes if process.is_alive()]
            ):
                if any(process.exitcode for process in processes):  # The others may wait for it.
                    deadline = min(deadline, time.monotonic() + 20)
                multiprocessing.connection.wait(running, deadline - time.monotonic())
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        output = log.read()
    assert all(code == 0 for code in codes) == check, output[-6000:]
    return output


def run(command, environment, folder, check=True, timeout=600):
    """All that the command printed. It must succeed, or without `check` fail."""
    job = subprocess.run(
        command,
        env={name: value for name, value in environment.items() if value is not None},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert (job.returncode == 0) == check, job.stdout[-6000:]
    return job.stdout


def pretrain(flags, **settings):
    start = python if "launcher" in settings else preloaded_python
    return start("-m", "megatron_plugin", "pretrain", *f"{TINY} {flags}".split(), **settings)


def losses(log):
    found = re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", log)
    return {int(step): float(loss) for step, loss in found}
