"""Megatron-Bridge's LoRA and DoRA: transformers must find the adapted model in the export."""

import contextlib
import inspect
import sys
from unittest import mock

import pytest
import torch
from support import bridge, hugging_face
from support.jobs import ROOT
from support.models import (
    DEVICE,
    FP8,
    FP32,
    GPT,
    LLAMA,
    PRECISIONS,
    Trainer,
    fused_blocks_run,
    load,
    make_model,
    save,
    seeded_config,
    start_megatron,
)
from support.numerics import ROUNDING, error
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


def fused_passes():
    """A spy on the fast path's forward passes."""
    from te_backend.layers.dense.lora import LoraCall

    return mock.patch.object(LoraCall, "forward", autospec=True, side_effect=LoraCall.forward)


def train_and_export(source, layout, kind, folder):
    converter, chunks = adapted(source, layout, kind)
    untrained, trainer = bridge.logits(chunks), Trainer(chunks[0].train())
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.01
    before = {name: x.detach().clone() for name, x in chunks[0].named_parameters()}
    is_fused = kind != "dora" and chunks[0].config.tensor_model_parallel_size == 1
    with fused_passes() as passes:
        for _ in range(3):
            trainer.step()
    assert passes.called == is_fused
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
                ("gemma3_text", "one"),
            ]
        ),
        ("qwen3_moe", "ep", "lora-for-each-expert"),
        ("gpt_oss", "pp", "lora-for-each-expert"),
        ("qwen3_moe", "sp-split-experts", "lora"),
        ("gemma3_text", "sp", "lora"),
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


def costs(source, targets, dropout):
    """Of three steps in FP8: the weights' casts, the FP8 bytes saved, and the fused blocks run."""
    from megatron.bridge.peft.lora import LoRA

    from te_backend.fp8.weight_cast import WeightCast

    peft = LoRA(target_modules=targets, dropout=dropout)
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
    ("targets", "dropout", "blocks"),
    [
        (["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"], 0.0, ["mlp", "project_qkv"]),
        (["linear_qkv"], 0.1, ["mlp"]),
        (["linear_proj"], 0.1, ["mlp", "project_qkv"]),
        (["linear_fc2"], 0.1, ["project_qkv"]),
    ],
    ids=["all", "qkv", "proj", "fc2"],
)
def test_a_frozen_base_is_cast_once_and_only_a_block_with_dropout_steps_aside(
    tmp_path, targets, dropout, blocks
):
    source = hugging_face.save_model("llama", tmp_path, torch.bfloat16)
    ((first_casts, later_casts, saved_bytes, fused),) = run_ranks(
        1, costs, source, targets, dropout
    )
    assert first_casts >= 8 and later_casts == 0
    assert saved_bytes == 0, "nothing is kept for the base's weight gradients"
    assert fused == blocks


def lora_model(lora=None, **fields):
    """One layer, with adapters on its four linear layers whose updates are not zero."""
    from megatron.bridge.peft.lora import LoRA

    model = make_model(**{"num_layers": 1} | fields)
    model = LoRA(**dict(dim=8, alpha=12) | (lora or {}))(model).to(DEVICE)
    generator = torch.Generator().manual_seed(2)
    for name, value in model.named_parameters():
        if ".adapter." in name or name.endswith("bias"):
            value.data.copy_(0.05 * torch.randn(value.shape, generator=generator))
    return model


def wrappers_of(model):
    return [module for module in model.modules() if hasattr(module, "to_wrap")]


@contextlib.contextmanager
def fused_adapters(count):
    """Asserts how many forward passes of a wrapped layer take the fast path inside."""
    with fused_passes() as passes:
        yield
    assert passes.call_count == count


@contextlib.contextmanager
def bridges_own_forward():
    from megatron.bridge.peft.lora_layers import LoRALinear

    own = inspect.unwrap(LoRALinear.forward)
    with mock.patch.object(LoRALinear, "forward", lambda *args: own(*args)), fused_adapters(0):
        yield


