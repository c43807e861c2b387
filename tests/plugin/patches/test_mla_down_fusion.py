"""`mla_down_proj_fusion`: one down-projection, with the input's norm, in place of two."""

import pytest
from support import checkpoints
from support.models import (
    FP8,
    FP32,
    MLA,
    load,
    make_model,
    save,
    start_megatron,
    train,
)
from support.numerics import error
from support.plain import assert_trains_as_plain_torch
from support.ranks import run_ranks

FUSED = dict(MLA, num_layers=1, mla_down_proj_fusion=True)


@pytest.mark.every_release
def test_it_trains_as_on_plain_torch(megatron):
    assert_trains_as_plain_torch(**FUSED)


@pytest.mark.every_release
@pytest.mark.parametrize(("sharded", "held"), [(False, False), (True, False), (True, True)])
def test_it_is_in_fp8_and_resumes_exactly(megatron, tmp_path, sharded, held):
    fields = dict(FUSED, **FP8["delayed"], fp8_param=held)
    ddp = dict(use_distributed_optimizer=sharded, fp8_param_gather=held)
    histories = checkpoints.histories(checkpoints.check_resume(tmp_path, fields, **ddp))
    own = [history for key, history in histories.items() if "down_proj" in key]
    assert own and all(history.max() > 0 for history in own)


def train_fused(folder, tp):
    start_megatron(tp=tp)
    models = (make_model(**FUSED, **FP32, sequence_parallel=on) for on in (False, tp > 1))
    return [train(load(model, folder), steps=2) for model in models]


def test_on_one_rank_and_two_it_trains_as_two_projections_do(megatron, tmp_path):
    apart = make_model(**FUSED | dict(mla_down_proj_fusion=False), **FP32, init_method_std=0.2)
    losses, norms = train(save(apart, tmp_path), steps=2)
    assert hasattr(make_model(**FUSED).decoder.layers[0].self_attention, "linear_qkv_down_proj")
    for found in (*train_fused(tmp_path, 1), *run_ranks(2, train_fused, tmp_path, 2)[0]):
        assert error(found[0], losses) < 1e-4 and error(found[1], norms) < 1e-4
