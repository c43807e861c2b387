"""Megatron's inference engines, against one forward pass over all that they generated."""

import pytest
import torch
from support.generation import NEW_TOKENS, engine_for, generate
from support.models import (
    DEVICE,
    FP8,
    FP32,
    LLAMA,
    MLA,
    Trainer,
    load,
    make_config,
    make_model,
    save,
    start_megatron,
)
from support.ranks import run_ranks
from support.releases import is_newest

ENGINES = ["static", "dynamic"]
SHARP = dict(LLAMA, init_method_std=0.2, keywords=dict(parallel_output=False))
EXPERTS = dict(num_moe_experts=4, moe_router_topk=4)  # No rounding can change this routing.


@torch.no_grad()
def errors(model, generated):
    """How far the engine's log-probabilities are from those of a whole pass."""
    found = []
    for tokens, reported in generated:
        assert len(reported) == NEW_TOKENS
        row = torch.tensor([tokens], device=DEVICE)
        logits = model(row[:, :-1], torch.arange(len(tokens) - 1, device=DEVICE)[None], None)
        whole = logits[0].float().log_softmax(1).gather(1, row[0, 1:, None])[-NEW_TOKENS:, 0]
        found.append((whole.cpu() - reported).abs())
    return torch.cat(found)


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize(
    "fields",
    [{}, EXPERTS, dict(window_size=(3, 0), softmax_type="off-by-one", qk_layernorm=True)],
    ids=["dense", "experts", "window-and-sinks"],
)
def test_the_cache_gives_a_whole_passs_probabilities(megatron, kind, fields):
    model = make_model(**SHARP, **FP32, **fields)
    assert errors(model, generate(model, kind)).max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("static", MLA), ("static-on-dynamic", {})],
)
def test_the_static_engines_other_ways(megatron, kind, fields):
    model = make_model(**SHARP | FP32 | fields)
    assert errors(model, generate(model, kind)).max() < 1e-4
    assert model.config.apply_rope_fusion


def on_two_ranks():
    start_megatron(tp=2)
    model = make_model(**SHARP, **FP32)
    return torch.cat([errors(model, generate(model, kind)) for kind in ENGINES])


def test_tensor_parallel_ranks_generate_together():
    assert torch.cat(run_ranks(2, on_two_ranks)).max() < 1e-4


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize("recipe", [*FP8, "fp8_param"])
def test_an_fp8_checkpoint_generates(megatron, tmp_path, kind, recipe):
    fields = SHARP | FP8.get(recipe, FP8["tensorwise"])
    trained = make_model(**fields)
    Trainer(trained).train(2)
    save(trained, tmp_path / "saved")
    model = load(make_model(**fields, fp8_param=recipe == "fp8_param"), tmp_path / "saved")
    generated = generate(model, kind)
    in_bf16 = load(make_model(**SHARP), tmp_path / "saved").eval()
    rounding, own = errors(in_bf16, generated).mean(), errors(model, generated).mean()
    assert 0.02 < rounding < 0.5, "FP8 is in effect, on the checkpoint's weights"
    # A scale that is measured over all tokens of a pass rounds each pass in its own way.
    assert own < rounding * (1 if recipe in ("delayed", "blockwise") else 2)
    # Before 0.21, Megatron's static engine rounds the log-probabilities to BF16.
    is_exact = DEVICE == "cpu" and (kind == "dynamic" or is_newest())
    if recipe in ("delayed", "blockwise") and is_exact:
        assert own < 1e-5


def test_flash_decode_needs_only_its_package(megatron, monkeypatch):
    from megatron.core.transformer import attention

    monkeypatch.setattr(attention, "flash_attn_with_kvcache", None)
    with pytest.raises(ValueError, match="flash_decode without the flash-attn package"):
        make_model(flash_decode=True)
    with pytest.raises(AssertionError, match="cannot be used with no_rope"):
        make_config(flash_decode=True, no_rope_freq=2)
    monkeypatch.setattr(attention, "flash_attn_with_kvcache", print)
    assert make_config(flash_decode=True).flash_decode
    with pytest.raises(ValueError, match="flash_decode with window_size"):
        make_config(flash_decode=True, window_size=(3, 0))


def test_a_megatron_that_cannot_be_patched_is_refused_by_name(megatron, monkeypatch):
    from megatron_plugin.runtime import patching

    model = make_model(**SHARP)
    monkeypatch.setattr(patching.FEATURES["generation"], "obstacle", "its attention has moved")
    with pytest.raises(ValueError, match=r"does not support generation.*its attention has moved"):
        engine_for(model, "dynamic")


@pytest.mark.parametrize(
    "fields", [dict(window_size=(3, 0)), dict(softmax_type="off-by-one"), dict(softmax_scale=0.9)]
)
def test_flash_attn_gets_no_layer_whose_settings_megatron_may_drop(megatron, monkeypatch, fields):
    from megatron_plugin.patches import generation

    model = make_model(**SHARP, **fields)
    expected = generate(model, "dynamic")
    monkeypatch.setattr(generation, "_HAS_FLASH_ATTN", True)
    for found, wanted in zip(generate(model, "dynamic"), expected, strict=True):
        assert found[0] == wanted[0] and torch.equal(found[1], wanted[1])