def trained(model, steps=1, **ddp_settings):
    """The losses of the last step, and each adapter matrix's `main_grad`."""
    trainer = Trainer(model, **ddp_settings)
    for _ in range(steps - 1):
        trainer.step()
    losses = trainer.gradients()
    return losses, *(x.main_grad.clone() for x in model.parameters() if x.requires_grad)


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) < tolerance


def layer_results(wrapper, tokens=37):
    """The output and the gradients of the input and of what learns, then the input."""
    weight, generator = wrapper.to_wrap.weight, torch.Generator().manual_seed(3)
    grad, x = (torch.randn(tokens, 1, n, generator=generator).to(weight) for n in weight.shape)
    output = wrapper(x.requires_grad_())[0]
    learners = [value for value in wrapper.parameters() if value.requires_grad]
    return output, *torch.autograd.grad(output, [x, *learners], grad), x


def compare_layers():
    start_megatron()
    for fields in PRECISIONS.values():
        ours, theirs = (wrappers_of(lora_model(**LLAMA, **fields)) for _ in range(2))
        for fused, unfused in zip(ours, theirs, strict=True):
            with fused_adapters(1):
                *actual, x = layer_results(fused)
            with bridges_own_forward():
                expected = layer_results(unfused)[:-1]
            assert_close(actual, expected, ROUNDING[torch.bfloat16])
            if fields is not FP8["delayed"]:  # There a second pass has other scales.
                assert_as_accurate(unfused, actual[0], expected[0], x)


def assert_as_accurate(wrapper, actual, expected, x):
    base, _, normalized = wrapper.base_linear_forward(x)
    down, up = (value.double() for value in wrapper.adapter.parameters())
    exact = base + 1.5 * normalized.double() @ down.t() @ up.t()
    assert error(actual, exact) <= error(expected, exact)


def test_a_fused_lora_layer_equals_bridges_and_is_as_accurate():
    run_ranks(1, compare_layers)


def compare_models():
    start_megatron()
    for fields in (LLAMA | dict(qk_layernorm=True), GPT | dict(gradient_accumulation_fusion=False)):
        with fused_adapters(2 * 4), fused_blocks_run() as blocks:
            actual = trained(lora_model(**FP32, **fields))
        assert blocks == ["project_qkv", "mlp"] * 2
        with bridges_own_forward():
            assert_close(actual, trained(lora_model(**FP32, **fields)), 1e-5)

    def hooked():
        """A hook doubles one gradient, one matrix is frozen, and a norm and a bias learn."""
        model = lora_model(**FP32)
        mlp = model.decoder.layers[0].mlp
        mlp.linear_fc1.adapter.linear_in.weight.register_hook(lambda grad: 2 * grad)
        mlp.linear_fc1.adapter.linear_out.weight.requires_grad_(False)
        mlp.linear_fc2.adapter.linear_in.weight.requires_grad_(False)
        mlp.linear_fc1.to_wrap.layer_norm_weight.requires_grad_()
        mlp.linear_fc1.to_wrap.bias.requires_grad_()
        return model

    with fused_adapters(2 * 4):
        actual = trained(hooked())
    with bridges_own_forward():
        assert_close(actual, trained(hooked()), 1e-5)


def test_fused_blocks_with_lora_train_as_bridge_does():
    run_ranks(1, compare_models)


def observe(layer):
    from te_backend.debug import collector, probe

    observer = probe.Probe("layer", layer.core, probe.ShardingRole((), {}), ())
    observer.begin_step({name: probe.RequestedStats() for name in ("activation", "dgrad")})
    collector.connect(observer)


