import dataclasses
import logging
import os
import re
import subprocess
import sys

import pytest
import torch
from support.jobs import preloaded_python, pretrain
from support.models import (
    DEVICE,
    FP8,
    LLAMA,
    batch,
    fused_blocks_run,
    local_spec,
    make_config,
    make_model,
    start_megatron,
    token_losses,
)
from support.releases import OLD_FIELDS

import megatron_plugin
from megatron_plugin import Options
from megatron_plugin.config import options

pytestmark = pytest.mark.usefixtures("megatron")


def announce(config):
    from megatron_plugin.config import summary

    summary.announce(config)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(fp8="hybrid", fp8_recipe="mxfp8"), "fp8_recipe='mxfp8' .*nearest .*'blockwise'"),
        (dict(fp8="hybrid", fp8_recipe="custom"), "fp8_recipe='custom'"),
        (dict(fp8="hybrid", fp8_amax_history_len=0), "history length is 0"),
        (dict(fp4="e2m1"), "fp4='e2m1' .set it to None.*nearest .*'blockwise'"),
        (dict(use_kitchen=True, flash_decode=True), "(?s)use_kitchen=True.*flash_decode"),
        (dict(num_moe_experts=2, moe_mlp_glu_interleave_size=32), "moe_mlp_glu_interleave_size=32"),
        (dict(rmsnorm_impl="liger"), "rmsnorm_impl='liger'"),
    ],
)
def test_what_is_lacking_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        make_model(**fields)


def test_fp8_on_local_layers_is_refused():
    with pytest.raises(ValueError, match="local layers, which ignore it"):
        make_model(local_spec, fp8="hybrid")


@pytest.mark.parametrize("pattern", [None, "*-"], ids=["gpt", "hybrid"])
def test_our_layers_refuse_another_transformer_impl(pattern):
    with pytest.raises(ValueError, match="cannot be built under transformer_impl='local'"):
        make_model(pattern=pattern, transformer_impl="local")


def test_a_setting_changed_later_is_refused_too():
    config = make_config()
    config.use_kitchen = True
    with pytest.raises(ValueError, match="use_kitchen"):
        megatron_plugin.get_gpt_layer_spec(config)


def test_refusals_name_real_fields_and_spare_the_local_backend():
    from megatron.core.transformer import MLATransformerConfig

    from megatron_plugin.config.validation import NEUTRAL_VALUES

    assert make_config(transformer_impl="local", flash_attention_version=3)
    fields = {field.name for field in dataclasses.fields(MLATransformerConfig)}
    assert set(NEUTRAL_VALUES) - fields == OLD_FIELDS


def test_an_opt_in_that_cannot_apply_is_refused():
    start_megatron(fp8_output_head=True)
    with pytest.raises(ValueError, match="needs an FP8 recipe"):
        make_model()
    with pytest.raises(ValueError, match="do not work with use_mup"):
        make_model(fp8="hybrid", use_mup=True)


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
    announce(make_config())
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
    announce(make_config(**fields))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if "has no effect" in line] == idle


def test_a_call_without_labels_says_that_it_passes_the_head_by(capsys):
    start_megatron(loss_chunk_tokens=8)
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


def test_all_mistakes_in_the_options_end_the_job_in_one_message(tmp_path):
    (path := tmp_path / "options.yaml").write_text("fast_forward: maybe\nloss_chunk_token: 8\n")
    done = subprocess.run(
        [sys.executable, "-c", "import megatron_plugin; megatron_plugin.enable()"],
        env={**os.environ, "TE_BACKEND_CONFIG": str(path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"(?s)2 problems.*line 1: fast_forward.*line 2: .*did you mean", done.stderr)
    with pytest.raises(ValueError, match=r"(?s)2 problems.*loss_chunk_tokens.*fast_forward"):
        Options(loss_chunk_tokens=-1, fast_forward="yes")


def test_an_unknown_setting_turns_fusion_off_and_is_named(monkeypatch, capsys):
    from megatron_plugin.config import known_fields

    monkeypatch.setitem(known_fields.NEW_FIELDS, "layernorm_epsilon", 1e-5)
    for epsilon, expected in ((1e-5, ["project_qkv", "mlp"] * 2), (1e-6, [])):
        with fused_blocks_run() as blocks:
            token_losses(make_model(**LLAMA, layernorm_epsilon=epsilon), batch(0))
        assert blocks == expected
    assert "run unfused and do nothing for them: layernorm_epsilon" in capsys.readouterr().out


def test_notices_go_through_logging(caplog):
    logger = logging.getLogger("te_backend")
    logger.addHandler(caplog.handler)
    try:
        make_model()
    finally:
        logger.removeHandler(caplog.handler)
    assert "linear layers compute in bfloat16, without FP8" in caplog.messages


def test_all_problems_of_a_job_arrive_as_one_message():
    flags = (
        "--bf16 --fp8-format hybrid --fp8-recipe mxfp8 --symmetric-ar-type one_shot "
        "--use-distributed-optimizer --use-precision-aware-optimizer --exp-avg-dtype fp8 "
        "--exp-avg-sq-dtype fp16 --split 9,1,0"
    )
    output = pretrain(flags, check=False)
    heading, *problems = output[output.index("error: ") :].splitlines()
    assert heading == "error: this job has 5 problems:" and "Traceback" not in output
    for name in ("mxfp8", "symmetric_ar_type", "exp_avg_sq_dtype", "exp_avg_dtype", "no data"):
        assert sum(name in problem for problem in problems) == 1, name


def test_a_script_that_is_refused_ends_without_a_traceback():
    script = (
        "from megatron.core.transformer import TransformerConfig as Config\n"
        "Config(num_layers=1, hidden_size=8, num_attention_heads=1, use_kitchen=True, fp4='e2m1')"
    )
    output = preloaded_python("-c", script, check=False)
    assert output.startswith("error: this job has 2 problems:") and "Traceback" not in output
