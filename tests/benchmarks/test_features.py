"""The benchmark of features, rehearsed on the CPU."""

import json
import os

import pytest
from support.benchmarks import FOLDER, rehearse, table

TINY = "--hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4 --vocab-size 256"


def test_jobs_in_one_process_leave_nothing_to_the_next(tmp_path):
    names = ["plain", "te-graphs", "batch-invariant", "a2a-p2p", "single-qkv-rope"]
    flags = f"--only te_backend -- {TINY} --seq-length 16 --num-layers 1 --global-batch-size 2"
    path = tmp_path / "rows"
    inherited = {name: None for name in os.environ if name.startswith("NVTE_")}  # Models set them.
    log = rehearse(FOLDER / "features.py", path, *names, *flags.split(), check=False, **inherited)
    plain, graphs, invariant, shared, fused = map(json.loads, path.read_text().splitlines())
    assert "CUDA graphs without a GPU" in graphs["error"] and "a job failed" in log
    assert plain["losses"] == fused["losses"] != invariant["losses"]
    assert shared["losses"] == pytest.approx(plain["losses"], abs=0.5)
    cells = {row[0]: row[2] for row in table(log)}
    assert cells["te-graphs"] == "failed" and float(cells["plain"]) == plain["ms"]
