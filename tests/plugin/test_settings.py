import dataclasses
import importlib
from types import ModuleType

import pytest
import torch
from support.models import DEVICE, FP8, local_spec, make_config, make_model, start_megatron

import megatron_plugin
from megatron_plugin import Options
from megatron_plugin.config import options
from megatron_plugin.runtime import log

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(fp8="hybrid", fp8_recipe="mxfp8"), "fp8_recipe='mxfp8' .choose one of delayed"),
        (dict(fp8="hybrid", fp8_recipe="custom"), "fp8_recipe='custom'"),
        (dict(fp8="hybrid", fp8_amax_history_len=0), "history length is 0"),
        (dict(fp4="e2m1"), "fp4='e2m1' .set it to None"),
        (dict(qk_clip=True, flash_decode=True), "qk_clip=True.*flash_decode"),
        (dict(fp8="e4m3", fp8_recipe="blockwise", fp8_param=True), "fp8_param with fp8_recipe"),
        (dict(num_moe_experts=2, moe_mlp_glu_interleave_size=32), "moe_mlp_glu_interleave_size=32"),
        (dict(attn_logit_softcapping=30.0), "attn_logit_softcapping"),
        (dict(rmsnorm_impl="liger"), "rmsnorm_impl='liger'"),
        (dict(external_cuda_graph=True), "cuda_graph_impl='transformer_engine'"),
    ],
)
def test_what_is_lacking_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        make_model(**fields)


def test_fp8_on_local_layers_and_a_precision_aware_optimizer_are_refused():
    from megatron.core.optimizer import OptimizerConfig

    with pytest.raises(ValueError, match="local layers, which ignore it"):
        make_model(local_spec, fp8="hybrid")
    with pytest.raises(ValueError, match="does not support use_precision_aware_optimizer"):
        OptimizerConfig(
            use_precision_aware_optimizer=True, use_distributed_optimizer=True
        ).validate()


@pytest.mark.parametrize("pattern", [None, "*-"], ids=["gpt", "hybrid"])
def test_our_layers_refuse_another_transformer_impl(pattern):
    with pytest.raises(ValueError, match="cannot be built under transformer_impl='local'"):
        make_model(pattern=pattern, transformer_impl="local")


def test_a_setting_changed_later_is_refused_too():
    config = make_config()
    config.qk_clip = True
    with pytest.raises(ValueError, match="qk_clip"):
        megatron_plugin.get_gpt_layer_spec(config)


def test_refusals_name_real_fields_and_spare_the_local_backend():
    from megatron.core.transformer import MLATransformerConfig

    from megatron_plugin.config.validation import NEUTRAL_VALUES

    assert make_config(transformer_impl="local", attn_logit_softcapping=30.0)
    assert set(NEUTRAL_VALUES) <= {field.name for field in dataclasses.fields(MLATransformerConfig)}


def test_an_opt_in_that_cannot_apply_is_refused():
    start_megatron(fp8_output_head=True)
    with pytest.raises(ValueError, match="needs an FP8 recipe"):
        make_model()
    with pytest.raises(ValueError, match="do not work with use_mup"):
        make_model(fp8="hybrid", use_mup=True)


def test_every_hook_has_its_target():
    from megatron_plugin import hooks
    from megatron_plugin.patches import cpu_emulation

    for hook in (*hooks.HOOKS, *cpu_emulation.HOOKS):
        module = importlib.import_module(hook.module)
        _, name = hook.locate(module)
        with open(module.__file__) as source:
            assert name in source.read(), hook.target
    with pytest.raises(ImportError, match="TESpecProvider, which this Megatron lacks"):
        hooks.HOOKS[0].apply(ModuleType("moved"))


def test_enable_keeps_earlier_options():
    megatron_plugin.enable(Options(fast_backward=True))
    assert make_model(fp8="hybrid").decoder.layers[0].mlp.linear_fc1.core.recipe.fast_backward
    with pytest.raises(TypeError, match="Options"):
        megatron_plugin.enable({"fast_backward": True})
    with pytest.raises(ValueError, match="whole number"):
        Options(loss_chunk_tokens=-1)
    with pytest.raises(ValueError, match="1 or more"):
        Options(overlap_timeout_seconds=0)


def test_the_notice_lists_only_changed_options(capsys):
    megatron_plugin.enable(Options(overlap_auto=True))
    log.notice.cache_clear()
    log.announce(make_config())
    assert "te-backend: options: overlap_auto=True\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "idle"),
    [
        ({}, ["fast_backward", "async_amax_reduction", "overlap_auto"]),
        (FP8["tensorwise"], ["async_amax_reduction", "overlap_auto"]),
        (dict(FP8["delayed"], tp_comm_overlap=True, deterministic_mode=False), []),
    ],
)
def test_options_without_effect_are_named(capsys, fields, idle):
    start_megatron(fast_backward=True, async_amax_reduction=True, overlap_auto=True)
    log.notice.cache_clear()
    log.announce(make_config(**fields))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if "has no effect" in line] == idle


def test_a_call_without_labels_says_that_it_passes_the_head_by(capsys):
    start_megatron(loss_chunk_tokens=8)
    log.notice.cache_clear()
    tokens = torch.arange(8, device=DEVICE)[None]
    assert make_model()(tokens, tokens, None).shape == (1, 8, 256)
    assert "without `labels=` takes Megatron's output head" in capsys.readouterr().out


def test_options_replace_the_file_and_say_so(monkeypatch, capsys):
    monkeypatch.setenv("TE_BACKEND_CONFIG", "unread.yaml")
    megatron_plugin.enable(Options(fast_backward=True))
    assert options.selected() == Options(fast_backward=True)
    assert "unread.yaml is not used" in capsys.readouterr().out


def test_enable_reads_the_file_that_the_variable_names(tmp_path, monkeypatch):
    (tmp_path / "options.yaml").write_text("fast_backward: true\nloss_chunk_tokens: 2048\n")
    monkeypatch.setenv("TE_BACKEND_CONFIG", str(tmp_path / "options.yaml"))
    monkeypatch.setattr(options, "_selected", None)
    megatron_plugin.enable()
    assert options.selected() == Options(fast_backward=True, loss_chunk_tokens=2048)


@pytest.mark.parametrize("name", ["TERowParallelLinear", "TEDotProductAttention", "TENorm"])
def test_a_spec_that_names_one_of_tes_classes_is_refused(megatron, name):
    from megatron.core.extensions import transformer_engine

    with pytest.raises(ValueError, match=f"names Transformer Engine's {name}, but"):
        getattr(transformer_engine, name)(config=None, name="layer")
