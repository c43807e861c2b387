"""MLA's up-projections with their RoPE: the bits of the single layers, and good manners."""

import itertools
import shutil
import weakref
from unittest import mock

import pytest
import torch
from support.models import (
    FP8,
    FP32,
    MLA,
    Trainer,
    assert_same_training,
    batch,
    make_model,
    token_losses,
)
from support.numerics import error
from support.sequences import packed_losses
from test_fused_blocks import nodes_of

pytestmark = pytest.mark.usefixtures("megatron")

ONE_LAYER = dict(MLA, num_layers=1)
CASES = {
    "bf16": ({}, token_losses),
    "packed": (FP8["blockwise"], packed_losses),
    "no norms": (dict(FP8["delayed"], q_lora_rank=None, qk_layernorm=False), token_losses),
    "ragged": (dict(FP8["tensorwise"], qk_head_dim=10, qk_pos_emb_head_dim=6), token_losses),
    "one down-projection": (dict(FP8["delayed"], mla_down_proj_fusion=True), token_losses),
}


def is_fused(losses):
    return {"_ProjectQueriesBackward", "_ProjectKeysBackward"} <= {*nodes_of(losses)}


@pytest.mark.every_release
@pytest.mark.parametrize("name", CASES)
def test_fused_and_single_layers_give_the_same_bits(name):
    fields, forward = CASES[name]
    fused, single = (Trainer(make_model(**ONE_LAYER | fields), forward=forward) for _ in range(2))
    attention = single.model.decoder.layers[0].self_attention
    attention.linear_kv_up_proj.register_forward_hook(lambda *_: None)
    assert_same_training(fused, single, steps=2)
    assert is_fused(forward(fused.model, batch(0)))
    assert not is_fused(forward(single.model, batch(0)))


@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
def test_recomputed_up_projections_give_the_same_bits():
    fields = ONE_LAYER | FP8["blockwise"]
    selective = dict(recompute_granularity="selective", recompute_modules=["mla_up_proj"])
    kept, recomputed = (Trainer(make_model(**fields, **extra)) for extra in ({}, selective))
    assert_same_training(kept, recomputed, steps=2)


@pytest.mark.parametrize(
    ("child", "stays_fused"),
    [("linear_q_up_proj", False), ("linear_kv_down_proj", True), ("kv_layernorm", True)],
)
def test_a_hook_on_a_child_counts(child, stays_fused):
    model = make_model(**ONE_LAYER)
    before = token_losses(model, batch(0))
    module = model.decoder.layers[0].self_attention.get_submodule(child)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1))
    after = token_losses(model, batch(0))
    assert is_fused(after) == stays_fused and not torch.equal(before, after)


def embedding_of(model):
    return model.decoder.layers[0].self_attention.rotary_pos_emb


@pytest.mark.every_release
def test_a_late_hook_on_the_embedding_counts_as_it_does_without_fusion():
    changed = []
    for fusion in (True, False):
        model = make_model(**ONE_LAYER | FP32 | dict(init_method_std=0.3, apply_rope_fusion=fusion))
        before = token_losses(model, batch(0))
        with embedding_of(model).register_forward_hook(lambda *call: (call[2][0] * 0, 2.0)):
            changed.append(token_losses(model, batch(0)))
        assert error(changed[-1], before) > 0.01
        assert torch.equal(token_losses(model, batch(0)), before)
    assert error(*changed) < 1e-5


def rank_of(rank, ranks):
    return mock.Mock(rank=lambda: rank, size=lambda: ranks)


@pytest.mark.every_release
def test_tables_and_angles_follow_length_packing_dtype_and_group():
    embedding = embedding_of(make_model(**ONE_LAYER))
    groups = rank_of(0, 2), rank_of(1, 2), rank_of(1, 4), rank_of(0, 1)
    for dtype, packed, length, group in itertools.product(
        (torch.float32, torch.bfloat16), (False, True), (32, 16, 48), groups
    ):
        embedding.cp_group = group
        angles, scale = embedding.get_emb(length)
        if not packed:
            chunks = angles.chunk(2 * group.size())
            angles = torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]])
        assert torch.equal(embedding(length, packed_seq=packed)[0], angles)
        first, again = (embedding.get_cached_cos_sin(length, 0, dtype, packed) for _ in range(2))
        for table, kept, exact in zip(first, again, (angles.cos(), angles.sin()), strict=True):
            assert torch.equal(table, (exact * scale).to(dtype))
            assert torch.equal(table, kept) and table.data_ptr() == kept.data_ptr()


@pytest.mark.every_release
def test_a_table_that_a_graph_reads_outlives_the_cache():
    embedding = embedding_of(make_model(**ONE_LAYER))
    embedding.cp_group = rank_of(1, 2)
    read, unread = (weakref.ref(embedding.get_cached_cos_sin(n)[0]) for n in (8, 12))
    with mock.patch("megatron_plugin.modules.rotary_tables.is_capturing", return_value=True):
        embedding.get_cached_cos_sin(8)
        unwritten = embedding.get_cached_cos_sin(16)[0]
    assert embedding.get_cached_cos_sin(16)[0] is not unwritten
    for length in range(20, 40, 4):
        embedding.get_cached_cos_sin(length)
    assert read() is not None and unread() is None


def test_a_replaced_rope_is_called():
    from megatron.core.transformer import multi_latent_attention

    model = make_model(**ONE_LAYER)
    name = "fused_apply_mla_rope_for_q"
    with mock.patch.object(multi_latent_attention, name, side_effect=lambda t, *_: t) as replaced:
        token_losses(model, batch(0))
    assert replaced.call_count == 1
