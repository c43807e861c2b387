"""The pool's default limit, on a mock node with 1,024 GiB and eight GPUs."""

import os

import pytest
import torch

from te_backend.offload import host_memory
from te_backend.offload.pool import shared_pool

GIB = 2**30
JOB = "slurm/job_7"


@pytest.mark.parametrize(
    ("visible", "environment", "cgroup", "limits", "expected"),
    [
        (8, {}, "0::/", {}, 64),
        (1, {}, "0::/", {"memory.max": "max"}, 64),
        (1, {"LOCAL_WORLD_SIZE": "16"}, "0::/", {}, 32),
        (2, {}, "0::/", {"memory.max": 100 * GIB}, 25),
        (1, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "0::/", {"memory.max": 80 * GIB}, 10),
        (
            1,
            {"SLURM_STEP_TASKS_PER_NODE": "4(x12),2"},
            f"0::/{JOB}/step_0/task_1",
            {f"{JOB}/memory.max": 160 * GIB, f"{JOB}/step_0/task_1/memory.max": "max"},
            20,
        ),
        (1, {}, "3:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 48 * GIB}, 24),
        (8, {}, "4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_a_rank_pins_half_of_its_share(
    monkeypatch, tmp_path, visible, environment, cgroup, limits, expected
):
    files = {f"driver/nvidia/gpus/{gpu}/information": "" for gpu in range(8)}
    for name, text in (files | limits | {"self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "PROC", tmp_path)
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1024, "SC_PAGE_SIZE": GIB}.get)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    for name in host_memory.RANKS_ON_NODE:
        monkeypatch.setenv(name, environment.get(name, ""))
    assert shared_pool.__wrapped__(torch.device("cpu"), None, False)._limit == expected * GIB
