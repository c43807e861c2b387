"""With something called Apex installed, training is that of a machine without it."""

import os

import pytest
from support.jobs import losses, pretrain

REFUSING = """
class Unwanted:
    def __init__(self, *args, **kwargs):
        raise AssertionError("Apex was used")

def multi_tensor_applier(op, overflow, lists, *args):
    return op(2048 * 32, overflow, lists, *args)

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Unwanted
"""
MODULES = """
    amp_C fused_weight_gradient_mlp_cuda apex/optimizers apex/multi_tensor_apply
    apex/normalization/fused_layer_norm apex/contrib/layer_norm/layer_norm
"""
FLAGS = "--mock-data --bf16 --fp8-format hybrid --deterministic-mode --use-distributed-optimizer"
FLAGS += " --num-layers 2 --global-batch-size 4 --log-params-norm --clip-grad 0.01"
AFRESH = dict(launcher="torchrun")  # Megatron looks for Apex as it is imported.


@pytest.fixture(scope="module")
def without():
    return losses(pretrain(FLAGS))


def with_modules(folder, names):
    for name in ("apex/__init__", *names):
        (path := folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(REFUSING * (name in names))
    return dict(PYTHONPATH=os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")]))


def test_nvidias_is_not_used_and_resume_stays_exact(tmp_path, without):
    site, saved = with_modules(tmp_path / "site", MODULES.split()), tmp_path / "saved"
    log = pretrain(f"{FLAGS} --save {saved} --save-interval 3", **site, **AFRESH)
    assert len(without) == 6 and losses(log) == without
    resumed = losses(pretrain(f"{FLAGS} --load {saved} --ckpt-step 3", **site))
    assert resumed == {step: without[step] for step in (4, 5, 6)}


def test_a_stray_package_of_that_name_does_no_harm(tmp_path, without):
    assert losses(pretrain(FLAGS, **with_modules(tmp_path, []), **AFRESH)) == without
