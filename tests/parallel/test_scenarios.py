"""Overlap and amax reduction in launched jobs: on the host transport, or on one shared GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from parallel.scenarios import SCENARIOS
from support.jobs import python

PROGRAM = Path(__file__).with_name("scenarios.py")
EVERY_SCENARIO = [function.__name__ for function in SCENARIOS]
# The launcher and the bootstrap have no part in a transfer, so these run once for each rank count.
TRANSFERS = (
    "every_schedule_matches_plain_collectives",
    "odd_shapes_and_frozen_weights",
    "delays_change_no_bit",
    "ten_thousand_exchanges_lose_nothing",
    "a_flag_that_is_seldom_used_keeps_no_old_ticket",
    "every_cut_of_the_ring_gives_the_same_results",
)
THOSE_THAT_CONNECT = [name for name in EVERY_SCENARIO if name not in TRANSFERS]


def digests(log):
    return dict(re.findall(r"passed (\w+) (\w+)", log))


@pytest.mark.parametrize(
    ("launcher", "ranks", "bootstrap", "names"),
    [
        ("torchrun", 2, "gloo", EVERY_SCENARIO),
        ("mpirun", 4, "mpi", EVERY_SCENARIO),
        ("torchrun", 4, "nccl", THOSE_THAT_CONNECT),
        ("mpirun", 2, "nccl", THOSE_THAT_CONNECT),
    ],
    ids=["torchrun-2-gloo", "mpirun-4-mpi", "torchrun-4-nccl", "mpirun-2-nccl"],
)
def test_every_scenario(launcher, ranks, bootstrap, names):
    log = python(PROGRAM, bootstrap, *names, ranks=ranks, launcher=launcher, check=False)
    print(*re.findall("passed .*", log), sep="\n")
    assert list(digests(log)) == names, log[-6000:]
    assert re.search(r"PeerError: rank 1 has stalled, and rank \d has waited 3 s", log), log[-6000:]
    assert "computed from missing data: " not in re.sub(r"print\(.*", "", log)


@pytest.mark.parametrize(
    "namespaces",
    [pytest.param("", marks=pytest.mark.gpu), "--ipc --pid --fork --kill-child --mount-proc"],
    ids=["default", "containall"],
)
def test_each_rank_may_be_in_a_rootless_container_of_its_own(namespaces):
    """These are the namespaces that Apptainer makes when srun starts it once for each rank."""
    container = ["unshare", "--user", "--map-current-user", "--mount", *namespaces.split()]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs user namespaces")
    name = "all_fall_back_where_a_buffer_does_not_fit"  # It ends with an overlapped step.
    log = python(PROGRAM, "nccl", name, ranks=2, wrapper=container, check=False)
    assert list(digests(log)) == [name] and "PeerError: rank 1 has stalled" in log, log[-6000:]


@pytest.mark.gpu
def test_the_number_of_hardware_queues_changes_no_bit():
    results = []
    for queues in (None, "1", "32"):
        log = python(
            PROGRAM,
            "nccl",
            "delays_change_no_bit",
            ranks=2,
            check=False,
            CUDA_DEVICE_MAX_CONNECTIONS=queues,
        )
        results.append(digests(log))
    assert results[0] and results[0] == results[1] == results[2]
