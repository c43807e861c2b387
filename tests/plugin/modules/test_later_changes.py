"""What is changed around a built model, or in Megatron's source, is not lost to a fast path."""

import copy
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.models import (
    DEVICE,
    FP8,
    FP32,
    LLAMA,
    Trainer,
    batch,
    fused_blocks_run,
    make_model,
    start_megatron,
    token_losses,
)
from support.releases import has_field, require

pytestmark = [pytest.mark.usefixtures("megatron"), pytest.mark.every_release]

MOE = dict(num_moe_experts=4, moe_ffn_hidden_size=48)


def build(**fields):
    return make_model(**{**FP32, **LLAMA, "num_layers": 1, **fields})


def losses_of(model):
    return token_losses(model, batch(0))


def test_rotary_angles_that_are_learned_get_their_gradient():
    def gradient(**fields):
        model, factor = build(**fields), torch.ones((), device=DEVICE, requires_grad=True)
        model.rotary_pos_emb.register_forward_hook(lambda _, __, angles: angles * factor)
        losses_of(model).mean().backward()
        return factor.grad

    expected = gradient(apply_rope_fusion=False)
    assert expected != 0
    torch.testing.assert_close(gradient(), expected, rtol=1e-3, atol=0)


def test_a_hook_on_attention_sees_packed_sequences_without_a_batch_axis():
    from megatron.core.packed_seq_params import PackedSeqParams

    model, seen, tokens = build(), [], batch(0, 1)[:, :32]
    attention = model.decoder.layers[0].self_attention.core_attention
    attention.register_forward_hook(lambda _, args, output: seen.extend([args[0], output]))
    sums = torch.tensor([0, 12, 32], dtype=torch.int32, device=DEVICE)
    packed = PackedSeqParams("thd", sums, sums, None, None, 20, 20)
    model(tokens, None, None, labels=tokens, packed_seq_params=packed)
    assert [tensor.shape for tensor in seen] == [(32, 4, 16), (32, 64)]


@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("transformer.mlp.bias_swiglu_impl", dict(bias_activation_fusion=True)),
        (
            "transformer.moe.experts.weighted_bias_swiglu_impl",
            dict(MOE, bias_activation_fusion=True),
        ),
        ("fusions.fused_bias_dropout._bias_dropout_add_func", dict(bias_dropout_fusion=False)),
        ("transformer.moe.token_dispatcher.MoEAlltoAllTokenDispatcher.dispatch_preprocess", MOE),
        ("transformer.moe.token_dispatcher.MoEAlltoAllTokenDispatcher.combine_preprocess", MOE),
    ],
    ids=lambda value: value.rpartition(".")[2] if isinstance(value, str) else "",
)
def test_a_patched_function_is_called_for_as_long_as_it_is_there(target, fields):
    model = build(**fields)
    before = losses_of(model)
    with (
        mock.patch(f"megatron.core.{target}", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),
    ):
        losses_of(model)
    assert torch.equal(losses_of(model), before)


def test_a_patched_dispatcher_gives_the_same_losses():
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher as Stock

    model, original = build(**MOE), Stock.combine_postprocess
    before = losses_of(model)
    with mock.patch.object(Stock, "combine_postprocess", lambda *args: original(*args)):
        torch.testing.assert_close(losses_of(model), before)
        assert type(model.decoder.layers[0].mlp.token_dispatcher) is Stock


@pytest.mark.parametrize("activation", [F.silu, F.relu], ids=["kernel", "megatrons"])
def test_hooks_in_the_experts_get_a_list_of_counts_and_no_spare_rows(activation):
    model, seen = build(**MOE, moe_expert_capacity_factor=0.5, activation_func=activation), []
    before, experts = losses_of(model), model.decoder.layers[0].mlp.experts
    experts.linear_fc1.register_forward_pre_hook(lambda _, args: seen.extend(args))
    torch.testing.assert_close(losses_of(model), before)
    rows, counts = seen
    assert type(counts) is list and sum(counts) == len(rows)


def test_grouped_experts_follow_a_change_of_the_config():
    changed, change = build(**MOE), dict(glu_linear_offset=1.0)
    before = losses_of(changed)
    vars(changed.config).update(change)
    assert torch.equal(losses_of(changed), losses_of(build(**MOE, **change)))
    assert not torch.equal(losses_of(changed), before)


def test_a_copy_of_the_experts_config_is_apart_from_the_models():
    model = build(**MOE)
    for clone in (copy.copy, copy.deepcopy):
        clone(model.decoder.layers[0].mlp.experts.config).glu_linear_offset = 1.0
    assert model.config.glu_linear_offset == 0


def test_the_head_follows_a_change_of_the_config():
    require(has_field("use_mup"), "muP")
    fused, hooked = build(), build()
    hooked.output_layer.register_forward_hook(lambda *_: None)
    before = losses_of(fused)
    for model in (fused, hooked):
        vars(model.config).update(use_mup=True, mup_output_mult=0.25)
    assert torch.equal(losses_of(fused), losses_of(hooked))
    assert not torch.equal(losses_of(fused), before)


@pytest.mark.parametrize(("name", "value"), [("fp4", "e2m1"), ("fp8_multi_head_attention", True)])
def test_a_refused_setting_is_refused_after_the_build_too(name, value):
    model = build()
    setattr(model.config, name, value)
    with pytest.raises(ValueError, match=f"does not support {name}="):
        losses_of(model)


def test_scores_after_a_skipped_step_equal_the_next_training_pass():
    trainer = Trainer(make_model(**LLAMA, **FP8["delayed"], num_layers=1), microbatches=1)
    trainer.train(1)
    trainer.gradients()
    with torch.no_grad():
        scores = token_losses(trainer.model.eval(), batch(7)).cpu()
    trainer.model.train()
    assert torch.equal(token_losses(trainer.model, batch(7)).cpu(), scores)
    assert torch.equal(trainer.forward_backward([7]), scores)


def test_the_problems_of_a_build_come_together():
    start_megatron(loss_chunk_tokens=8, fp8_fc1_output=True)
    with pytest.raises(ValueError, match=r"(?s)2 problems.*fp8_fc1_output.*fp32_residual"):
        make_model(activation_func=F.relu, fp32_residual_connection=True)


def test_an_edit_of_megatrons_source_turns_that_part_off(tmp_path, monkeypatch, capsys):
    from megatron_plugin.config import known_code
    from megatron_plugin.runtime import log

    for skipped in (one for files in known_code.PARTS.values() for one in files):
        (tmp_path / skipped.file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(known_code.core.__file__).parent / skipped.file, tmp_path / skipped.file)
    monkeypatch.setattr(known_code, "core", SimpleNamespace(__file__=tmp_path / "__init__.py"))
    path = tmp_path / "transformer" / "attention.py"
    path.write_text(f"{path.read_text()}\n\ndef unrelated(): ...\n")
    assert not known_code._edited()
    path.write_text(path.read_text().replace("(core_attn_out)", "(core_attn_out * 0.5)"))
    edited = known_code._edited()
    assert list(edited) == ["layer"]

    monkeypatch.setitem(known_code.EDITED, "layer", edited["layer"])
    log.notice.cache_clear()
    with fused_blocks_run() as blocks:
        losses_of(build())
    assert blocks == ["mlp"]
    assert "Megatron's own code runs for the layer" in capsys.readouterr().out
