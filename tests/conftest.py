import os
from pathlib import Path

import pytest
import torch
from support import releases

ROOT = Path(__file__).resolve().parents[1]
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
for variable in ("TE_BACKEND", "TE_BACKEND_CONFIG"):
    os.environ.pop(variable, None)


def pytest_configure(config):
    config.addinivalue_line("markers", "both_releases: CI runs it on megatron-core 0.16.1 too")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        name = releases.name_of(item)
        if releases.matches(name, releases.SELECTION):
            item.add_marker("both_releases")
        if lacking := releases.lacking(name):
            item.add_marker(pytest.mark.skip(f"megatron-core 0.16 lacks {lacking}"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    ):
        pytest.skip("needs a GPU with FP8 units")


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def references():
    """What Transformer Engine 2.21 computed on an H100. It is kept outside the repository."""
    folder = Path(os.environ.get("TE_REFERENCES", ROOT.parent / "shared" / "references"))
    if not folder.is_dir():
        pytest.skip("TE's reference outputs are not here; TE_REFERENCES names their folder")
    return folder


@pytest.fixture(scope="session")
def one_rank():
    import torch.distributed as dist

    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def megatron(one_rank):
    """Megatron on one rank, with the backend enabled: on the GPU if there is one."""
    from support.models import start_megatron

    start_megatron()
