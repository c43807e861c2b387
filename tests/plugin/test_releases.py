"""What differs between the releases of megatron-core. Every test here runs on both."""

import importlib
import sys
import warnings
from types import ModuleType

import pytest
import torch
from support.jobs import python
from support.models import FP8, LLAMA, Trainer, assert_same_training, make_model
from support.releases import IS_OLD

import megatron_plugin

pytestmark = pytest.mark.usefixtures("megatron")
only_old = pytest.mark.skipif(not IS_OLD, reason="it is about megatron-core 0.16")


def test_every_hook_on_the_core_has_its_target():
    from megatron_plugin import hooks
    from megatron_plugin.patches import cpu_emulation

    for hook in (*hooks.HOOKS, *cpu_emulation.HOOKS):
        if hook.target.startswith("core."):
            module = importlib.import_module(hook.module)
            _, name = hook.locate(module)
            with open(module.__file__) as source:
                assert name in source.read(), hook.target


@pytest.mark.parametrize("target", ["core.moved.away:name", "core.utils:gone", "core.utils:A.b"])
def test_a_hook_whose_target_has_moved_is_named(target, monkeypatch):
    from megatron_plugin import startup
    from megatron_plugin.runtime import patching

    monkeypatch.setattr(startup, "_listeners", [*startup._listeners])
    with pytest.raises(ImportError, match=f"hooks megatron.{target}, .*install megatron-core 0.21"):
        patching.install([patching.Hook(target, patching.by(None), "a test")])


def test_only_an_untested_release_gets_a_warning(monkeypatch):
    from megatron.core import package_info

    from megatron_plugin.runtime import compat

    def import_anew(version):
        monkeypatch.setattr(package_info, "__version__", version)
        compat.__spec__.loader.exec_module(ModuleType(compat.__name__))

    with warnings.catch_warnings(action="error"):
        import_anew(f"{compat.INSTALLED}+1a2b3c4")
    with pytest.warns(UserWarning, match=r"untested on megatron-core 0\.99\.0; install"):
        import_anew("0.99.0")


def test_a_block_spec_is_fused_and_a_late_setting_is_refused():
    from megatron_plugin.modules.fused_mlp import MLP

    model = make_model(**LLAMA)
    layer = model.decoder.layers[0]
    assert type(layer.mlp) is MLP and layer._ordinary_heads() and model.fused_head
    model.config.qk_clip = True
    with pytest.raises(ValueError, match="qk_clip"):
        megatron_plugin.get_gpt_layer_spec(model.config)


def test_recomputed_multi_token_prediction_gets_its_gradients_under_fp8():
    fields = dict(LLAMA, **FP8["tensorwise"], mtp_num_layers=1)
    full = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    assert_same_training(Trainer(make_model(**fields)), Trainer(make_model(**fields, **full)), 1)


@only_old
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(cuda_graph_impl="local"), "CUDA graphs on megatron-core 0.16"),
        (dict(enable_cuda_graph=True), "CUDA graphs on megatron-core 0.16"),
        (dict(context_parallel_size=2, cp_comm_type=["p2p"] * 2), "reads it one layer off"),
        (dict(hybrid_context_parallel=True), "hybrid_context_parallel=True"),
        (dict(num_moe_experts=2, moe_use_legacy_grouped_gemm=True), "moe_use_legacy_grouped_gemm"),
    ],
)
def test_what_the_old_release_cannot_do_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        make_model(**fields)


@only_old
def test_what_the_old_release_lacks_is_refused_with_the_reason(monkeypatch):
    from megatron.core.models.mamba import MambaModel

    from megatron_plugin import cli

    with pytest.raises(ValueError, match="it has no HybridModel"):
        _ = megatron_plugin.hybrid_stack_spec
    with pytest.raises(ValueError, match="MambaModel does not work"):
        MambaModel(make_model().config, None, 256, 32)
    monkeypatch.setattr(sys, "argv", ["te-backend", "pretrain"])
    with pytest.raises(SystemExit, match=r"error: te-backend pretrain .* no megatron\.training"):
        cli.main()
    megatron_plugin.enable(megatron_plugin.Options(loss_chunk_tokens=8))
    with pytest.raises(ValueError, match="do not work with MTP on megatron-core"):
        make_model(mtp_num_layers=1)


@only_old
def test_the_spec_flags_function_may_arrive_uncalled():
    uncalled = make_model(lambda config: megatron_plugin.get_gpt_layer_spec, mtp_num_layers=1)
    assert torch.equal(Trainer(uncalled).step(), Trainer(make_model(mtp_num_layers=1)).step())


# The names and signatures of a Megatron-LM checkout of that time, which no wheel has.
CHECKOUT = {
    "__init__": "def get_args(): return ARGS",
    "arguments": "is_te_min_version = None\ndef validate_args(args, defaults={}): return args",
    "checkpointing": "def save_checkpoint(iteration, model): pass",
    "initialize": "_warmup_jit_function = None\ndef _initialize_tp_communicators(): raise OSError",
    "training": "def train_step(*args, iteration=None): pass",
    "utils": "multi_tensor_l2norm = None",
}
SCRIPT = """
import argparse, sys, megatron
megatron.__path__ = [*megatron.__path__, sys.argv[1]]
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron import training
from megatron.training import arguments, checkpointing, initialize, training as loop, utils
print("layer:", get_gpt_layer_with_transformer_engine_spec().module.__module__)
off = "reset_attention_mask use_megatron_fsdp use_torch_fsdp2 fine_grained_activation_offloading"
args = training.ARGS = argparse.Namespace(
    **dict.fromkeys(off.split(), False), transformer_impl="transformer_engine",
    fp8_param_gather=True, use_legacy_models=False, tp_comm_overlap_cfg="absent.yaml",
)
print("valid:", arguments.validate_args(args) is args)
args.use_legacy_models = True
for step in (lambda: arguments.validate_args(args), initialize._initialize_tp_communicators):
    try:
        step()
    except ValueError as error:
        print("refused:", error)
"""


@only_old
def test_the_variable_selects_it_in_a_checkout(tmp_path):
    (tmp_path / "training").mkdir()
    for name, source in CHECKOUT.items():
        (tmp_path / "training" / f"{name}.py").write_text(source)
    log = python("-c", SCRIPT, tmp_path, TE_BACKEND="1")
    assert "layer: megatron_plugin.modules.fused_layer" in log and "valid: True" in log
    assert "refused: te-backend does not support --use-legacy-models" in log
    assert "absent.yaml" in log.rpartition("refused:")[2]
