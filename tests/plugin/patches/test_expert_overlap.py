"""The schedule that overlaps the experts' all-to-all, against Megatron's ordinary one."""

from unittest import mock

import pytest
import torch
from support.jobs import losses, pretrain
from support.models import (
    FP8,
    LLAMA,
    MLA,
    Trainer,
    assert_same_training,
    make_model,
    start_megatron,
)
from support.ranks import run_ranks
from support.releases import is_newest

from te_backend.fp8 import weight_cast

EXPERTS = dict(
    LLAMA,
    num_moe_experts=4,
    moe_ffn_hidden_size=32,
    moe_shared_expert_intermediate_size=32,
    moe_layer_freq=[0, 1],
    moe_permute_fusion=True,
)
OVERLAP = dict(overlap_moe_expert_parallel_comm=True)
DELAY = dict(OVERLAP, delay_wgrad_compute=True)
DDP = dict(use_distributed_optimizer=True, overlap_grad_reduce=True, bucket_size=5000)


def make_trainer(**fields):
    return Trainer(make_model(**EXPERTS | fields), microbatches=4, **DDP)


def waits_for_backward_dw():
    """The layers whose `main_grad` changes in that call."""
    trainer, changed = make_trainer(**DELAY), set()
    for name, layer in trainer.model.named_modules():
        if "linear" in name and hasattr(layer, "core"):

            def backward_dw(name=name, layer=layer, real=layer.backward_dw):
                weight = layer.weight0 if "mlp.experts" in name else layer.weight
                before = weight.main_grad.clone()
                real()
                changed.update([] if torch.equal(before, weight.main_grad) else [name])

            layer.backward_dw = backward_dw
    trainer.gradients()
    return changed


def compare():
    start_megatron(ep=2)
    for fields, schedule in (
        ({}, DELAY),
        (dict(FP8["delayed"], num_moe_experts=2), OVERLAP),
        (dict(FP8["tensorwise"], num_moe_experts=2, fp8_wgrad=False), OVERLAP),
        (dict(FP8["blockwise"], moe_latent_size=32), DELAY),
    ):
        assert_same_training(make_trainer(**fields, **schedule), make_trainer(**fields), steps=2)
    with mock.patch.object(weight_cast, "cast_stack", wraps=weight_cast.cast_stack) as casts:
        make_trainer(**FP8["tensorwise"], **OVERLAP).train(2)
    assert casts.call_count == 4  # The experts' two stacks are cast once a step.
    for pattern in ([1, 0], 2):
        with pytest.raises(ValueError, match="a dense last layer"):
            make_trainer(**OVERLAP, moe_layer_freq=pattern)
    forgetful = make_trainer(**DELAY)
    forgetful.model.decoder.layers[1].self_attention.linear_proj.backward_dw = lambda: None
    assert_same_training(forgetful, make_trainer(), steps=1)
    return waits_for_backward_dw()


@pytest.mark.every_release
def test_it_changes_no_bit_and_the_gradients_really_wait():
    for changed in run_ranks(2, compare):
        assert len(changed) == 10, changed


def moved_for_the_same_bits(fields, *offloads, steps=1):
    """The bytes that each of these offloads moves."""
    fields = dict(DELAY, num_layers=3, moe_layer_freq=[0, 1, 1], hidden_dropout=0.1) | fields
    start_megatron(ep=2)
    plain, moved = make_trainer(**fields), []
    expected = plain.train(steps), *plain.main_grads().values()
    for offload in offloads:
        start_megatron(ep=2, offload_auto=not offload)
        trainer = make_trainer(**fields, **offload, min_offloaded_tensor_size=128)
        found = trainer.train(steps), *trainer.main_grads().values()
        assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True)), offload
        moved.append(trainer.model.decoder.activation_offload.summary().bytes_moved)
    return moved


def offloaded():
    def modules(*names):
        return dict(fine_grained_activation_offloading=True, offload_modules=list(names))

    layers = dict(cpu_offloading=True, cpu_offloading_num_layers=2)
    assert all(moved_for_the_same_bits(FP8["delayed"], layers, modules("expert_fc1", "moe_act")))
    if not is_newest():
        return
    assert all(moved_for_the_same_bits(dict(num_moe_experts=2), {}, steps=2))
    full = dict(recompute_granularity="full", recompute_method="block", recompute_num_layers=1)
    assert all(moved_for_the_same_bits(dict(full, hidden_dropout=0.0), layers))
    selective = dict(recompute_granularity="selective", recompute_modules=["mla_up_proj"])
    attention, norm = moved_for_the_same_bits(
        dict(MLA, **selective, mtp_num_layers=1, hidden_dropout=0.0),
        modules("qkv_linear", "core_attn"),
        modules("mlp_norm"),
    )
    assert attention > norm == 2 * 64 * 64 * 2  # the dense layer's: passes, tokens, features, bytes


@pytest.mark.every_release
def test_offload_changes_no_bit_of_it():
    run_ranks(2, offloaded)


def test_pretrain_runs_it_and_resumes_exactly_with_offload(tmp_path):
    flags = (
        "--num-layers 2 --mock-data --bf16 --fp8-format hybrid --deterministic-mode --swiglu "
        "--num-experts 4 --expert-model-parallel-size 2 --moe-grouped-gemm --disable-bias-linear "
        "--moe-token-dispatcher-type alltoall --overlap-moe-expert-parallel-comm --eval-iters 0 "
        f"--delay-wgrad-compute --train-iters 4 --save {tmp_path} --save-interval 2"
    )
    whole = losses(pretrain(flags, ranks=2, NCCL_ALGO="Ring"))
    flags += " --cpu-offloading-num-layers 1 --min-offloaded-tensor-size 0"
    again = losses(pretrain(f"{flags} --load {tmp_path} --ckpt-step 2", ranks=2, NCCL_ALGO="Ring"))
    assert again == {step: whole[step] for step in (3, 4)}
