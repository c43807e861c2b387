"""Megatron's flex dispatcher, over a double of DeepEP, against its all-to-all dispatcher."""

import contextlib
from unittest import mock

import pytest
import torch
from support import deep_ep_double
from support.models import (
    FP8,
    FP32,
    LLAMA,
    Trainer,
    assert_same_training,
    make_model,
    start_megatron,
    starve_the_last_experts,
    train,
)
from support.numerics import error
from support.ranks import run_ranks
from support.releases import has_field

MOE = dict(LLAMA, num_moe_experts=4, moe_ffn_hidden_size=48, moe_router_dtype="fp32", num_layers=1)
FUSED = dict(moe_permute_fusion=True)
DEEPEP = dict(moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend="deepep")
HYBRIDEP = dict(DEEPEP, moe_flex_dispatcher_backend="hybridep")


def hook_the_experts(model):
    model.decoder.layers[0].mlp.experts.register_forward_hook(lambda *_: None)
    return model


@contextlib.contextmanager
def counting_folds():
    from megatron_plugin.modules import deepep

    with mock.patch.object(deepep, "compute", wraps=deepep.compute) as compute:
        yield compute


def gaps_from_all_to_all(sizes):
    start_megatron(**sizes)
    deep_ep_double.install()
    plain = dict(MOE, sequence_parallel="tp" in sizes)
    cases = {
        "fp32": (FP32 | FUSED, DEEPEP),
        "fp32, HybridEP": (FP32 | FUSED, HYBRIDEP),
    }
    if "ep" in sizes:
        cases |= {
            "fp32, unfused": (FP32, DEEPEP),
            "fp32, one by one": (FP32 | FUSED | dict(moe_grouped_gemm=False), DEEPEP),
            "fp32, dropped": (FP32 | FUSED | dict(moe_expert_capacity_factor=0.6), DEEPEP),
            "fp32, starved": (FP32 | FUSED, DEEPEP),
            "blockwise": (FP8["blockwise"] | FUSED, DEEPEP),
            "tensorwise, HybridEP": (FP8["tensorwise"] | FUSED, HYBRIDEP),
        }
    if "ep" in sizes and has_field("moe_expert_rank_capacity_factor"):
        spare_rows = dict(moe_expert_rank_capacity_factor=3.0, use_transformer_engine_op_fuser=True)
        cases["tensorwise, spare rows"] = FP8["tensorwise"] | FUSED, HYBRIDEP | spare_rows
    gaps = {}
    for name, (fields, flex) in cases.items():
        change = starve_the_last_experts if "starved" in name else lambda model: model
        runs = [train(change(make_model(**plain | fields | each)), steps=2) for each in (flex, {})]
        gaps[name] = [float(error(*pair)) for pair in zip(*runs, strict=True)]
    return gaps


@pytest.mark.parametrize(
    "sizes",
    [pytest.param(dict(ep=2), marks=pytest.mark.every_release), dict(tp=2, etp=2)],
    ids=["ep", "etp"],
)
def test_it_trains_as_the_all_to_all_does(sizes):
    for name, (losses, norms) in run_ranks(2, gaps_from_all_to_all, sizes)[0].items():
        # Each rank's part of a token's sum is rounded before it travels.
        bounds = (1e-5, 1e-4) if "fp32" in name else (5e-3, 2e-2)
        assert losses < bounds[0] and norms < bounds[1], name


def folds_with_and_without_a_hook():
    start_megatron(ep=2)
    deep_ep_double.install()
    padded = dict(FP8["delayed"], moe_router_padding_for_quantization=True)
    counts = []
    for fields in (dict(add_bias_linear=True), FP8["tensorwise"], FP8["blockwise"], padded):
        folded, hooked = (make_model(**MOE | FUSED | DEEPEP | fields) for _ in range(2))
        with counting_folds() as compute:
            assert_same_training(Trainer(folded), Trainer(hook_the_experts(hooked)))
        layers = {call.args[0] for call in compute.call_args_list}
        counts.append(compute.call_count if layers == {folded.decoder.layers[0].mlp} else None)

    model = make_model(**MOE | FUSED | DEEPEP)
    manager = model.decoder.layers[0].mlp.token_dispatcher._comm_manager
    stock = manager.get_restored_hidden_states_by_experts
    manager.get_restored_hidden_states_by_experts = patched = mock.Mock(wraps=stock)
    Trainer(model).gradients()
    return counts, patched.call_count


def test_experts_read_deepeps_tokens_in_place_to_the_same_bits_unless_somebody_would_notice():
    assert run_ranks(2, folds_with_and_without_a_hook) == [([3, 3, 3, 3], 1)] * 2


def test_the_routing_map_is_megatrons_and_needs_no_value_on_the_host(megatron):
    from megatron.core.transformer.moe.token_dispatcher import _DeepepManager

    manager, ours = mock.Mock(num_local_experts=5), _DeepepManager._indices_to_multihot
    indices = torch.rand(40, 12).topk(4).indices
    indices, probs = indices.where(indices < 5, -1), torch.rand(40, 4, requires_grad=True)
    (chosen, weights), wanted = (each(manager, indices, probs) for each in (ours, ours.__wrapped__))
    assert torch.equal(chosen, wanted[0]) and torch.equal(weights, wanted[1])
    grad = torch.randn(40, 5)
    assert torch.equal(*(torch.autograd.grad(x, probs, grad)[0] for x in (weights, wanted[1])))
    # The meta device has no values to read.
    assert ours(manager, indices.to("meta"), probs.to("meta"))[0].shape == (40, 5)
