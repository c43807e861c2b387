"""The `transformer_engine` that frameworks find where the backend is on and TE is absent."""

import importlib
import sys

import pytest
import torch
from support.jobs import python
from support.models import FP8, LLAMA, Trainer, batch, make_model, token_losses

pytestmark = pytest.mark.every_release


@pytest.fixture
def te(megatron):
    yield importlib.import_module("transformer_engine.pytorch")
    for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
        del sys.modules[name]


def test_it_exists_only_after_megatron_and_is_no_package():
    script = """
import importlib.metadata, importlib.util, sys
assert importlib.util.find_spec("transformer_engine") is None
import megatron.core
import transformer_engine.pytorch
import megatron.core.models.T5.t5_spec, megatron.core.optimizer as optimizer
assert "transformer_engine" not in importlib.metadata.packages_distributions()
assert sys.modules["transformer_engine.pytorch"] is transformer_engine.pytorch
print(optimizer.Adam.__module__, megatron.core.extensions.transformer_engine.HAVE_TE)
"""
    log = python("-c", script, TE_BACKEND="1")
    assert "te_backend.optimizer False" in log.splitlines()
    assert "Transformer Engine and Apex are not installed" not in log


def test_code_with_a_fallback_can_keep_it_away():
    script = """
import sys
sys.modules["transformer_engine"] = None
import megatron.core, megatron.core.optimizer as optimizer
try:
    import transformer_engine.pytorch
except ImportError:
    print("fell back under", optimizer.Adam.__module__)
"""
    assert "fell back under te_backend.optimizer" in python("-c", script, TE_BACKEND="1")


def test_an_installed_te_is_replaced_only_for_a_frameworks_calls(tmp_path):
    (tmp_path / "verl.py").write_text("def call(switch, **settings): return switch(**settings)")
    script = f"""
import sys, types, megatron.core, pytest
names = ["fp8_autocast", "fp8_model_init", "initialize_ub"]
for path in ("", ".pytorch", ".pytorch.module", ".pytorch.module.base"):
    module = sys.modules[f"transformer_engine{{path}}"] = types.ModuleType("te")
    vars(module).update(dict.fromkeys(names, lambda enabled: "TE's"))
import megatron_plugin
megatron_plugin.enable()
sys.path.insert(0, {str(tmp_path)!r})
import verl
switches = [getattr(sys.modules["transformer_engine.pytorch"], name) for name in names]
print([switch(enabled=True) for switch in switches].count("TE's"), "for the user")
print([verl.call(switch, enabled=False) for switch in switches].count("TE's"), "for verl")
with pytest.raises(ValueError, match="set fp8 in the config"):
    verl.call(switches[0], enabled=True)
"""
    assert {"3 for the user", "0 for verl"} <= {*python("-c", script).splitlines()}


def test_what_it_lacks_raises_when_used_and_says_so(te):
    class Subclass(te.TransformerLayer):
        pass

    lacks = "te-backend stands in for transformer_engine, but does not have transformer_engine"
    for use in (Subclass, te.ops.Sequential, te.fp8_autocast, lambda: te.Linear(8, 8)):
        with pytest.raises(ValueError, match=lacks):
            use()
    with pytest.raises(AttributeError, match=f"{lacks}.pytorch.moe_permute"):
        _ = te.moe_permute
    with pytest.raises(ModuleNotFoundError, match=f"{lacks}.pytorch.tensor"):
        importlib.import_module("transformer_engine.pytorch.tensor")


def test_our_layers_count_as_tes(te):
    layer = make_model(**LLAMA).decoder.layers[0]
    assert isinstance(layer.mlp.linear_fc1, te.LayerNormLinear)
    assert isinstance(layer.mlp.linear_fc2, te.Linear)
    assert not isinstance(layer.mlp.linear_fc2, te.LayerNormLinear | te.GroupedLinear)


@pytest.mark.parametrize("recipe", FP8)
def test_fp8_can_be_turned_off_for_a_pass(te, recipe):
    plain, ours, untouched = (make_model(**LLAMA, **x) for x in ({}, FP8[recipe], FP8[recipe]))
    with te.fp8_autocast(enabled=False):
        found = token_losses(ours, batch(0))
    assert torch.equal(found, token_losses(plain, batch(0)))
    assert torch.equal(Trainer(ours).train(2), Trainer(untouched).train(2))


def test_a_pass_without_fp8_is_recomputed_without_it(te):
    recompute = dict(
        recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
    )
    fields = dict(LLAMA, **FP8["tensorwise"], gradient_accumulation_fusion=False)
    kept, recomputed = make_model(**fields), make_model(**fields, **recompute)
    for model in (kept, recomputed):
        with te.fp8_autocast(enabled=False):
            losses = token_losses(model, batch(0))
        losses.sum().backward()
    for first, second in zip(kept.parameters(), recomputed.parameters(), strict=True):
        assert torch.equal(first.grad, second.grad)


def test_fp8_parameters_can_be_turned_off_for_a_layer(te):
    fields = dict(LLAMA, **FP8["tensorwise"], fp8_param=True)
    with te.fp8_model_init(enabled=False):
        model = make_model(**fields)
    assert {type(value) for value in model.parameters()} == {torch.nn.Parameter}
    held = make_model(**fields)
    assert torch.equal(token_losses(model, batch(0)), token_losses(held, batch(0)))
    with te.fp8_autocast(enabled=False), pytest.raises(ValueError, match="exist only in FP8"):
        token_losses(held, batch(0))
