"""Ranks that die, stop or disagree. No launcher runs them, since it would end the survivors."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import forked
from support.jobs import ROOT, environment_with, search_path

TIMEOUT = 5


def segments_made_by(pids):
    """The mode of each System V segment."""
    names, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
    segments = (dict(zip(names, row, strict=True)) for row in rows)
    return [int(one["perms"], 8) for one in segments if int(one["cpid"]) in pids]


def rank_main(rank, size, folder, fault):
    from support.overlap import DEVICE, make_model, step

    from te_backend.parallel.tensor.userbuffers import Userbuffers
    from te_backend.parallel.tensor.userbuffers_comm import UserbuffersKey

    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size
    )
    key = UserbuffersKey(dist.group.WORLD, "nccl", 600 if fault == "killed" else TIMEOUT)
    model = make_model(key.group, "tensorwise", key)
    dist.barrier()
    if fault == "absent" and rank == size - 1:
        return
    step(model, 64)[0].sum().item()
    modes = segments_made_by({os.getpid()})
    assert modes and all(mode & 0o777 == 0o600 for mode in modes)
    assert DEVICE.type == "cpu" or torch.cuda.is_initialized()

    guilty = rank == size - 1
    if guilty and fault in ("killed", "stopped"):  # in the midst of an exchange
        Userbuffers.hand_over = lambda *_: os.kill(
            os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP
        )
    tokens = 32 if guilty and fault == "fewer tokens" else 64
    total = step(model, tokens)[0].sum().item()
    print("finished with", total)


@pytest.mark.parametrize(
    ("size", "fault", "message"),
    [
        (2, "killed", "rank 1 has exited"),
        (4, "killed", "rank 3 has exited"),
        (3, "stopped", "rank 2 has stalled"),
        (2, "absent", "rank 1 has exited or stalled"),
        (2, "fewer tokens", "different exchanges"),
    ],
)
def test_the_others_name_the_rank_and_compute_nothing(
    tmp_path, tmp_path_factory, size, fault, message
):
    left_before = set(os.listdir("/dev/shm"))
    logs = [tmp_path_factory.mktemp("log") / "log" for _ in range(size)]
    environment = environment_with(TMPDIR=str(tmp_path), PYTHONPATH=search_path(with_te=False))
    ranks = [
        forked.start([__file__, str(rank), str(size), str(tmp_path), fault], environment, ROOT, log)
        for rank, log in enumerate(logs)
    ]
    try:
        for rank in ranks[:-1]:
            rank.join(120)
        codes = [rank.exitcode for rank in ranks[:-1]]
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    for code, log in zip(codes, map(Path.read_text, logs), strict=False):
        assert code == 1 and "\nfinished with" not in f"\n{log}", log
        assert any("PeerError" in line and message in line for line in log.splitlines()), log
    assert not segments_made_by({rank.pid for rank in ranks})
    # Other tests' NCCL and MPI have files there too.
    marks = [mark for rank in ranks for mark in (f".{rank.pid}", f".{rank.pid:x}", "te-backend")]
    assert not [
        name
        for name in set(os.listdir("/dev/shm")) - left_before
        if any(mark in name for mark in marks)
    ]
    assert set(os.listdir(tmp_path)) <= {"store"}


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
