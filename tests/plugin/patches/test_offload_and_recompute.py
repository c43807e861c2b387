"""Offload, recompute and pipelining, alone and together, against the plain run's bits."""

import itertools
import os

import pytest
import torch
from support.checkpoints import check_resume, copied
from support.jobs import losses, pretrain
from support.models import (
    FP8,
    GPT,
    LLAMA,
    PRECISIONS,
    Trainer,
    assert_same_training,
    local_spec,
    make_config,
    make_model,
    start_megatron,
)
from support.ranks import run_ranks
from support.releases import has_field

DROPOUT = dict(num_layers=4, hidden_dropout=0.1, attention_dropout=0.1, min_offloaded_tensor_size=0)
MOE = dict(LLAMA, num_moe_experts=2, moe_shared_expert_intermediate_size=32, moe_grouped_gemm=True)
RESUMED = dict(LLAMA, **FP8["delayed"], num_layers=4, min_offloaded_tensor_size=0)
ATTENTION = ["qkv_linear", "core_attn", "attn_proj"]


def layers(count, **others):
    return dict(cpu_offloading=True, cpu_offloading_num_layers=count, **others)


def modules(*names, **others):
    return dict(fine_grained_activation_offloading=True, offload_modules=list(names), **others)


def full(method, count):
    return dict(recompute_granularity="full", recompute_method=method, recompute_num_layers=count)


def selective(*names):
    return dict(recompute_granularity="selective", recompute_modules=list(names))


OFFLOADS = [{}, layers(3), modules(*ATTENTION, "mlp_norm")]
RECOMPUTES = [{}, full("uniform", 2), full("block", 1), selective("core_attn", "mlp", "layernorm")]


def outcome(**fields):
    """The losses and gradients of two steps, and the weights and histories for a third."""
    trainer = Trainer(make_model(**fields))
    steps = [trainer.step() for _ in range(2)]
    offload = trainer.model.decoder.activation_offload
    moved = offload._shared.moved if offload else 0
    state = [*trainer.main_grads().values(), *copied(trainer.model).values()]
    return [*(each for each in steps if each is not None), *state], moved


def assert_change_no_bit(base, savers):
    plain, _ = outcome(**base)
    for saver in savers:
        found, moved = outcome(**base, **saver)
        assert all(itertools.starmap(torch.equal, zip(found, plain, strict=True))), saver
        assert (moved > 0) == any("offload" in name for name in saver), saver


@pytest.mark.parametrize(("index", "precision"), [*enumerate(PRECISIONS)], ids=PRECISIONS)
def test_offload_and_recompute_alone_and_in_pairs(megatron, index, precision):
    pairs = [{**a, **b} for a, b in itertools.product(OFFLOADS, RECOMPUTES)][1:]
    assert_change_no_bit(
        dict(GPT if index % 2 else LLAMA, **DROPOUT, **PRECISIONS[precision]), pairs
    )


@pytest.mark.parametrize("saver", [layers(2), full("uniform", 1)], ids=["offload", "recompute"])
def test_resume_is_exact_with(megatron, tmp_path, saver):
    resumed = check_resume(tmp_path, dict(RESUMED, **saver))
    plain = Trainer(make_model(**RESUMED))
    plain.train(6)
    assert all(map(torch.equal, resumed.parameters(), plain.model.parameters()))


def test_experts(megatron, tmp_path, monkeypatch):
    from torch.utils.cpp_extension import is_ninja_available

    if not is_ninja_available():
        pytest.skip(
            "needs ninja, with which Megatron compiles a helper to recompute norms and activations"
        )
    # In torch's shared folder, the lock of an interrupted build would block this one forever.
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    # The helper needs two of torch's headers, and all of them take six times as long to compile.
    (header := tmp_path / "torch" / "extension.h").parent.mkdir()
    header.write_text("#include <torch/csrc/Exceptions.h>\n#include <torch/csrc/utils/pybind.h>\n")
    monkeypatch.setenv("CPATH", str(tmp_path), prepend=os.pathsep)
    discarding = selective("layernorm", "moe_act")
    savers = [
        layers(2),
        modules("expert_fc1"),
        modules("moe_act"),
        modules("mlp_norm", **selective("layernorm")),
        selective("moe"),
        selective("shared_experts"),
        discarding,
        layers(2, **discarding),
        layers(2, **full("uniform", 1)),
    ]
    small = dict(DROPOUT, num_layers=3, bias_activation_fusion=True)
    assert_change_no_bit(dict(MOE, **small, **FP8["delayed"]), savers)
    biased = dict(GPT, num_moe_experts=2, moe_grouped_gemm=True)
    assert_change_no_bit(dict(biased, **small, **FP8["tensorwise"]), [discarding])
    assert_change_no_bit(dict(MOE, **small, **FP8["blockwise"]), [layers(2, **discarding)])


def test_each_named_module_moves_its_own_tensors(megatron):
    def moved(*names, **others):
        return outcome(
            **LLAMA, num_layers=3, min_offloaded_tensor_size=4096, **modules(*names, **others)
        )[1]

    hidden = 4 * 2 * 64 * 64 * 2  # passes, layers, tokens, features, bytes
    assert moved("mlp_norm") == hidden
    if has_field("activation_offload_fraction"):
        assert moved("mlp_norm", activation_offload_fraction=0.3) == hidden // 2
    assert moved("attn_norm") == moved("qkv_linear") == hidden // 2  # the first is the model's too
    # Q, K with V, and the output, which is the projection's input too.
    assert moved("core_attn") >= 3 * hidden
    assert moved("core_attn", "attn_proj") == moved("core_attn")


