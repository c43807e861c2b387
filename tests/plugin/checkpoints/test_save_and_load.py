"""Saving and loading through Megatron: exact resume, resharding, other specs, and bad files."""

import argparse
import inspect
import json
import math
import re
from dataclasses import replace

import pytest
import torch
from support.checkpoints import (
    KEY,
    assert_equal,
    check_resume,
    copied,
    histories,
    load,
    resume,
    save,
    sharded,
    trained,
    weights,
)
from support.jobs import DATA
from support.models import (
    FP8,
    FP32,
    GPT,
    LLAMA,
    PRECISIONS,
    Trainer,
    batch,
    local_spec,
    make_model,
    start_megatron,
    token_losses,
)
from support.numerics import error
from support.ranks import run_ranks
from support.releases import has_module, require, require_newer_checkpoint_format

DELAYED = dict(LLAMA, **FP8["delayed"], fp8_amax_history_len=4, fp8_amax_compute_algo="max")
# One dense layer, and one of experts.
MOE = dict(DELAYED, num_moe_experts=4, moe_layer_freq=[0, 1], moe_token_dispatcher_type="allgather")
BF16_ENDS = dict(num_layers=3, first_last_layers_bf16=True)
FC2 = "decoder.layers.mlp.linear_fc2"


@pytest.mark.parametrize(
    ("fields", "steps", "distributed"),
    [
        (MOE, 3, False),
        (dict(DELAYED, fp8_margin=2), 0, True),
        (DELAYED, 0, False),
        (dict(GPT, **FP8["delayed"], tied=True), 3, True),
        (dict(MOE, **BF16_ENDS, moe_layer_freq=1, moe_grouped_gemm=True), 3, False),
        (dict(MOE, **BF16_ENDS, moe_layer_freq=1, moe_grouped_gemm=False), 3, False),
    ],
    ids=[
        *("experts", "at-the-start-distributed", "at-the-start", "history-of-one"),
        *("bf16-ends", "bf16-ends-sequential"),
    ],
)
def test_resume_is_exact(one_rank, tmp_path, fields, steps, distributed):
    start_megatron(fp8_output_head=True)
    model = check_resume(tmp_path, fields, steps, use_distributed_optimizer=distributed)
    assert histories(model)[f"fused_head.{KEY}"].all(0)[:2].all()


def arrange(tp=1, pp=1, ep=1, **options):
    start_megatron(tp, pp, ep=ep, **options)
    return dict(MOE, sequence_parallel=tp > 1, expert_model_parallel_size=ep)


def by_global_name(model):
    """This rank's histories, under names that no layout changes."""
    shards = (shard for key, shard in model.sharded_state_dict().items() if key.endswith(KEY))
    return {f"{shard.key}{shard.global_offset[:-3]}": shard.data.cpu() for shard in shards}


