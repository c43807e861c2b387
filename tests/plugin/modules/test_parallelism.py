"""Several real ranks against one."""

import pytest
from support.models import (
    FP8,
    FP32,
    GPT,
    LLAMA,
    Trainer,
    load,
    make_model,
    save,
    start_megatron,
    train,
)
from support.numerics import error
from support.ranks import run_ranks

MODELS = {
    "gpt-fp32": dict(GPT, **FP32, tied=True),
    "llama-fp32": dict(LLAMA, **FP32),
    "qk-norm-fp32": dict(LLAMA, **FP32, qk_layernorm=True),
    **{f"llama-{name}": dict(LLAMA, **fields) for name, fields in FP8.items()},
}
REPLICAS = dict(use_distributed_optimizer=True, microbatches=4)
OVERLAP = dict(REPLICAS, overlap_grad_reduce=True, overlap_param_gather=True)


def train_all(sizes, fields, settings, folder):
    start_megatron(**sizes)
    return {
        name: train(load(make_model(**model, **fields), folder / name), steps=2, **settings)
        for name, model in MODELS.items()
    }


@pytest.fixture(scope="module")
def folder(one_rank, tmp_path_factory):
    """It holds the weights from which each model starts."""
    start_megatron()
    folder = tmp_path_factory.mktemp("start")
    for name, fields in MODELS.items():
        save(make_model(**fields), folder / name)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return train_all({}, {}, {}, folder)


@pytest.mark.parametrize(
    ("sizes", "fields", "exact"),
    [
        (dict(tp=2), dict(sequence_parallel=True), False),
        (dict(tp=2), {}, False),
        (dict(pp=2), {}, True),
        (dict(tp=2, pp=2), dict(sequence_parallel=True), False),
    ],
    ids=["tp-sp", "tp", "pp", "tp-sp-pp"],
)
def test_model_parallelism_matches_one_rank(folder, expected, sizes, fields, exact):
    found = run_ranks(2 ** len(sizes), train_all, sizes, fields, {}, folder)[-1]
    for name, (losses, norms) in found.items():
        # Under TP each rank rounds its own part of a sum, and FP8 shards have their own scales.
        bounds = (1e-5, 1e-4) if "fp32" in name else (1e-3, 1e-3) if exact else (5e-3, 2e-2)
        assert error(losses, expected[name][0]) < bounds[0], name
        assert error(norms, expected[name][1]) < bounds[1], name


def shared_expert_gradients():
    start_megatron(tp=2)
    fields = dict(LLAMA, **FP32, sequence_parallel=True, num_moe_experts=2)
    fields.update(moe_shared_expert_intermediate_size=32)
    trainers = [Trainer(make_model(**fields, moe_shared_expert_overlap=on)) for on in (False, True)]
    for trainer in trainers:
        trainer.gradients()
    return [trainer.main_grads() for trainer in trainers]


def test_an_overlapped_shared_expert_communicates_once():
    plain, overlapped = run_ranks(2, shared_expert_gradients)[0]
    assert max(error(overlapped[name], grad) for name, grad in plain.items()) < 1e-4


def with_and_without_overlap(folder):
    from megatron_plugin.modules import fused_mlp

    fused, original = [], fused_mlp.fused
    fused_mlp.fused = lambda *args: fused.append(1) or original(*args)
    overlapped = train_all({}, {}, dict(OVERLAP, bucket_size=10_000), folder)
    return overlapped, len(fused), train_all({}, {}, REPLICAS, folder)


def test_data_parallelism_with_overlap_and_the_distributed_optimizer(folder):
    expected = train_all({}, {}, dict(microbatches=4), folder)
    overlapped, fused_calls, plain = run_ranks(2, with_and_without_overlap, folder)[0]
    assert fused_calls == len(MODELS) * 2 * 2 * 2  # steps, microbatches, layers
    for name, (losses, norms) in overlapped.items():
        bound = 1e-4 if "fp32" in name else 2e-3
        own_batches = expected[name][0].view(4, 2, -1)[::2].flatten(0, 1)
        for other_losses, other_norms in (plain[name], (own_batches, expected[name][1])):
            assert error(losses, other_losses) < bound, name
            assert error(norms, other_norms) < 10 * bound, name
