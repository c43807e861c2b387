"""Ranks in namespaces of their own. Each enters them itself, which saves starting Python anew."""

import ctypes
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import forked
from support.jobs import ROOT, environment_with, search_path

USER, MOUNT, IPC, NETWORK = 0x10000000, 0x20000, 0x8000000, 0x40000000  # CLONE_NEW*
NOT_ALLOWED = 77
RANKS = 3


def enter(namespaces):
    if ctypes.CDLL(None).unshare(namespaces):
        os._exit(NOT_ALLOWED)


def rank_main(rank, folder, case):
    enter(USER | MOUNT | (0 if case == "user" else IPC))
    from support.overlap import make_model, no_plain_collectives, step

    from te_backend.parallel.tensor.userbuffers import Userbuffers
    from te_backend.parallel.tensor.userbuffers_comm import UserbuffersKey

    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    key = UserbuffersKey(dist.group.WORLD)
    model, plain = (make_model(key.group, key=each) for each in (key, None))
    expected = step(plain, 16 * RANKS)[0]
    if case == "network":  # gloo's connections outlast this
        enter(NETWORK)
        assert torch.equal(step(model, 16 * RANKS)[0], expected)
        return
    with no_plain_collectives():
        step(model, RANKS)  # The next step outgrows these buffers.
        files = len(os.listdir("/proc/self/fd"))
        torch.testing.assert_close(step(model, 16 * RANKS)[0], expected, atol=0.05, rtol=0.02)
        assert len(os.listdir("/proc/self/fd")) == files
    if case == "killed":
        if rank == RANKS - 1:
            Userbuffers.hand_over = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        step(model, 16 * RANKS)[0].sum().item()


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_scenarios.py has containers on a GPU")
@pytest.mark.parametrize(
    ("case", "status", "message"),
    [
        ("user", 0, ""),
        ("ipc", 0, ""),
        ("network", 0, "rank 1 cannot be reached; ranks in containers must share"),
        ("killed", 1, "PeerError: rank 2 has exited"),
    ],
)
def test_overlap_crosses_containers_that_share_a_network(tmp_path, case, status, message):
    logs = [tmp_path / f"log{rank}" for rank in range(RANKS)]
    environment = environment_with(PYTHONPATH=search_path(with_te=False))
    ranks = [
        forked.start([__file__, str(rank), str(tmp_path), case], environment, ROOT, log)
        for rank, log in enumerate(logs)
    ]
    try:
        ranks[0].join(120)
        code = ranks[0].exitcode
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    if code == NOT_ALLOWED:
        pytest.skip("needs user namespaces")
    log = Path(logs[0]).read_text()
    assert code == status and message in log, log


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), *sys.argv[2:])