def compare_bits():
    start_megatron()
    fields = LLAMA | FP8["delayed"]
    expected = trained(lora_model(**fields), steps=2)
    watched = lora_model(**fields)
    for wrapper in wrappers_of(watched):
        wrapper.register_forward_hook(lambda *args: None)
        observe(wrapper.to_wrap)
    whole = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    parts = dict(recompute_granularity="selective", recompute_modules=["core_attn", "mlp"])
    for model, passes in [
        (watched, 4),
        (lora_model(**fields, **whole), 8),
        (lora_model(**fields, **parts), 6),
    ]:
        with fused_adapters(2 * 2 * passes), fused_blocks_run() as blocks:
            assert all(map(torch.equal, trained(model, steps=2), expected))
        assert bool(blocks) == (model is not watched)

    fields["num_layers"] = 2
    expected = trained(lora_model(**fields), steps=2)
    for offload in (
        dict(cpu_offloading=True, cpu_offloading_num_layers=1),
        dict(fine_grained_activation_offloading=True, offload_modules=["core_attn", "attn_proj"]),
    ):
        model = lora_model(**fields, **offload, min_offloaded_tensor_size=0)
        assert all(map(torch.equal, trained(model, steps=2), expected))
        assert model.decoder.activation_offload.summary().bytes_moved


def test_recompute_offload_statistics_and_outer_hooks_change_no_bit_of_fused_lora():
    run_ranks(1, compare_bits)


def kept_bytes(model):
    storages = {}

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.decoder.layers[0].mlp(torch.ones(32, 1, 64, device=DEVICE).bfloat16())
    return sum(storage.nbytes() for storage in storages.values())


def change_adapters():
    from megatron_plugin.config import known_code
    from megatron_plugin.modules import fused_lora

    def subclass(module):
        module.__class__ = type("Subclass", (type(module),), {})

    def patch(module):
        module.forward = lambda *args, forward=module.forward: forward(*args)

    def hook(module):
        module.register_forward_hook(lambda *args: None)

    start_megatron()
    inner = ["to_wrap", "adapter", "adapter.linear_in", "adapter.linear_out"]
    inner += ["adapter.activation", "adapter.dropout"]
    for place, change in [
        *((place, change) for place in inner for change in (subclass, patch, hook)),
        ("", subclass),
        ("", patch),
        ("", lambda wrapper: wrapper.disable_adapter_layers()),
        ("to_wrap", lambda base: base.requires_grad_()),
        ("adapter", lambda adapter: setattr(adapter, "activation", torch.nn.SiLU())),
        ("adapter", lambda adapter: setattr(adapter, "dropout", torch.nn.Dropout(0.1))),
    ]:
        model = lora_model(**LLAMA)
        change(model.decoder.layers[0].mlp.linear_fc1.get_submodule(place))
        with fused_adapters(1):  # FC2's
            kept_bytes(model)

    model = lora_model(**LLAMA)
    with fused_adapters(2):  # The input, its deviations, FC1's output and two narrow products.
        assert kept_bytes(model) == 32 * (2 * 64 + 4 + 2 * 256 + 2 * 2 * 8)
    fused_lora._is_known_wrapper.cache_clear()
    with mock.patch.object(known_code, "_known", set), fused_adapters(0):
        kept_bytes(model)


def test_fused_lora_keeps_little_and_steps_aside_for_any_change():
    run_ranks(1, change_adapters)


def compare_on_two_ranks():
    overlap = dict(overlap_grad_reduce=True, overlap_param_gather=True, bucket_size=1000)
    for sizes, fields, settings, passes in [
        ({}, {}, dict(overlap, use_distributed_optimizer=True, steps=2, microbatches=4), 16),
        (dict(cp=2), dict(cp_comm_type="a2a"), {}, 8),
    ]:
        start_megatron(**sizes)
        with fused_adapters(passes):
            actual = trained(lora_model(**LLAMA, **FP32, **fields), **settings)
        with bridges_own_forward():
            expected = trained(lora_model(**LLAMA, **FP32, **fields), **settings)
        assert_close(actual, expected, 1e-5)


def test_fused_lora_serves_data_and_context_parallelism():
    run_ranks(2, compare_on_two_ranks)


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
