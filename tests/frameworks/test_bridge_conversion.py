"""Hugging Face weights, through Megatron-Bridge onto our layers and back."""

import pytest
import torch
from support import bridge, hugging_face
from support.numerics import error
from support.ranks import run_ranks

DENSE, MOE = ("llama", "qwen3", "gemma3_text"), ("qwen3_moe", "deepseek_v3", "gpt_oss")


def round_trip(source, layout, target, fields):
    converter, chunks = bridge.imported(source, layout, **fields)
    found = bridge.logits(chunks)
    converter.save_hf_pretrained(chunks, target, show_progress=False)
    return found


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, layout) for family in DENSE for layout in ("one", "tp", "pp")]
    + [(family, layout) for family in MOE for layout in ("one", "sp", "pp", "ep")]
    + [("qwen3_moe", "sp-split-experts")],
)
def test_logits_equal_transformers_and_the_export_equals_the_source(tmp_path, family, layout):
    source, target = hugging_face.save_model(family, tmp_path / "source"), tmp_path / "target"
    found = run_ranks(bridge.rank_count(layout), round_trip, source, layout, target, {})[-1]
    assert error(found, hugging_face.logits_of(source)) < 2e-5
    before, after = map(hugging_face.weights_of, (source, target))
    assert before.keys() == after.keys()
    assert [name for name in before if not torch.equal(before[name], after[name])] == []


@pytest.mark.parametrize(("family", "layout"), [("llama", "tp"), ("qwen3_moe", "ep")])
def test_fp8_parameters_are_imported_and_exported(tmp_path, family, layout):
    source = hugging_face.save_model(family, tmp_path / "source", torch.bfloat16)
    fp8, target = dict(fp8="hybrid", fp8_recipe="tensorwise"), tmp_path / "target"
    cast, held = (
        run_ranks(2, round_trip, source, layout, target, dict(fp8, fp8_param=flag))[-1]
        for flag in (False, True)
    )
    assert torch.equal(cast, held)
    assert 0.01 < error(held, hugging_face.logits_of(source)) < 0.3
    before, after = map(hugging_face.weights_of, (source, target))
    assert all(torch.equal(after[name], before[name]) for name in before)
