"""`batch_invariant_mode`: a token's results have the same bits in any batch."""

import os
from unittest import mock

import pytest
import torch
from support import checkpoints
from support.attention import exact, sums
from support.generation import NEW_TOKENS, generate
from support.jobs import losses, pretrain
from support.models import (
    DEVICE,
    FP8,
    LLAMA,
    MLA,
    SEQUENCE,
    Trainer,
    batch,
    make_config,
    make_model,
    start_megatron,
    token_losses,
    train,
)
from support.numerics import ROUNDING, error, with_grads
from support.ranks import run_ranks
from support.releases import has_field

from te_backend import Attention, BlockwiseScaling, Linear
from te_backend.ops import batch_invariance
from te_backend.parallel.collectives import sum_partial

BF16 = torch.bfloat16
# On a GPU, cuBLASLt splits only a sum that is long beside its output.
WIDE = dict(hidden_size=512, ffn_hidden_size=4096) if DEVICE == "cuda" else {}
EXPERTS = dict(
    num_moe_experts=4,
    moe_router_topk=3,
    moe_router_dtype="fp32",
    moe_shared_expert_intermediate_size=64,
    moe_shared_expert_gate=True,
)
MODELS = {
    "gpt": {},
    "llama": dict(LLAMA, qk_layernorm=True),
    "blockwise": dict(LLAMA, **FP8["blockwise"]),
    "experts": dict(LLAMA, **EXPERTS),
    "mla": MLA,
    "window and sinks": dict(LLAMA, window_size=(5, 0), softmax_type="off-by-one"),
}


def invariant(**fields):
    from megatron.core.transformer.enums import AttnBackend

    mode = dict(batch_invariant_mode=True, attention_backend=AttnBackend.flash)
    if has_field("flash_attention_version"):
        mode["flash_attention_version"] = 3
    return mode | WIDE | dict(init_method_std=0.1, deterministic_mode=False) | fields


def megatrons_switch():
    from megatron.core.transformer.custom_layers import batch_invariant_kernels

    return batch_invariant_kernels.set_batch_invariant_mode(True)


