"""The benchmarks of kernels beside others that hold SMs."""

import argparse
import contextlib
import re
from types import SimpleNamespace

import pytest
from support.benchmarks import FOLDER, load, rehearse, table

held_sms = load("held_sms")


@pytest.mark.parametrize(
    ("script", "names"),
    [
        ("grouped_gemm.py", {"forward", "input gradient", "weight gradient", "blockwise"}),
        ("kernels.py", {"norm", "Adam", "LayerNorm backward, 32 features", "attention in FP8"}),
    ],
)
def test_every_kernel_gets_a_slowdown(script, names):
    log = rehearse(FOLDER / script, "--held-sms", 16, CUDA_DEVICE_MAX_CONNECTIONS="32")
    lines = [cells for cells in table(log) if cells[0] not in ("Experts", "Kernel")]
    assert names <= {cell for cells in lines for cell in cells}
    assert all(re.search(r"\d\.\d\dx", " ".join(cells)) for cells in lines)


@pytest.mark.parametrize(
    ("queues", "count", "message"),
    [("1", "16", "set CUDA_DEVICE_MAX_CONNECTIONS=32"), ("32", "132", "from 1 to 24")],
)
def test_holders_that_would_share_a_queue_are_refused(monkeypatch, capsys, queues, count, message):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", queues)
    held_sms.add_option(parser := argparse.ArgumentParser())
    with pytest.raises(SystemExit):
        parser.parse_args(["--held-sms", count])
    assert message in capsys.readouterr().err


def test_a_time_counts_only_if_the_holders_have_outlasted_it(monkeypatch):
    pauses, has_ended = [], iter([True, False, True, True, True])
    holder = SimpleNamespace(query=lambda: next(has_ended))
    monkeypatch.setattr(held_sms, "_streams", lambda: [holder])
    monkeypatch.setattr(held_sms.torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(held_sms.clock, "pause", pauses.append)
    held_sms._seconds(lambda: None, 1, lead=0.5, length=1)
    first, _, second, _ = pauses
    assert second > first > 1.5
    with pytest.raises(RuntimeError, match="seems to wait for them"):
        held_sms._seconds(lambda: None, 1, lead=0.5, length=1)