def test_auto_and_the_summary(megatron, capsys):
    fields = dict(LLAMA, **DROPOUT, **FP8["delayed"])
    plain = Trainer(make_model(**fields)).train(4)
    start_megatron(offload_auto=True)
    assert torch.equal(Trainer(make_model(**fields)).train(4), plain)
    assert capsys.readouterr().out.count("te-backend: offload moves") == 1


def test_the_limit_names_its_setting(megatron):
    fields = modules(*ATTENTION, fine_grained_offloading_buffer_size_gib=2**-18)
    with pytest.raises(torch.OutOfMemoryError, match="offload_pinned_gib"):
        outcome(**LLAMA, **DROPOUT, **fields)


def test_megatrons_own_layers_are_offloaded_too(megatron):
    fields = dict(
        GPT, spec=local_spec, transformer_impl="local", cross_entropy_loss_fusion=False, **DROPOUT
    )
    assert_change_no_bit(fields, [layers(2)])


def test_delayed_scaling_with_bf16_end_layers(megatron):
    fields = dict(LLAMA, **FP8["delayed"], num_layers=3, first_last_layers_bf16=True)
    trainers = [Trainer(make_model(**fields, **saver)) for saver in ({}, full("uniform", 1))]
    recipes = [layer.mlp.linear_fc1.core.recipe for layer in trainers[0].model.decoder.layers]
    assert [type(recipe).__name__ for recipe in recipes] == [
        "NoneType",
        "DelayedScaling",
        "NoneType",
    ]
    assert_same_training(*trainers)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (layers(1, cpu_offloading_weights=True), "cpu_offloading_weights=True"),
        (layers(2), "cpu_offloading_num_layers=2 .set it to 0 to 1"),
        (layers(1, cuda_graph_impl="local"), "offload with cuda_graph_impl='local'"),
        (layers(1, **modules("core_attn")), "turn one off"),
        (modules("gdp_qkv"), "offload_modules=.'gdp_qkv'"),
        (modules("core_attn", delta_offload_bytes_across_pp_ranks=1), "delta_offload_bytes"),
    ],
)
def test_refusals(megatron, fields, message):
    with pytest.raises(ValueError, match=message):
        make_config(**fields)


def pipelined(folder):
    start_megatron(pp=2)
    base = dict(LLAMA, **DROPOUT, **FP8["delayed"], deallocate_pipeline_outputs=True)
    savers = [
        layers(1),
        layers(3),
        modules(*ATTENTION),
        full("block", 1),
        layers(2, **full("uniform", 1)),
    ]
    assert_change_no_bit(base, savers)
    check_resume(
        folder, dict(RESUMED, **layers(1), **full("block", 1)), use_distributed_optimizer=True
    )
    held = Trainer(
        make_model(**RESUMED, **layers(1), fp8_param=True),
        use_distributed_optimizer=True,
        fp8_param_gather=True,
    )
    plain = Trainer(make_model(**RESUMED), use_distributed_optimizer=True)
    for trainer in (held, plain):
        trainer.gradients()
    assert all(map(torch.equal, held.main_grads().values(), plain.main_grads().values()))
    start_megatron(tp=2)
    overlap = dict(sequence_parallel=True, tp_comm_overlap=True)
    assert_change_no_bit(dict(LLAMA, **DROPOUT, **FP8["tensorwise"], **overlap), [layers(2)])
    split = dict(full("uniform", 1), distribute_saved_activations=True)
    assert_change_no_bit(dict(LLAMA, **DROPOUT), [layers(3, **split)])
    return True


def test_with_pipeline_and_tensor_parallelism(tmp_path):
    assert all(run_ranks(2, pipelined, tmp_path))


def graphed():
    from megatron.core.full_cuda_graph import FullCudaGraphWrapper, get_shared_capture_stream

    start_megatron(graphs=True)
    torch.cuda.set_stream(get_shared_capture_stream())  # as `pretrain` does to build DDP
    base = dict(LLAMA, **FP8["delayed"], num_layers=4, min_offloaded_tensor_size=0)
    base.update(use_cpu_initialization=False)
    eager = Trainer(make_model(**base)).train(5)
    for saver in (layers(2), modules(*ATTENTION, fine_grained_offloading_max_inflight_offloads=1)):
        trainer = Trainer(make_model(**base, **saver, cuda_graph_impl="full_iteration"))
        trainer.schedule = FullCudaGraphWrapper(trainer.schedule, cuda_graph_warmup_steps=1)
        assert torch.equal(trainer.train(5), eager)
        offload = trainer.model.decoder.activation_offload
        assert offload._passes == 4 and offload._shared.pool._free_in_graphs  # then it replays
        FullCudaGraphWrapper.reset_cuda_graph()
    return True


@pytest.mark.gpu
def test_offload_within_a_cuda_graph():
    assert all(run_ranks(1, graphed))


@pytest.mark.gpu
def test_pretrain_with_offload_modules():
    """On a GPU, Megatron first tries to bind the rank to that GPU's cores."""
    flags = "--mock-data --bf16 --deterministic-mode --min-offloaded-tensor-size 0"
    log = pretrain(f"{flags} --fine-grained-activation-offloading --offload-modules core_attn")
    assert "te-backend: offload moves" in log
    assert len(losses(log)) == 6 and losses(log) == losses(pretrain(flags))


def test_interleaved_pipelining_with_offload_and_recompute():
    flags = (
        "--mock-data --bf16 --fp8-format hybrid --deterministic-mode "
        "--train-iters 3 --eval-interval 2 "
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    )
    savers = "--cpu-offloading-num-layers 1 --min-offloaded-tensor-size 0 --recompute-activations"
    log = pretrain(f"{flags} {savers}", ranks=2)
    assert "te-backend: offload moves 0.1 MiB" in log
    assert len(losses(log)) == 3 and losses(log) == losses(pretrain(flags, ranks=2))
