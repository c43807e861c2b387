"""verl's Megatron training engine, against transformers."""

import os

import pytest
import torch
from support import hugging_face
from support.numerics import error
from support.ranks import run_ranks

os.environ["TESTS_PRELOAD"] = "megatron.bridge verl.workers.engine.megatron"

LENGTHS = (32, 19)
FP8 = dict(fp8="hybrid", fp8_recipe="tensorwise")
SETTINGS = {"bf16": {}, "fp8": FP8, "fp8_param": dict(FP8, fp8_param=True)}


def engine_for(source, precision, lora=False, **fields):
    import megatron_plugin

    megatron_plugin.enable()
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
    from verl.workers.engine.megatron import MegatronEngineWithLMHead

    adapters = dict(lora=dict(rank=4, alpha=8, type="lora", merge=True)) if lora else {}
    engine = MegatronEngineWithLMHead(
        HFModelConfig(path=str(source), **adapters),
        McoreEngineConfig(
            override_transformer_config=SETTINGS[precision],
            override_ddp_config=dict(fp8_param_gather=precision == "fp8_param"),
            **fields,
        ),
        McoreOptimizerConfig(lr=1e-2 if lora else 1e-3, total_training_steps=10),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def rows():
    return [row[:length] for row, length in zip(hugging_face.tokens(), LENGTHS, strict=True)]


def batch():
    from verl.utils import tensordict_utils

    def jagged(parts):
        return torch.nested.as_nested_tensor(list(parts), layout=torch.jagged)

    tensors = dict(
        input_ids=jagged(rows()),
        position_ids=jagged(map(torch.arange, LENGTHS)),
        loss_mask=jagged(torch.ones(length) for length in LENGTHS),
    )
    settings = dict(temperature=1.0, use_dynamic_bsz=False, micro_batch_size_per_gpu=2)
    return tensordict_utils.get_tensordict(tensors, dict(settings, calculate_entropy=True))


def next_token_scores(model_output):
    return torch.cat([row[:-1] for row in model_output["log_probs"].unbind()])


def score(engine):
    with engine.eval_mode():
        return next_token_scores(engine.infer_batch(batch())["model_output"]).float().cpu()


def update(engine):
    def loss(model_output, data, dp_group):
        return -next_token_scores(model_output).mean(), {}

    with engine.train_mode():
        engine.train_batch(batch(), loss)


def expected_scores(folder):
    found = (hugging_face.logits_of(folder, row[None, :-1])[0].log_softmax(1) for row in rows())
    return torch.cat(
        [x.gather(1, row[1:, None])[:, 0] for x, row in zip(found, rows(), strict=True)]
    )


def score_update_and_export(source, target, precision, fields):
    from safetensors.torch import save_file

    engine = engine_for(source, precision, **fields)
    before = score(engine)
    for _ in range(3):
        update(engine)
    after = score(engine)
    weights = {name: x.cpu().contiguous().clone() for name, x in engine.get_per_tensor_param()[0]}
    if torch.distributed.get_rank() == 0:
        save_file(weights, target / "model.safetensors", dict(format="pt"))
    return before, after


@pytest.mark.parametrize(
    ("family", "precision", "fields", "ranks"),
    [
        ("qwen3", "bf16", {}, 1),
        ("qwen3", "fp8", dict(lora=True), 1),
        ("qwen3", "fp8_param", dict(tensor_model_parallel_size=2), 2),
        ("qwen3_moe", "fp8_param", dict(expert_model_parallel_size=2), 2),
    ],
    ids=["bf16", "lora", "tp", "ep"],
)
def test_scores_updates_and_exports_with_and_without_offload(
    tmp_path, family, precision, fields, ranks
):
    source, target = (
        hugging_face.save_model(family, tmp_path / name, torch.bfloat16) for name in "ab"
    )
    offload = dict(fields, param_offload=True, optimizer_offload=True)
    kept, (before, after) = (
        run_ranks(ranks, score_update_and_export, source, target, precision, given)[0]
        for given in (fields, offload)
    )
    assert torch.equal(torch.stack(kept), torch.stack([before, after]))
    tolerance = 0.005 if precision == "bf16" else 0.04
    assert error(before, expected_scores(source)) < tolerance
    assert after.mean() > before.mean() + 1
    assert error(after, expected_scores(target)) < tolerance


def score_twice(source, precision, offload):
    engine = engine_for(source, precision, forward_only=True, param_offload=offload)
    return torch.stack([score(engine), score(engine)])


@pytest.mark.parametrize("precision", ["fp8", "fp8_param"])
def test_a_reference_model_comes_back_from_the_host_unchanged(tmp_path, precision):
    source = hugging_face.save_model("qwen3", tmp_path, torch.bfloat16)
    kept, offloaded = (run_ranks(1, score_twice, source, precision, x)[0] for x in (False, True))
    assert torch.equal(kept, offloaded) and torch.equal(*offloaded)
    assert error(kept[0], expected_scores(source)) < 0.04
