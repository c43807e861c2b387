"""Shell scripts, run as a user with this environment's commands would run them."""

import os
import shutil
import sysconfig

import pytest
import torch

from support import warm
from support.jobs import free_port, run

COMMANDS = sysconfig.get_path("scripts")


def shell(script, folder, check=True, **environment):
    """All that the script printed. Without `check`, it must fail."""
    if not shutil.which("te-backend", path=COMMANDS):
        pytest.skip("te-backend is not installed here, so neither is its command")
    if torch.cuda.device_count() == 1:
        pytest.skip("the examples give each of two ranks a GPU, or take none")
    environment |= dict(warm.variables(), PET_MASTER_PORT=str(free_port()), OMP_NUM_THREADS="1")
    environment["PATH"] = COMMANDS + os.pathsep + os.environ["PATH"]
    return run(["bash", "-ec", script], {**os.environ, **environment}, folder, check=check)
