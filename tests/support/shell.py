"""Shell scripts, run as a user with this environment's commands would run them."""

import os
import shutil
import socket
import subprocess
import sysconfig

import pytest
import torch

COMMANDS = sysconfig.get_path("scripts")


def shell(script, folder, **environment):
    """All that the script printed."""
    if not shutil.which("te-backend", path=COMMANDS):
        pytest.skip("te-backend is not installed here, so neither is its command")
    if torch.cuda.device_count() == 1:
        pytest.skip("the examples give each of two ranks a GPU, or take none")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment |= dict(PET_MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    job = subprocess.run(
        ["bash", "-ec", script],
        env={**os.environ, **environment, "PATH": COMMANDS + os.pathsep + os.environ["PATH"]},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert job.returncode == 0, job.stdout[-6000:]
    return job.stdout
