"""How the ranks of a group trade a few small values before they share buffers."""

import contextlib
import functools
import pickle
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist

BACKENDS = ("nccl", "gloo", "mpi")


@dataclass(frozen=True)
class Bootstrap:
    """An all-gather and a barrier between the hosts of one group.

    Attributes:
        rank: This process's place in the group.
        ranks: The global rank at each place.
        all_gather: Takes a small picklable value, and returns every rank's, in the group's order.
    """

    rank: int
    ranks: tuple[int, ...]
    all_gather: Callable[[Any], list[Any]]

    def barrier(self) -> None:
        self.all_gather(None)  # unlike NCCL's own barrier, it never has to guess the device


def bootstrap_for(group: dist.ProcessGroup, backend: str) -> Bootstrap:
    """Every member of `group` calls this, and nobody else needs to.

    "nccl" uses the group itself, whatever its backend. "gloo" and "mpi" connect its ranks anew.
    MPI itself starts only once every rank of the job has asked for it, each for its own group.
    """
    if backend not in BACKENDS:
        raise ValueError(f"the bootstrap backend is {backend!r}; choose nccl, gloo or mpi")
    own = Bootstrap(
        group.rank(),
        tuple(dist.get_process_group_ranks(group)),
        functools.partial(_gather_in_group, group),
    )
    if backend == "nccl":
        return own
    return Bootstrap(
        own.rank, own.ranks, _over_gloo(group) if backend == "gloo" else _over_mpi(own)
    )


def prepare_bootstrap(backend: str) -> None:
    """Every rank of the job calls this at about one time. Left to a group's first exchange, MPI's
    start would wait for pipeline stages that are themselves waiting for that group."""
    if backend == "mpi" and not dist.is_torchelastic_launched():
        with contextlib.suppress(ImportError):  # `bootstrap_for` says what is missing
            mpi_world()


def missing_ranks(group: dist.ProcessGroup, timeout_seconds: float) -> list[int]:
    """Waits for every member to make this call. Returns the global ranks that did not."""
    store = group.get_group_store()
    count = store.add(f"te_backend/roll_calls/{group.rank()}", 1)
    keys = {
        rank: f"te_backend/roll_call{count}/{rank}" for rank in dist.get_process_group_ranks(group)
    }
    store.set(keys[dist.get_rank()], "")
    deadline = time.monotonic() + timeout_seconds
    while not store.check(list(keys.values())) and time.monotonic() < deadline:
        time.sleep(0.02)
    return [rank for rank, key in keys.items() if not store.check([key])]


@functools.cache
def mpi_world() -> Any:
    """MPI's world communicator. It starts MPI, or raises ImportError."""
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(f"mpi4py is missing ({error}); run `pip install mpi4py`") from error
    except RuntimeError as error:
        raise ImportError("mpi4py finds no MPI library; put it on LD_LIBRARY_PATH") from error
    _abort_mpi_on_failure()
    return MPI.COMM_WORLD


def _abort_mpi_on_failure() -> None:
    """Or a rank that fails waits in MPI_Finalize for peers that are waiting for it."""
    from mpi4py.run import set_abort_status

    report, leave = sys.excepthook, sys.exit

    def excepthook(*error: Any) -> None:
        set_abort_status(1)
        report(*error)

    def exit(status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            set_abort_status(SystemExit(status))
        leave(status)

    sys.excepthook, sys.exit = excepthook, exit


def _gather_in_group(group: dist.ProcessGroup, value: Any) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def _over_gloo(group: dist.ProcessGroup) -> Callable[[Any], list[Any]]:
    # `new_group` needs either the whole job, or members that are all in equally many groups.
    store = group.get_group_store()
    count = store.add(f"te_backend/bootstraps/{group.rank()}", 1)
    store = dist.PrefixStore(f"te_backend/bootstrap{count}", store)
    gloo: Any = dist.ProcessGroupGloo(store, group.rank(), group.size(), dist.default_pg_timeout)

    def gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(gloo.size())]
        gloo.allgather([parts], [tensor]).wait()
        return parts

    def all_gather(value: Any) -> list[Any]:
        data = pickle.dumps(value)
        longest = max(map(int, gather(torch.tensor([len(data)], device="cpu"))))
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(bytes(part.tolist())) for part in gather(padded)]

    return all_gather


def _over_mpi(own: Bootstrap) -> Callable[[Any], list[Any]]:
    # The ranks refuse together, since MPI would wait for ever for one that had refused alone.
    for rank, problem in zip(own.ranks, own.all_gather(_why_not_mpi()), strict=True):
        if problem:
            raise RuntimeError(
                f"rank {rank} cannot bootstrap over MPI: {problem}. "
                "Or set tp_comm_bootstrap_backend to nccl or gloo, which need no MPI"
            )
    world = mpi_world()
    return world.Create_group(world.group.Incl(own.ranks)).allgather


def _why_not_mpi() -> str | None:
    advice = "start every rank with the mpirun of the MPI that mpi4py loads, or with srun"
    if dist.is_torchelastic_launched():  # asked first: starting MPI here can abort the process
        return f"torchrun started it, so MPI's world is not torch's; {advice}"
    try:
        world = mpi_world()
    except ImportError as error:
        return str(error)
    if (world.rank, world.size) != (dist.get_rank(), dist.get_world_size()):
        return (
            f"it is rank {world.rank} of {world.size} in MPI's world, but rank {dist.get_rank()} "
            f"of {dist.get_world_size()} in torch's; {advice}"
        )
    return None