def no_choice_of_attention():
    """Megatron keeps it in the environment, and refuses a model that chooses otherwise."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("NVTE_")}
    return mock.patch.dict(os.environ, others, clear=True)


@pytest.fixture(autouse=True)
def own_choice_of_attention():
    with no_choice_of_attention():
        yield


@pytest.fixture
def mode(megatron):
    with megatrons_switch():
        yield
    assert not batch_invariance.enabled


@pytest.fixture
def switch():
    batch_invariance.set_enabled(True)
    yield
    batch_invariance.set_enabled(False)


@pytest.mark.parametrize(
    ("dtype", "recipe"), [(BF16, None), (torch.float32, None), (BF16, BlockwiseScaling())]
)
def test_a_row_of_a_product_is_the_same_among_any_others(switch, device, dtype, recipe):
    depth, rows = (8192, 5000) if device == "cuda" else (512, 300)
    for width, bias in (
        (1, False),
        (1, True),
        (3, False),
        (24, True),
        (384, False),
        (65, False),
        (72, True),
    ):
        layer = Linear(depth, width, bias, recipe=recipe, device=device, dtype=dtype)
        x = torch.randn(rows, depth, device=device, dtype=dtype)
        whole = layer(x)
        wanted = x.double() @ layer.weight.double().t() + (layer.bias if bias else 0)
        assert error(whole, wanted) < (0.06 if recipe else ROUNDING[dtype])
        for start, count in ((0, 1), (7, 2), (3, 17), (100, 128), (1, 299)):
            part = layer(x[start : start + count].requires_grad_())
            assert torch.equal(part, whole[start : start + count]), (width, count)
            part.sum().backward()


@pytest.mark.parametrize("settings", [{}, dict(window=(150, 0)), dict(softcap=3.0)])
def test_a_query_attends_alike_in_a_batch_alone_and_from_a_cache(switch, device, settings):
    length = 1500 if device == "cuda" else 200
    inputs = [torch.randn(length, 3, heads, 64, device=device, dtype=BF16) for heads in (4, 2, 2)]
    layer = Attention(bottom_right=True, **settings)
    whole, grads, grad = with_grads(layer, inputs)
    doubles = [x.double() for x in inputs]
    wanted, wanted_grads, _ = with_grads(lambda *x: exact(*x, **settings), doubles, grad)
    for found, expected in zip((whole, *grads), (wanted, *wanted_grads), strict=True):
        assert error(found, expected) < 2 * ROUNDING[BF16]
    for first, end in ((0, length), (0, 131), (length - 1, length), (170, 171), (60, 190)):
        q, k, v = (x[:end, 1:2] for x in inputs)
        assert torch.equal(layer(q[first:], k, v), whole[first:end, 1:2]), (first, end)


def assert_is_invariant(model, multiple=1):
    tokens, positions = batch(0, rows=9), torch.arange(SEQUENCE, device=DEVICE)[None]
    whole = token_losses(model, tokens)
    with torch.no_grad():
        for rows, length in ((slice(4, 5), SEQUENCE), (slice(1, 4), 12), (slice(8, 9), multiple)):
            part = token_losses(model.eval(), tokens[rows, : length + 1])
            assert torch.equal(part, whole[rows, :length]), (rows, length)
        logits = model(tokens[:, :-1], positions, None)
        assert torch.equal(model(tokens[2:3, :8], positions[:, :8], None), logits[2:3, :8])
    return tokens, whole


@pytest.mark.every_release
@pytest.mark.parametrize("name", MODELS)
def test_a_tokens_loss_is_the_same_in_any_batch_and_packed(mode, name):
    from megatron.core.packed_seq_params import PackedSeqParams

    model, lengths = make_model(**invariant(**MODELS[name])), [20, 3, 9]
    tokens, whole = assert_is_invariant(model)

    def pack(rows):
        return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=False)])[None]

    bounds, positions = sums(lengths, DEVICE), torch.arange(SEQUENCE, device=DEVICE).expand(3, -1)
    packing = PackedSeqParams("thd", bounds, bounds, None, None, max(lengths), max(lengths))
    found = model(
        pack(tokens), pack(positions), None, labels=pack(tokens[:, 1:]), packed_seq_params=packing
    )
    assert torch.equal(found, pack(whole))


def test_delayed_scaling_is_invariant_once_it_has_a_history(mode, logged):
    trainer = Trainer(make_model(**invariant(**LLAMA, **FP8["delayed"])))
    trainer.train(2)
    trainer.model.set_is_first_microbatch()
    assert_is_invariant(trainer.model)
    assert any("only once it has an amax history" in text for text in logged)


@pytest.mark.parametrize("name", ["llama", "blockwise", "experts"])
def test_generation_gives_the_bits_of_a_whole_pass(mode, name):
    model = make_model(**invariant(**MODELS[name]), keywords=dict(parallel_output=False))
    for tokens, reported in generate(model, "static"):
        row = torch.tensor([tokens], device=DEVICE)
        logits = model(row[:, :-1], torch.arange(len(tokens) - 1, device=DEVICE)[None], None)
        whole = logits[0].float().log_softmax(1).gather(1, row[0, 1:, None])[-NEW_TOKENS:, 0]
        assert torch.equal(whole.cpu(), reported)


def test_it_trains_as_without_the_mode_and_resumes_exactly(megatron, tmp_path):
    fields = invariant(**MODELS["blockwise"], init_method_std=0.02, deterministic_mode=True)
    usual = train(make_model(**fields))
    with megatrons_switch():
        found = train(make_model(**fields))
        checkpoints.check_resume(tmp_path, fields)
    assert error(found[0], usual[0]) < 0.01 and error(found[1], usual[1]) < 0.01


def on_four_ranks():
    start_megatron(tp=4)
    group = torch.distributed.group.WORLD
    parts = torch.randn(4, 7, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE, BF16)
    with no_choice_of_attention(), megatrons_switch():  # The fork server may have inherited one.
        total = sum_partial(parts[group.rank()].clone(), group, scatter=False).wait()
        assert torch.equal(total, sum(parts.float()).to(BF16))
        fields = invariant(**LLAMA | dict(num_query_groups=4))
        _, plain = assert_is_invariant(make_model(**fields))
        _, split = assert_is_invariant(make_model(**fields, sequence_parallel=True), multiple=4)
    assert torch.equal(plain, split)


def test_tensor_parallel_ranks_sum_in_one_order():
    run_ranks(4, on_four_ranks)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (FP8["tensorwise"], "whose scales come from the whole batch"),
        (dict(EXPERTS, moe_permute_fusion=True), "batch_invariant_mode with moe_permute_fusion"),
        (dict(batch_invariant_peer_tp_size=2), "batch_invariant_peer_tp_size=2"),
    ],
)
def test_what_depends_on_the_batch_is_refused(megatron, fields, text):
    with pytest.raises(ValueError, match=text):
        make_config(**invariant(**fields))


def test_a_mask_that_would_choose_another_kernel_raises(mode):
    model, tokens = make_model(**invariant(**LLAMA)), batch(0)[:, :8]
    mask = torch.ones(2, 1, 8, 8, dtype=torch.bool, device=DEVICE).triu(1)
    mask[0, :, 4:, :4] = True
    with pytest.raises(ValueError, match="takes no other mask"):
        model(tokens, None, mask)


def test_the_trainers_flag_makes_the_loss_independent_of_the_microbatch():
    flags = (
        "--num-layers 1 --mock-data --bf16 --train-iters 1 --eval-iters 0 --hidden-dropout 0 "
        "--attention-dropout 0 --batch-invariant-mode --attention-backend flash "
        "--flash-attention-version 3 --fp8-format e4m3 --fp8-recipe blockwise"
    )
    logs = [pretrain(f"{flags} --micro-batch-size {rows}") for rows in (1, 8)]
    assert "takes effect with" not in logs[0]
    assert losses(logs[0]) == pytest.approx(losses(logs[1]), rel=1e-6)
