import gc
import os
import re

import pytest
import torch
from support import gloo, releases, warm
from support.jobs import DATA, ROOT

from megatron_plugin.runtime import log
from te_backend.ops import extension

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
paths = [os.environ.get("PYTHONPATH"), str(ROOT / "tests" / "support" / "site")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
gc.set_threshold(200_000)
# OpenMP's threads would spin while they wait for one that has no core.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
gloo.share_one_thread()
gloo.wake_without_preempting()
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# The processes that start from here keep freed memory, which spares them most page faults.
os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(1 << 30))
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Or else `datasets` reports each load to its makers.
for variable in ("TE_BACKEND", "TE_BACKEND_CONFIG"):
    os.environ.pop(variable, None)

# The reasons for which a test may skip on a machine that has all that `.ci/run` installs.
EXPECTED_SKIPS = re.compile(
    "needs (a GPU|ninja|user namespaces|Megatron-LM|Transformer Engine|--downloads)"
    f"|{releases.LACKS}"
)


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")
    parser.addoption("--downloads", action="store_true", help="run the manual's installs too")


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):
        warm.variables()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_unexpected(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_unexpected(collector.config, (yield))


def _fail_if_unexpected(config, report):
    is_skip = report.skipped and isinstance(report.longrepr, tuple)
    if is_skip and config.option.strict_skips and not EXPECTED_SKIPS.search(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"Unexpected: {report.longrepr[2]}"
    return report


@pytest.hookimpl(tryfirst=True)  # This reason comes before any other that a test has to skip.
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    ):
        pytest.skip("needs a GPU with FP8 units")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_said_yet():
    """A process says each text once, so a test would miss what an earlier one has said."""
    log.notice.cache_clear()
    extension.warn_of_fallback.cache_clear()


@pytest.fixture
def logged(monkeypatch):
    """The texts that the backend logs during the test."""
    texts = []
    monkeypatch.setattr(log.logger, "info", texts.append)
    return texts


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def references():
    """What Transformer Engine 2.21 computed on an H100."""
    return DATA / "te-references"


@pytest.fixture(scope="session")
def one_rank():
    import torch.distributed as dist

    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    gc.freeze()  # Megatron collects around every save, and would walk all of its modules each time.
    yield
    dist.destroy_process_group()


@pytest.fixture
def megatron(one_rank):
    """Megatron on one rank, with the backend enabled: on the GPU if there is one."""
    from support.models import start_megatron

    start_megatron()
