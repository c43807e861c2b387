import os
from pathlib import Path

import numpy as np
import pytest

# XLA reads this when JAX first looks for devices.
os.environ["XLA_FLAGS"] = (
    f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
)
# Some tests start jobs of their own, which need room on the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session")
def torch_results():
    return np.load(Path(__file__).parent / "data" / "torch.npz")
