import pytest
from support.jobs import ROOT, losses, python

MODELS = ("llama3", "gpt3", "qwen3-moe", "deepseek-v3")
HYBRID = "--spec megatron_plugin hybrid_stack_spec --hybrid-layer-pattern *-*E"


@pytest.mark.parametrize(
    ("name", "extra"), [*((name, "") for name in MODELS), ("qwen3-moe", HYBRID)]
)
def test_an_example_trains(name, extra):
    flags = (ROOT / "examples" / f"{name}.flags").read_text().split()
    shorter = f"--train-iters 5 --micro-batch-size 2 --lr 1e-3 {extra}".split()
    log = python("-m", "megatron_plugin", "pretrain", *flags, *shorter)
    assert "te-backend: linear layers compute in FP8" in log
    assert losses(log)[5] < losses(log)[1]
