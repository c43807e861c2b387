"""How much of the host's memory falls to one rank."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# From torchrun, Open MPI, MPICH and srun. Slurm's is a list such as "8(x2),4".
RANKS_ON_NODE = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def share_of_memory() -> int:
    """In bytes. The machine's memory goes to all of its GPUs, seen or not, and a cgroup's to the
    ranks of this job. A rank may see only its own GPU, as under `--gpus-per-task=1`."""
    counts = ",".join(os.environ.get(name, "") for name in RANKS_ON_NODE)
    ranks = max(1, torch.cuda.device_count(), *map(int, re.findall(r"(?:^|,)(\d+)", counts)))
    gpus = len(list(PROC.glob("driver/nvidia/gpus/*")))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([memory // max(ranks, gpus), *(limit // ranks for limit in _cgroup_limits())])


def _cgroup_limits() -> Iterator[int]:
    """Of this process's cgroup and of all above it, in either version of the hierarchy."""
    listing = PROC / "self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, name = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            # A container mounts only its own part, and "max" means that there is no limit.
            with contextlib.suppress(OSError, ValueError):
                yield int((root / group / name).read_text())
