"""Settings for which Megatron would call TE's own modules."""

import contextvars

import pytest
import torch
import torch.nn.functional as F
from support import checkpoints
from support.models import (
    FP8,
    FP32,
    LLAMA,
    Trainer,
    assert_same_training,
    fused_blocks_run,
    make_config,
    make_model,
    start_megatron,
)
from support.plain import assert_trains_alike, in_plain_torch

pytestmark = pytest.mark.usefixtures("megatron")
EXPERTS = dict(
    LLAMA, num_moe_experts=2, moe_ffn_hidden_size=32, moe_shared_expert_intermediate_size=32
)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("fused_single_qkv_rope", dict(LLAMA, recompute_granularity="selective")),
        ("use_grouped_gemm_for_shared_expert", EXPERTS),
        (
            "use_te_activation_func",
            dict(EXPERTS, moe_layer_freq=[0, 1], moe_shared_expert_intermediate_size=None),
        ),
    ],
)
def test_a_flag_that_chooses_a_fusion_changes_no_bit(name, fields):
    models = (make_model(**fields, **FP8["tensorwise"], **{name: on}) for on in (True, False))
    assert_same_training(*map(Trainer, models), steps=1)


@pytest.mark.every_release
def test_the_fusion_of_rope_may_be_asked_for_after_the_build():
    late, plain = (make_model(**LLAMA, recompute_granularity="selective") for _ in range(2))
    late.config.fused_single_qkv_rope = True
    assert_same_training(Trainer(late), Trainer(plain), steps=1)
    assert make_config(transformer_impl="local", fused_single_qkv_rope=True).fused_single_qkv_rope


@pytest.mark.every_release
@pytest.mark.parametrize("function", [F.gelu, F.relu])
def test_tes_activations_have_the_gate_and_the_tanh_form(function):
    def by_hand(x):
        return F.gelu(x, approximate="tanh") if function is F.gelu else function(x)

    fields = dict(EXPERTS, **FP32, moe_layer_freq=[0, 1], init_method_std=0.2)
    ours = make_model(**fields | dict(activation_func=function, use_te_activation_func=True))
    with fused_blocks_run() as blocks:
        assert_trains_alike(ours, make_model(**fields | dict(activation_func=by_hand)), 1e-5)
    assert ("mlp" in blocks) == ("fused_mlp" in blocks) == (function is F.gelu)


def test_a_hook_on_tes_activation_is_called():
    hooked, plain = (make_model(**LLAMA, use_te_activation_func=True) for _ in range(2))
    calls = []
    hooked.decoder.layers[0].mlp.activation_func.register_forward_hook(lambda *_: calls.append(1))
    assert_same_training(Trainer(hooked), Trainer(plain), steps=1)
    assert len(calls) == 2


def test_fp8_output_proj_is_the_fp8_head():
    flagged = make_model(**FP8["delayed"], fp8_output_proj=True)
    with pytest.raises(ValueError, match="fp8_output_proj needs an FP8 recipe"):
        make_model(fp8_output_proj=True)
    start_megatron(fp8_output_head=True)
    assert flagged.fused_head.core.recipe
    assert_same_training(Trainer(flagged), Trainer(make_model(**FP8["delayed"])), steps=2)


def test_tes_activation_and_the_fp8_head_resume_exactly(tmp_path):
    fields = dict(LLAMA, **FP8["delayed"], use_te_activation_func=True, fp8_output_proj=True)
    histories = checkpoints.histories(
        checkpoints.check_resume(tmp_path, fields | {"num_layers": 1})
    )
    assert len(histories) == 5 and all(history.max() > 0 for history in histories.values())


@pytest.mark.every_release
@pytest.mark.parametrize(
    "fields", [dict(cuda_graph_impl="transformer_engine"), dict(external_cuda_graph=True)]
)
def test_tes_graphs_are_megatrons_own(fields):
    from megatron_plugin.config.validation import plans_for_gpu

    def settings(**fields):
        plans_for_gpu.set(True)
        return {k: v for k, v in vars(make_config(**fields)).items() if not callable(v)}

    found, expected = (
        contextvars.Context().run(settings, **x) for x in (fields, dict(cuda_graph_impl="local"))
    )
    assert found == expected


def test_fp8_as_a_mere_switch_is_the_hybrid_format():
    assert make_model(fp8=True).decoder.layers[0].mlp.linear_fc1.core.recipe.format == "hybrid"


def test_tes_rng_tracker_is_megatrons_which_recompute_can_rewind():
    from megatron.core.tensor_parallel import random

    random.model_parallel_cuda_manual_seed(1, te_rng_tracker=True, force_reset_rng=True)
    tracker = random.get_cuda_rng_tracker()
    assert type(tracker) is random.CudaRNGStatesTracker
    assert not tracker.use_cudagraphable_rng


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        (dict(use_te_activation_func=True, glu_linear_offset=1.0), "with glu_linear_offset"),
        (dict(cuda_graph_impl="local", overlap_moe_expert_parallel_comm=True), "replays none"),
        (dict(cuda_graph_impl="local", sequence_packing_scheduler="dp_balanced"), "scheduler with"),
    ],
)
def test_pairs_of_which_one_would_be_lost_are_refused(fields, problem):
    from megatron_plugin.config.validation import config_problems

    config = make_config(**LLAMA)
    vars(config).update(fields)
    assert any(problem in found for found in config_problems(config))


@pytest.mark.every_release
def test_latent_experts_train_as_on_plain_torch():
    fields = dict(EXPERTS, **FP32, moe_latent_size=24, num_layers=1, init_method_std=0.1)
    ours = make_model(**fields, moe_permute_fusion=True)
    reference = in_plain_torch(make_model(**fields, moe_grouped_gemm=False))
    experts = reference.decoder.layers[0].mlp.experts
    # Grouped experts list all first layers, and then all second ones.
    layers = [getattr(one, f"linear_fc{n}") for n in (1, 2) for one in experts.local_experts]
    experts._modules = {"in_order": torch.nn.ModuleList(layers), **experts._modules}
    assert layers[0].weight.shape == (64, 24)
    assert_trains_alike(ours, reference)


def test_latent_experts_resume_exactly_in_fp8(tmp_path):
    fields = dict(EXPERTS, **FP8["delayed"], moe_latent_size=24, num_layers=1)
    histories = checkpoints.histories(checkpoints.check_resume(tmp_path, fields))
    assert sum("latent" in key and bool(x.max() > 0) for key, x in histories.items()) == 2
