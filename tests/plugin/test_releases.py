"""A short pass through every feature. CI runs it on each supported release of megatron-core."""

import ast
import importlib
import inspect

import pytest
import torch
from support.checkpoints import check_resume
from support.jobs import DATA
from support.models import (
    FP8,
    FP32,
    LLAMA,
    MLA,
    PRECISIONS,
    STOCK,
    Trainer,
    assert_same_training,
    fused_blocks_run,
    load,
    local_spec,
    make_model,
    save,
    start_megatron,
    train,
)
from support.numerics import error
from support.ranks import run_ranks
from support.releases import has_field
from support.sequences import packed_losses, shared_losses

import megatron_plugin

pytestmark = [pytest.mark.usefixtures("megatron"), pytest.mark.every_release]

# One dense layer, and one of experts.
MIXED = dict(LLAMA, num_moe_experts=4, moe_layer_freq=[0, 1], moe_permute_fusion=True)
FULL = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)


def test_every_feature_finds_its_targets():
    from megatron_plugin.config import known_code, known_fields
    from megatron_plugin.runtime import compat, patching

    for feature in patching.FEATURES.values():
        for module in filter(compat.has_module, {patch.module for patch in feature.patches}):
            importlib.import_module(f"megatron.{module}")
    assert not [one.obstacle for one in patching.FEATURES.values() if one.obstacle]
    assert compat.IS_TESTED and not known_fields.NEW_FIELDS
    assert not known_code.EDITED


def test_rope_has_the_parameters_of_the_function_that_megatron_defines_beside_te():
    from megatron.core.extensions import transformer_engine

    from megatron_plugin.modules.rope import rotate

    nodes = ast.walk(ast.parse(inspect.getsource(transformer_engine)))
    (theirs,) = (x for x in nodes if getattr(x, "name", None) == "fused_apply_rotary_pos_emb")
    assert [x.arg for x in theirs.args.args] == list(inspect.signature(rotate).parameters)


def test_it_trains_as_megatrons_own_layers_do(tmp_path):
    fields = dict(LLAMA, **FP32, qk_layernorm=True, init_method_std=0.05)
    stock = save(make_model(local_spec, **fields | STOCK), tmp_path)
    ours = load(make_model(**fields), tmp_path)
    for found, expected in zip(train(ours), train(stock), strict=True):
        assert error(found, expected) < 1e-5


@pytest.mark.parametrize("precision", PRECISIONS)
def test_dense_and_expert_layers_are_fused_and_follow_bf16(precision):
    fused, hooked = (Trainer(make_model(**MIXED, **PRECISIONS[precision]), 1) for _ in range(2))
    for module in hooked.model.modules():
        module.register_forward_hook(lambda *_: None)
    with fused_blocks_run() as blocks:
        assert_same_training(fused, hooked, steps=2)
    assert blocks == ["project_qkv", "mlp", "project_qkv", "fused_mlp"] * 2
    assert fused.model.fused_head is not None
    difference = error(fused.step(), Trainer(make_model(**MIXED), 1).train(3)[-1])
    assert difference < 5e-3 and (difference > 0) == (precision != "bf16")


@pytest.mark.parametrize(
    "saver",
    [
        FULL,
        dict(recompute_granularity="selective", recompute_modules=["core_attn", "mlp", "moe"]),
        dict(cpu_offloading=True, cpu_offloading_num_layers=1),
        dict(fine_grained_activation_offloading=True, offload_modules=["core_attn", "moe_act"]),
    ],
    ids=["full", "selective", "offload", "fine-grained"],
)
def test_recompute_and_offload_change_no_bit(saver):
    fields = dict(MIXED, **FP8["tensorwise"], min_offloaded_tensor_size=1)
    saving = Trainer(make_model(**fields, **saver), 1)
    assert_same_training(Trainer(make_model(**fields), 1), saving)
    if offload := saving.model.decoder.activation_offload:
        assert offload.summary().bytes_moved
    assert bool(offload) == ("recompute_granularity" not in saver)


def test_recomputed_multi_token_prediction_gets_its_gradients_under_fp8():
    fields = dict(MLA, **FP8["tensorwise"], mtp_num_layers=1)
    assert_same_training(Trainer(make_model(**fields)), Trainer(make_model(**fields, **FULL)), 1)


def test_the_spec_flags_function_may_arrive_uncalled():
    uncalled = make_model(lambda config: megatron_plugin.get_gpt_layer_spec, mtp_num_layers=1)
    assert torch.equal(Trainer(uncalled).step(), Trainer(make_model(mtp_num_layers=1)).step())


def test_a_resumed_job_with_fp8_parameters_has_the_same_bits(tmp_path):
    fields = dict(MIXED, **FP8["delayed"], fp8_amax_history_len=4, fp8_param=True)
    check_resume(tmp_path, fields, use_distributed_optimizer=True, fp8_param_gather=True)


def test_a_checkpoint_of_the_newest_format_loads_or_is_refused_by_name():
    folder = DATA / "checkpoint-v1"
    from megatron.core.dist_checkpointing import load_common_state_dict, serialization

    if hasattr(serialization, "_legacy_common_state_exists"):
        assert isinstance(load_common_state_dict(str(folder)), dict)
    else:
        with pytest.raises(ValueError, match=r"has no common\.pt, so megatron-core"):
            load_common_state_dict(str(folder))


@pytest.mark.parametrize("name", ["hybrid_context_parallel", "moe_use_legacy_grouped_gemm"])
def test_a_mode_that_later_releases_dropped_is_refused(name):
    if not has_field(name):
        pytest.skip(f"this Megatron lacks {name}")
    with pytest.raises(ValueError, match=f"{name}=True"):
        make_model(**MIXED, **{name: True})


def test_the_chunked_head_serves_mtp_or_says_why_not():
    from megatron_plugin.modules.head import HAS_HEAD_SLOT

    plain = Trainer(make_model(**FP32, mtp_num_layers=1)).train(2)
    start_megatron(loss_chunk_tokens=16)
    if HAS_HEAD_SLOT:
        assert error(Trainer(make_model(**FP32, mtp_num_layers=1)).train(2), plain) < 1e-5
    else:
        with pytest.raises(ValueError, match="do not work with MTP on megatron-core"):
            make_model(mtp_num_layers=1)


LAYOUTS = {  # The sizes of the groups, the config's fields, and DDP's settings.
    "tp-overlap": (dict(tp=2), dict(sequence_parallel=True, tp_comm_overlap=True), {}),
    "pp": (dict(pp=2), {}, {}),
    "ep": (dict(ep=2), {}, dict(use_distributed_optimizer=True, overlap_grad_reduce=True)),
    "cp": (dict(cp=2), dict(cp_comm_type=["a2a", "p2p"]), {}),
    "cp-packed": (dict(cp=2), {}, {}),
}


def gradient_norms(folder, is_parallel):
    found = {}
    for name, (sizes, fields, ddp) in LAYOUTS.items():
        start_megatron(**sizes if is_parallel else {})
        model = make_model(**MIXED, **FP32, **fields if is_parallel else {})
        (load if is_parallel else save)(model, folder / name)
        forward = {"cp": shared_losses, "cp-packed": packed_losses}.get(name)
        found[name] = train(model, **ddp, **dict(forward=forward) if forward else {})[1]
    return found


def test_two_ranks_train_as_one_does(tmp_path):
    alone = gradient_norms(tmp_path, False)
    for found in run_ranks(2, gradient_norms, tmp_path, True):
        for name, expected in alone.items():
            assert error(found[name], expected) < 1e-4, name
