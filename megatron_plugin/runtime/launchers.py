"""Gives a job that mpirun or srun started the variables that torchrun would have set."""

import os
import re
import socket
import struct
import zlib
from typing import NamedTuple

from megatron_plugin.runtime.refusal import Refusal

LOOPBACK = "127.0.0.1"
PORTS = range(20000, 32768)  # below those that Linux hands to outgoing connections
SPECIAL_SLURM_STEPS = 0xFFFFFFF0  # from here up: the batch script, and salloc's shell

_reserved: list[socket.socket] = []


class _Job(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int
    address: str | None  # rank 0's, if the launcher tells
    number: int | None  # the same on every rank, and another in every other job


def adopt_launcher() -> str:
    """Sets RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, where they are missing.

    Returns "torchrun", "Open MPI", "MPICH", "srun" or "none".
    """
    # The innermost launcher counts: srun starts mpirun's daemons, and either may start torchrun.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    job = _open_mpi() or _mpich() or _srun()
    # With another world size, something between the launcher and us has made the ranks.
    if job is None or int(os.environ.get("WORLD_SIZE") or job.size) != job.size:
        return "none"
    # A rank that was handed a single GPU, as by --gpus-per-task=1, knows it as device 0.
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    local_rank = 0 if devices and "," not in devices else job.local_rank
    _fill(RANK=job.rank, WORLD_SIZE=job.size, LOCAL_RANK=local_rank)

    address, port = os.environ.get("MASTER_ADDR") or job.address, os.environ.get("MASTER_PORT")
    if not port and job.size == 1:
        port = _reserve_port()
    elif not port and job.number is not None:
        port = str(PORTS[job.number % len(PORTS)])
    if not (address and port):
        address, port = _ask_over_mpi(job, address, port)
    _fill(MASTER_ADDR=address, MASTER_PORT=port)
    return job.launcher


def _fill(**values: object) -> None:
    os.environ.update({key: str(value) for key, value in values.items() if not os.environ.get(key)})


def _numbers(*names: str) -> list[int] | None:
    values = [os.environ.get(name, "") for name in names]
    return [int(value) for value in values] if all(map(str.isdecimal, values)) else None


def _open_mpi() -> _Job | None:
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    if not (numbers := _numbers(*(f"OMPI_COMM_WORLD_{name}" for name in names))):
        return None
    rank, size, local_rank, local_size = numbers
    name = os.environ.get("PMIX_NAMESPACE")
    number = zlib.crc32(name.encode()) if name else None
    address = LOOPBACK if local_size == size else None
    return _Job("Open MPI", rank, size, local_rank, address, number)


def _mpich() -> _Job | None:
    # srun sets the first two as well, but only MPICH's launcher sets the others.
    if not (numbers := _numbers("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")):
        return None
    rank, size, local_rank, local_size = numbers
    if local_size != size:
        return _Job("MPICH", rank, size, local_rank, None, None)
    return _Job("MPICH", rank, size, local_rank, LOOPBACK, _mpich_daemon())


def _mpich_daemon() -> int | None:
    """MPICH names no job, but all ranks on a node inherit a socket from one process."""
    try:
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link:
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except (KeyError, OSError, AttributeError):  # no such socket, or not Linux
        return None
    return struct.unpack("3i", credentials)[0] or None


def _srun() -> _Job | None:
    # An sbatch script has a rank and a task count too, but no step.
    names = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_NODES", "JOB_ID", "STEP_ID")
    if not (numbers := _numbers(*(f"SLURM_{name}" for name in names))):
        return None
    rank, size, local_rank, nodes, job, step = numbers
    if step >= SPECIAL_SLURM_STEPS or "SLURM_PTY_PORT" in os.environ:  # a command typed in a shell
        return None
    # The first of "gpu[08-11,14],spare" is gpu08.
    hosts = re.sub(r"\[(\w+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    address = LOOPBACK if nodes == 1 else hosts.split(",")[0] or None
    # The factor shares no divisor with the number of ports, so neighbouring jobs never meet.
    return _Job("srun", rank, size, local_rank, address, job * 101 + step)


def _reserve_port() -> str:
    """A socket that is bound but not listening keeps the port from others, yet not from torch."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    _reserved.append(holder)
    return str(holder.getsockname()[1])


def _ask_over_mpi(job: _Job, address: str | None, port: str | None) -> tuple[str, str]:
    from te_backend.parallel.tensor.bootstrap import mpi_world

    missing = [] if address else ["MASTER_ADDR to the host of rank 0"]
    missing += [] if port else ["MASTER_PORT to a free port there"]
    advice = f"{job.launcher} does not say where ranks meet: set {' and '.join(missing)}"
    try:
        world = mpi_world()
    except ImportError as error:
        raise Refusal(f"{advice}, on every rank. MPI could tell, but {error}") from None
    if (world.rank, world.size) != (job.rank, job.size):
        raise Refusal(f"{advice}, on every rank. mpi4py loads another MPI than the launcher's")
    first = os.environ["RANK"] == "0"
    offer = (address or socket.gethostname(), port or _reserve_port()) if first else None
    return next(filter(None, world.allgather(offer)))
