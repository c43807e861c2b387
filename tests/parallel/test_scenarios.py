"""Overlap and amax reduction in launched jobs: on the host transport, or on one shared GPU."""

import re
from pathlib import Path

import pytest
from parallel.scenarios import SCENARIOS
from support.jobs import python

PROGRAM = Path(__file__).with_name("scenarios.py")


def digests(log):
    return dict(re.findall(r"passed (\w+) (\w+)", log))


@pytest.mark.parametrize(
    ("launcher", "ranks", "bootstrap"),
    [("torchrun", 2, "gloo"), ("torchrun", 4, "nccl"), ("mpirun", 2, "nccl"), ("mpirun", 4, "mpi")],
)
def test_every_scenario(launcher, ranks, bootstrap):
    log = python(PROGRAM, bootstrap, ranks=ranks, launcher=launcher, check=False)
    print(*re.findall("passed .*", log), sep="\n")
    assert list(digests(log)) == [function.__name__ for function in SCENARIOS], log[-6000:]
    assert re.search(r"PeerError: rank 1 has stalled, and rank \d has waited 3 s", log), log[-6000:]
    assert "computed from missing data: " not in re.sub(r"print\(.*", "", log)


@pytest.mark.gpu
def test_the_number_of_hardware_queues_changes_no_bit():
    results = []
    for queues in (None, "1", "32"):
        log = python(
            *(PROGRAM, "nccl", "delays_change_no_bit"),
            ranks=2,
            check=False,
            CUDA_DEVICE_MAX_CONNECTIONS=queues,
        )
        results.append(digests(log))
    assert results[0] and results[0] == results[1] == results[2]