def on_four_ranks(folder):
    from megatron_plugin.checkpoints.saving import save_checkpoint

    found = {}
    fields = arrange(tp=2, async_amax_reduction=True, fp8_output_head=True)
    dense = dict(DELAYED, sequence_parallel=True)
    check_resume(folder / "pending", dense, pending=True, use_distributed_optimizer=True)

    # Megatron's `torch` format keeps the plain state dicts of the first data-parallel rank.
    model = trained(1, **dense)
    model.set_is_first_microbatch()  # A loop of one's own may leave a step's amax unreduced.
    token_losses(model, batch(torch.distributed.get_rank() // 2)).mean().backward()
    torch.distributed.barrier()
    found["unshared"] = histories(model)
    found["shared"] = save_checkpoint(lambda _, chunks: histories(chunks[0]), 1, [model])

    model = check_resume(folder / "own", dict(fields, tp_only_amax_red=True))
    found["saved"] = by_global_name(model)
    save(model.sharded_state_dict(), folder / "model")

    fields = arrange(pp=2, ep=2, fp8_output_head=True)
    check_resume(folder / "stages", fields, use_distributed_optimizer=True)
    model = load(make_model(**fields), folder / "model")
    found["resharded"] = by_global_name(model)
    save(model.sharded_state_dict(), folder / "resharded")

    # Only the last stage can see this damage.
    state, before = make_model(**fields).sharded_state_dict(), weights(model)
    if key := next((key for key in state if key.startswith("fused_head")), None):
        state[key] = replace(state[key], data=state[key].data - 1)
    with pytest.raises(ValueError, match=f"fused_head.{KEY} is damaged"):
        load(model, save(state, folder / "damaged"))
    assert_equal(weights(model), before)
    return found


def largest(parts):
    keys = {key for part in parts for key in part}
    return {key: torch.stack([p[key] for p in parts if key in p]).amax(0) for key in keys}


def test_parallel_jobs_resume_exactly_and_reshard_to_the_largest_amax(one_rank, tmp_path):
    ranks = run_ranks(4, on_four_ranks, tmp_path)
    unshared, shared, saved, resharded = (
        [rank[name] for rank in ranks] for name in ("unshared", "shared", "saved", "resharded")
    )
    for parts in (unshared, saved):  # or the maximum would prove nothing
        assert any(not torch.equal(value, parts[2][key]) for key, value in parts[0].items())
    assert_equal(shared[0], largest(unshared))
    expected = largest(saved)
    for part in resharded:
        assert len(part) < len(expected)
        assert_equal(part, {key: expected[key] for key in part})

    start_megatron(fp8_output_head=True)
    models = [load(make_model(**MOE), tmp_path / name) for name in ("model", "resharded")]
    assert_equal(by_global_name(models[0]), expected)
    # The second save joined the last step's amax of experts 0 and 2, and 1 and 3, as a step would.
    for key in (key for key in expected if key.endswith(("(0,)", "(1,)"))):
        pair = expected[key], expected[f"{key[:-3]}{int(key[-3]) + 2},)"]
        pair[0][:, 0] = pair[1][:, 0] = torch.maximum(*pair)[:, 0]
    assert_equal(by_global_name(models[1]), expected)
    assert_equal(*map(weights, models))


@pytest.fixture(scope="module")
def delayed(one_rank, tmp_path_factory):
    """A trained model with an FP8 head, and its checkpoint."""
    start_megatron(fp8_output_head=True)
    model = trained(4, **DELAYED)
    return model, save(model.sharded_state_dict(), tmp_path_factory.mktemp("delayed"))


@pytest.mark.parametrize("name", ["bf16", "tensorwise", "blockwise"])
def test_weights_load_across_recipes(delayed, megatron, tmp_path, name):
    model, folder = delayed
    other = load(make_model(**LLAMA, **PRECISIONS[name]), folder)
    assert_equal(weights(other), weights(model))
    other.load_state_dict(model.state_dict())
    back = load(trained(1, **DELAYED), save(other.sharded_state_dict(), tmp_path))
    assert_equal(weights(back), weights(model))
    assert not any(state.any() for state in histories(back).values())


@pytest.mark.parametrize("length", [2, 7])
def test_another_history_length_keeps_the_newest_entries(delayed, megatron, length):
    model, folder = delayed
    fields = dict(DELAYED, fp8_amax_history_len=length)
    sharded_load, plain_load = load(make_model(**fields), folder), make_model(**fields)
    plain_load.load_state_dict(model.state_dict())
    padded = {k: torch.nn.functional.pad(v, (0, length - 4)) for k, v in histories(model).items()}
    del padded[f"fused_head.{KEY}"]
    for other in (sharded_load, plain_load):
        assert_equal(histories(other), padded)


@pytest.mark.parametrize(
    "shape",
    [dict(GPT, qk_layernorm=True), dict(GPT, num_moe_experts=2, add_bias_linear=False)],
    ids=["dense", "experts"],
)
def test_checkpoints_pass_to_and_from_the_local_spec(megatron, tmp_path, shape):
    from megatron.core import dist_checkpointing

    def losses(model):
        return token_losses(model.eval(), batch(9))

    fields = dict(shape, **FP32, gradient_accumulation_fusion=False)
    local = dict(fields, spec=local_spec, transformer_impl="local", cross_entropy_loss_fusion=False)
    theirs = trained(1, **local)
    folder = save(theirs.sharded_state_dict(), tmp_path / "local")
    assert error(losses(load(make_model(**fields), folder)), losses(theirs)) < 1e-5

    ours = trained(2, **fields, **FP8["delayed"])
    folder = str(save(ours.sharded_state_dict(), tmp_path / "ours"))
    request = theirs.sharded_state_dict()
    if "num_moe_experts" in shape:  # as Megatron's `pretrain` does
        require(has_module("core.dist_checkpointing.layer_key_aliases"), "aliases of keys")
        from megatron.core.dist_checkpointing import layer_key_aliases

        layer_key_aliases.remap_sharded_state_dict_for_load([theirs], request, folder)
    stock_load = inspect.unwrap(dist_checkpointing.load)
    theirs.load_state_dict(stock_load(request, folder, strict="raise_unexpected"))
    assert error(losses(theirs), losses(load(make_model(**fields), folder))) < 1e-5


def test_the_local_specs_flat_optimizer_state_is_refused(megatron, tmp_path):
    trainer = Trainer(make_model(), use_distributed_optimizer=True)
    save({**sharded(trainer), "args": argparse.Namespace(transformer_impl="local")}, tmp_path)
    with pytest.raises(ValueError, match="--dist-ckpt-optim-fully-reshardable"):
        resume(trainer, tmp_path)


DAMAGE = {
    "newer": ("amax_history_v2", lambda x: x, "is in version 2 .* upgrade te-backend"),
    "nan": (KEY, lambda x: x * math.nan, "is damaged: .* not finite"),
    "negative": (KEY, lambda x: -x, "is damaged: .* negative"),
    "shape": (KEY, lambda x: x[:1], "is damaged: its shape"),
    "dtype": (KEY, lambda x: x.bfloat16(), "is damaged: it is torch.bfloat16"),
}


@pytest.mark.parametrize(("name", "spoil", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_state_is_refused_before_any_weight_changes(
    delayed, megatron, tmp_path, name, spoil, message
):
    from megatron.core.dist_checkpointing import ShardedTensor

    shards, plain = delayed[0].sharded_state_dict(), delayed[0].state_dict()
    for layer in range(2):
        key = f"decoder.layers.{layer}.mlp.linear_fc2.{KEY}"
        shards[key] = ShardedTensor.from_rank_offsets(
            f"{FC2}.{name}", spoil(plain[key]), (0, layer, 2), prepend_axis_num=2
        )
    plain[key.replace(KEY, name)] = spoil(plain.pop(key))  # the last layer's only
    model = make_model(**DELAYED)
    before = copied(model)
    with pytest.raises(ValueError, match=f"{FC2}.{name} {message}"):
        load(model, save(shards, tmp_path))
    with pytest.raises(ValueError, match=f"layers.1.mlp.linear_fc2.{name} {message}"):
        model.load_state_dict(plain, strict=False)
    assert_equal(copied(model), before)
    assert_equal(weights(load(make_model(**LLAMA), tmp_path)), weights(delayed[0]))


def test_an_unreadable_state_is_refused_by_name(delayed, megatron, tmp_path):
    from torch.distributed.checkpoint import FileSystemReader

    save(delayed[0].sharded_state_dict(), tmp_path)
    places = FileSystemReader(tmp_path).read_metadata().storage_data
    place = next(place for index, place in places.items() if index.fqn == f"{FC2}.{KEY}")
    with open(tmp_path / place.relative_path, "r+b") as file:
        file.seek(place.offset)
        file.write(bytes(place.length))
    model = make_model(**DELAYED)
    before = copied(model)
    with pytest.raises(ValueError, match=re.escape(f"{FC2}.{KEY} is damaged: it cannot be read")):
        load(model, tmp_path)
    assert_equal(copied(model), before)


VERSION_1 = DATA / "checkpoint-v1"
SMALL = dict(DELAYED, hidden_size=16, ffn_hidden_size=32, num_attention_heads=2, tied=True)


def test_a_version_1_checkpoint_loads(megatron):
    """Never write these files again: they stand for what users have stored."""
    require_newer_checkpoint_format()
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    model = load(make_model(**SMALL), VERSION_1)
    assert {key: state.tolist() for key, state in histories(model).items()} == expected["histories"]
    sums = {name: weight.double().sum().item() for name, weight in weights(model).items()}
    assert sums == pytest.approx(expected["sums"], rel=1e-9)
    model.set_is_first_microbatch()
    assert token_losses(model, batch(9)).mean().item() == pytest.approx(expected["loss"], rel=1e-3)


SMALL_MOE = dict(SMALL, **BF16_ENDS, num_moe_experts=2, tp_only_amax_red=True)


def optimizer_sums(trainer):
    """For each parameter, of this rank's share of its FP32 copy and of Adam's two averages."""
    names, sums = {weight: name for name, weight in trainer.model.named_parameters()}, {}
    for part in trainer.optimizer.chained_optimizers:
        for weight in part.model_param_group_index_map:
            state = part._get_main_param_and_optimizer_states(weight)
            for key in ("param", "exp_avg", "exp_avg_sq"):
                sums[f"{names[weight]} {key}"] = state[key].double().sum().item()
    return sums


def test_a_version_1_checkpoint_with_experts_and_an_optimizer_loads(one_rank):
    """Two data-parallel ranks wrote it after three steps, each with a copy of the histories."""
    require_newer_checkpoint_format()
    folder = VERSION_1.with_name("checkpoint-v1-experts")
    expected = json.loads((folder / "expected.json").read_text())
    start_megatron(fp8_output_head=True)
    trainer = resume(Trainer(make_model(**SMALL_MOE), use_distributed_optimizer=True), folder)
    found = {key: state.tolist() for key, state in histories(trainer.model).items()}
    assert found == expected["histories"]
    assert optimizer_sums(trainer) == pytest.approx(expected["sums"], rel=1e-9)
    assert trainer.step().mean().item() == pytest.approx(expected["loss"], rel=1e-3)
    groups = trainer.optimizer.param_groups
    assert {group["step"] for group in groups if group["params"]} == {4}
