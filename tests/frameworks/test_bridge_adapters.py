"""Megatron-Bridge's LoRA and DoRA: transformers must find the adapted model in the export."""

import sys
from unittest import mock

import pytest
import torch
from support import bridge, hugging_face
from support.jobs import ROOT
from support.models import Trainer, fused_blocks_run, load, save, seeded_config, start_megatron
from support.numerics import error
from support.ranks import run_ranks

ADAPTERS = {
    "lora": {},
    "lora-for-each-expert": dict(share_expert_adapters=False),
    "lora-op-fuser": dict(use_transformer_engine_op_fuser=True),
    "dora": {},
}
RESHARDABLE = "fully_reshardable"


def adapted(source, layout, kind, **fields):
    from megatron.bridge.peft.dora import DoRA
    from megatron.bridge.peft.lora import LoRA

    peft = (DoRA if kind == "dora" else LoRA)(dim=4, alpha=8, **ADAPTERS[kind])
    return bridge.imported(source, layout, peft, **fields)


def train_and_export(source, layout, kind, folder):
    converter, chunks = adapted(source, layout, kind)
    untrained, trainer = bridge.logits(chunks), Trainer(chunks[0].train())
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.01
    before = {name: x.detach().clone() for name, x in chunks[0].named_parameters()}
    for _ in range(3):
        trainer.step()
    for name, value in chunks[0].named_parameters():
        assert torch.equal(value, before[name]) != (".adapter." in name), name
    converter.save_hf_pretrained(chunks, folder / "merged", show_progress=False)
    save(chunks[0], folder / "saved")
    resumed = load(adapted(source, layout, kind)[1][0], folder / "saved")
    return untrained, bridge.logits(chunks), bridge.logits([resumed])


@pytest.mark.parametrize(
    ("family", "layout", "kind"),
    [
        *(
            (family, layout, kind)
            for kind in ("lora", "dora")
            for family, layout in [
                ("qwen2", "one"),
                ("qwen2", "tp"),
                ("qwen2", "sp"),
                ("llama", "pp"),
                ("qwen3_moe", "one"),
                ("qwen3_moe", "ep"),
                ("gpt_oss", "sp"),
            ]
        ),
        ("qwen3_moe", "ep", "lora-for-each-expert"),
        ("gpt_oss", "pp", "lora-for-each-expert"),
        ("qwen3_moe", "sp-split-experts", "lora"),
        ("deepseek_v3", "sp", "lora"),  # Its shared experts leave communication to their caller.
        ("deepseek_v3", "sp", "dora"),
        ("qwen3_moe", "one", "lora-op-fuser"),
    ],
)
def test_the_merged_model_is_the_adapted_one(tmp_path, family, layout, kind):
    source = hugging_face.save_model(family, tmp_path / "source")
    results = run_ranks(bridge.rank_count(layout), train_and_export, source, layout, kind, tmp_path)
    untrained, trained, resumed = results[-1]
    assert error(untrained, hugging_face.logits_of(source)) < 2e-5
    assert error(trained, untrained) > 0.1
    assert error(trained, hugging_face.logits_of(tmp_path / "merged")) < 2e-5
    # Bridge's load averages the copies of an adapter that experts share.
    assert error(resumed, trained) < 2e-6


def gradients(source, layout, kind, folder):
    """The losses, and the norm of the adapters' gradients. The first run saves the adapters."""
    model = adapted(source, layout, kind, moe_aux_loss_coeff=0.0)[1][0].train()
    if folder.exists():
        load(model, folder)
    else:
        for name, value in model.named_parameters():
            if name.endswith("linear_out.weight"):
                torch.nn.init.normal_(value, std=0.1)
        save(model, folder)
    trainer = Trainer(model)
    losses = trainer.gradients()
    return losses, float(trainer.optimizer.step()[1])


@pytest.mark.parametrize(
    ("family", "layout", "kind"),
    [("deepseek_v3", "sp-split-experts", "lora"), ("deepseek_v3", "sp", "dora")],
)
def test_split_adapters_get_the_gradients_of_whole_ones(tmp_path, family, layout, kind):
    source, folder = hugging_face.save_model(family, tmp_path / "source"), tmp_path / "adapters"
    ((whole_losses, whole_norm),) = run_ranks(1, gradients, source, "one", kind, folder)
    for losses, norm in run_ranks(2, gradients, source, layout, kind, folder):
        assert error(losses, whole_losses) < 1e-5
        assert norm == pytest.approx(whole_norm, rel=1e-4)


def resumed_dora(source, layout, folder):
    """The losses of the two steps after the save. The first run makes it."""
    from megatron.core import dist_checkpointing

    model = adapted(source, layout, "dora")[1][0].train()
    trainer = Trainer(model, use_distributed_optimizer=True)
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.01

    def shards(**settings):
        state, metadata = model.sharded_state_dict(), dict(distrib_optim_sharding_type=RESHARDABLE)
        moments = trainer.optimizer.sharded_state_dict(state, metadata=metadata, **settings)
        return dict(model=state, optimizer=moments)

    if (folder / ".metadata").exists():
        state = dist_checkpointing.load(shards(is_loading=True), str(folder))
        model.load_state_dict(state["model"])
        trainer.optimizer.load_state_dict(state["optimizer"])
        trainer.steps = 2
    else:
        trainer.train(2)
        folder.mkdir(exist_ok=True)
        dist_checkpointing.save(shards(), str(folder))
    return trainer.train(2)


