"""Runs a function in real processes: over gloo, or over NCCL on one shared GPU."""

import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from support import forked
from support.jobs import serve_a_store


def run_ranks(count, function, *args):
    """Each rank's result of `function(*args)`."""
    method, store = forked.context().get_start_method(), serve_a_store()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _main, (count, store.port, folder, function, args), count, start_method=method
        )
        return [torch.load(Path(folder, f"{rank}.pt"), "cpu") for rank in range(count)]


def _main(rank, count, port, folder, function, args):
    # NCCL refuses two ranks on one GPU of one host, so each claims a host of its own.
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        store=store,
        rank=rank,
        world_size=count,
        timeout=timedelta(seconds=180),
    )
    torch.save(function(*args), Path(folder, f"{rank}.pt"))
    # Ranks meet in the store, since NCCL takes an exit during its own barrier for a crash.
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    store.set(f"done{rank}", "")
    store.wait([f"done{other}" for other in range(count)])
    for child in multiprocessing.active_children():  # a save on megatron-core 0.16 leaves one
        child.kill()
    os._exit(0)  # NCCL waits for ever to shut down while a captured graph lives
