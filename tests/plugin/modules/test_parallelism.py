"""Several real ranks against one."""

import pytest
import torch
from support.models import FP8, FP32, GPT, LLAMA, Trainer, make_model, start_megatron
from support.numerics import error
from support.ranks import run_ranks

MODELS = {
    "gpt-fp32": dict(GPT, **FP32, tied=True),
    "llama-fp32": dict(LLAMA, **FP32),
    "qk-norm-fp32": dict(LLAMA, **FP32, qk_layernorm=True),
    **{f"llama-{name}": dict(LLAMA, **fields) for name, fields in FP8.items()},
}
OVERLAP = dict(use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True)


def train(name, fields, ddp, state=None):
    """The last of three steps' losses and each step's gradient norm, from a shared checkpoint."""
    from megatron.core import dist_checkpointing

    model = make_model(**MODELS[name], **fields)
    if state:
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), state))
    trainer, norms = Trainer(model, microbatches=4, **ddp), []
    for _ in range(3):
        losses = trainer.gradients()
        norms.append(float(trainer.optimizer.step()[1]))
    return losses, torch.tensor(norms)


def train_all(sizes, fields, ddp, folder):
    start_megatron(**sizes)
    return {name: train(name, fields, ddp, f"{folder}/{name}") for name in MODELS}


@pytest.fixture(scope="module")
def alone(one_rank, tmp_path_factory):
    from megatron.core import dist_checkpointing

    start_megatron()
    folder = tmp_path_factory.mktemp("start")
    for name, fields in MODELS.items():
        (folder / name).mkdir()
        dist_checkpointing.save(make_model(**fields).sharded_state_dict(), str(folder / name))
    return folder, train_all({}, {}, {}, folder)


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
def test_model_parallelism_matches_one_rank(alone, sizes, fields, exact):
    folder, expected = alone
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
    return overlapped, len(fused), train_all({}, {}, dict(use_distributed_optimizer=True), folder)


def test_data_parallelism_with_overlap_and_the_distributed_optimizer(alone):
    folder, expected = alone
    overlapped, fused_calls, plain = run_ranks(2, with_and_without_overlap, folder)[0]
    assert fused_calls == len(MODELS) * 3 * 2 * 2  # steps, microbatches, layers
    for name, (losses, norms) in overlapped.items():
        bound = 1e-4 if "fp32" in name else 2e-3
        own_batches = expected[name][0].view(4, 2, -1)[::2].flatten(0, 1)
        for other_losses, other_norms in (plain[name], (own_batches, expected[name][1])):
            assert error(losses, other_losses) < bound, name
            assert error(norms, other_norms) < 10 * bound, name