@pytest.mark.parametrize(("saved", "loaded"), [("tp", "one"), ("one", "sp"), ("sp", "tp")])
def test_dora_resumes_under_another_tensor_parallel_size(tmp_path, saved, loaded):
    source, folder = hugging_face.save_model("llama", tmp_path / "source"), tmp_path / "saved"
    straight, resumed = (
        run_ranks(bridge.rank_count(layout), resumed_dora, source, layout, folder)[0]
        for layout in (saved, loaded)
    )
    assert error(resumed, straight) < 1e-5


def with_and_without_dropout(source, layout):
    from megatron.bridge.peft.dora import DoRA

    chunks = bridge.imported(source, layout, DoRA(dim=4, dropout=0.5))[1]
    for name, value in chunks[0].named_parameters():
        if name.endswith("weight_magnitude"):
            value.data.mul_(1.5)
    without_update = bridge.logits(chunks, backward=True), bridge.logits(chunks)
    for name, value in chunks[0].named_parameters():
        if name.endswith("linear_out.weight"):
            torch.nn.init.normal_(value, std=0.1)
    return without_update, (bridge.logits(chunks, backward=True), bridge.logits(chunks))


def test_doras_dropout_acts_on_the_update_alone(tmp_path):
    source = hugging_face.save_model("qwen2", tmp_path)  # Its QKV layer has a norm and a bias.
    without_update, with_update = run_ranks(2, with_and_without_dropout, source, "sp")[0]
    assert error(*without_update) < 1e-6
    assert error(*with_update) > 0.01


def costs(source, targets):
    """Of three steps in FP8: the weights' casts, the FP8 bytes saved, and the fused blocks run."""
    from megatron.bridge.peft.lora import LoRA

    from te_backend.fp8.weight_cast import WeightCast

    peft = LoRA(target_modules=targets)
    fp8 = dict(fp8="hybrid", fp8_recipe="tensorwise", apply_rope_fusion=True)
    trainer, saved = Trainer(bridge.imported(source, "one", peft, **fp8)[1][0].train(), 1), []

    def note(tensor):
        saved.append(tensor.nbytes * (tensor.element_size() == 1 and tensor.dtype != torch.bool))
        return tensor

    with (
        mock.patch.object(WeightCast, "_cast", autospec=True, side_effect=WeightCast._cast) as cast,
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        fused_blocks_run() as blocks,
    ):
        trainer.step()
        first = cast.call_count
        trainer.train(2)
    return first, cast.call_count - first, sum(saved), sorted({*blocks})


@pytest.mark.parametrize(
    ("targets", "blocks"),
    [
        (["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"], []),
        (["linear_qkv"], ["mlp"]),
        (["linear_proj"], ["mlp", "project_qkv"]),
        (["linear_fc2"], ["project_qkv"]),
    ],
    ids=["all", "qkv", "proj", "fc2"],
)
def test_a_frozen_base_is_cast_once_and_only_a_wrapped_block_steps_aside(tmp_path, targets, blocks):
    source = hugging_face.save_model("llama", tmp_path, torch.bfloat16)
    ((first_casts, later_casts, saved_bytes, fused),) = run_ranks(1, costs, source, targets)
    assert first_casts >= 8 and later_casts == 0
    assert saved_bytes == 0, "nothing is kept for the base's weight gradients"
    assert fused == blocks


def benchmark_model():
    sys.path.append(str(ROOT / "benchmarks"))
    import step

    start_megatron()
    seeded_config()
    model, _ = step.build("te_backend", "llama8b-layers", "tensorwise+lora", dict(hidden_size=64))
    return [name for name, value in model.named_parameters() if value.requires_grad]


def test_the_benchmark_trains_adapters_on_all_dense_layers():
    (names,) = run_ranks(1, benchmark_model)
    assert len(names) == 4 * 4 * 2 and all(".adapter." in name for name in names)


def export_adapters(source):
    converter, chunks = adapted(source, "one", "dora")
    with pytest.raises(ValueError, match=r"DoRA's adapters alone.*export the merged model"):
        list(converter.export_adapter_weights(chunks))


def test_doras_adapters_are_not_exported_without_their_magnitudes(tmp_path):
    run_ranks(1, export_adapters, hugging_face.save_model("llama", tmp_path))


def split_experts(source, kind):
    with pytest.raises(ValueError, match="set expert_tensor_parallel_size to 1"):
        adapted(source, "sp-split-experts", kind)


@pytest.mark.parametrize("kind", ["dora", "lora-for-each-expert"])
def test_adapters_that_cannot_be_split_refuse_split_experts(tmp_path, kind):
    run_ranks(2, split_experts, hugging_face.save_model("qwen3_moe", tmp_path), kind)
