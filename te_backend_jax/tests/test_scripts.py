"""The example, the benchmark and the manual's code run."""

import json
import re
import runpy
import sys

import numpy as np

from support import ROOT


def test_the_example_learns_and_follows_bf16():
    train = runpy.run_path(str(ROOT / "te_backend_jax/example.py"))["train"]
    text = (ROOT / "LICENSE").read_bytes()
    bf16, fp8 = (np.array(train(text, name, layers=1, steps=20)) for name in ("bf16", "delayed"))
    assert fp8[-1] < 0.7 * fp8[0] and (fp8 != bf16).any()
    np.testing.assert_allclose(fp8, bf16, rtol=0.02)


def test_the_benchmark_times_right_results(monkeypatch, capsys):
    flags = "--tokens 16 --width 32 --hidden 48 --rounds 1 --repeats 1"
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *flags.split()])
    monkeypatch.setenv("TE_BACKEND_JAX_KERNELS", "0")  # so that the script's changes are undone
    runpy.run_path(str(ROOT / "te_backend_jax/benchmark.py"), run_name="__main__")
    bf16, *fp8 = map(json.loads, capsys.readouterr().out.splitlines())
    assert bf16["error_from_bf16"] == 0
    assert {"flax fp8", "tensorwise", "delayed", "blockwise"} <= {line["variant"] for line in fp8}
    assert all(0.01 < line["error_from_bf16"] < 0.15 and line["milliseconds"] > 0 for line in fp8)


def test_the_manuals_code_runs():
    names = {}
    for code in re.findall(r"```py\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.S):
        exec(code, names)
    assert names["input_amax"][0] == 1 and names["grad_amax"][0] == 1 / (8 * 64)
