"""Packed sequences, context parallelism and generation, through Megatron."""

import pytest
import torch
from support.attention import share, sums
from support.jobs import losses, pretrain
from support.models import (
    DEVICE,
    FP8,
    FP32,
    GPT,
    LLAMA,
    MLA,
    PRECISIONS,
    SEQUENCE,
    YARN,
    Trainer,
    assert_same_training,
    batch,
    fused_blocks_run,
    load,
    make_config,
    make_model,
    save,
    start_megatron,
    train,
)
from support.numerics import error
from support.ranks import run_ranks
from support.releases import is_newest
from support.sequences import SLOTS, one_by_one, packed_losses, shared_losses

SHARP = dict(init_method_std=0.15)  # so that attention is far from uniform
SINKS = dict(LLAMA, softmax_type="learnable", window_size=(5, 0), window_attn_skip_freq=[1, 0])
MODELS = {
    "gpt": GPT,
    "llama": LLAMA,
    "qk-norm": dict(LLAMA, qk_layernorm=True, rotary_interleaved=True),
    "yarn": dict(LLAMA, **YARN),
    "sinks": SINKS,
    "mla": MLA,
    "hybrid": dict(LLAMA, pattern="*-*-", num_layers=4),
}


@pytest.mark.parametrize("name", MODELS)
def test_packed_equals_one_by_one(megatron, name):
    ours, apart = (
        train(make_model(**MODELS[name], **FP32, **SHARP), forward=forward)
        for forward in (packed_losses, one_by_one)
    )
    assert error(ours[0], apart[0]) < 1e-4 and error(ours[1], apart[1]) < 1e-4


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "other",
    [
        dict(recompute_granularity="selective", recompute_modules=["core_attn"]),
        dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1),
        dict(cpu_offloading=True, cpu_offloading_num_layers=1, min_offloaded_tensor_size=1),
    ],
    ids=["core_attn", "full", "offload"],
)
def test_packed_with_dropout_recomputes_and_offloads_to_the_same_bits(megatron, precision, other):
    fields, results = dict(SINKS | YARN, **PRECISIONS[precision], attention_dropout=0.1), []
    for extra in ({}, other):
        results.append(train(make_model(**fields, **extra), forward=packed_losses))
    assert all(map(torch.equal, *results))


def test_the_fused_block_takes_packed_sequences(megatron):
    from megatron.core.transformer.attention import SelfAttention

    fused, stepwise = (make_model(**LLAMA, **YARN, **FP8["delayed"]) for _ in range(2))
    for module in stepwise.modules():
        if isinstance(module, SelfAttention):
            module.register_forward_hook(lambda *_: None)
    with fused_blocks_run() as blocks:
        assert_same_training(*(Trainer(m, forward=packed_losses) for m in (fused, stepwise)))
    assert blocks.count("project_qkv") == 3 * 2 * 2  # steps, microbatches, layers


def test_lengths_changed_in_place_are_seen(megatron):
    from megatron.core.packed_seq_params import PackedSeqParams

    model, tokens = make_model(**LLAMA, **SHARP), batch(0, 1)[:, :-1]

    def logits(sums):
        params = PackedSeqParams("thd", sums, sums, None, None, SEQUENCE, SEQUENCE)
        return model(tokens, None, None, packed_seq_params=params)

    sums = torch.tensor([0, 10, 32], dtype=torch.int32, device=DEVICE)
    before = logits(sums)
    sums[1] = 20
    assert torch.equal(logits(sums), logits(sums.clone())) and error(logits(sums), before) > 0.1


@pytest.mark.parametrize("name", ["gpt", "llama", "yarn", "sinks", "mla"])
@pytest.mark.parametrize("precision", [FP32, {}], ids=["fp32", "bf16"])
def test_generation_with_a_static_cache_gives_the_whole_passs_logits(megatron, name, precision):
    from megatron.core.inference.contexts import StaticInferenceContext

    fields = MODELS[name] | dict(precision, deterministic_mode=False)
    model, tokens = make_model(**fields, **SHARP).eval(), batch(0)[:, :-1]
    positions = torch.arange(SEQUENCE, device=DEVICE).expand(2, -1)
    context, steps = StaticInferenceContext(2, SEQUENCE), []
    context.materialize_only_last_token_logits = False
    with torch.no_grad():
        whole = model(tokens, positions, None)
        for at in (slice(0, 20), slice(20, 21), slice(21, 22), slice(22, 32)):
            context.sequence_len_offset = at.start
            keywords = dict(inference_context=context, runtime_gather_output=True)
            steps.append(model(tokens[:, at], positions[:, at], None, **keywords))
    assert error(torch.cat(steps, 1), whole) < (1e-5 if precision else 0.02)


SHARED = {
    **{
        (exchange, layout): dict(
            SINKS if exchange == "a2a" else LLAMA, **FP32, cp_comm_type=exchange
        )
        for exchange in ("p2p", "all_gather", "a2a")
        for layout in ("rows", "packed")
    },
    ("window", "packed"): dict(SINKS, **FP32),
    ("gpt", "rows"): dict(GPT, **FP32, cp_comm_type=["a2a", "p2p"]),
    ("mla", "packed"): dict(MLA, **FP32),
    # Megatron fills its table for this many positions when it builds the layer.
    ("mla", "rows"): dict(MLA, **FP32, num_layers=1, original_max_position_embeddings=4096),
    ("mtp", "rows"): dict(LLAMA, **FP32, mtp_num_layers=1),
    ("hybrid", "rows"): dict(MODELS["hybrid"], **FP32),
    ("bf16", "rows"): dict(LLAMA, deterministic_mode=False, init_method_std=0.05),
    ("delayed", "packed"): dict(LLAMA, **FP8["delayed"], init_method_std=0.02),  # as under TP
}


def train_shared(folder, sizes):
    from megatron.core import parallel_state

    start_megatron(**sizes)
    found = {}
    for (name, layout), fields in SHARED.items():
        model = make_model(**SHARP | fields, sequence_parallel="tp" in sizes)
        (load if sizes else save)(model, folder / f"{name}-{layout}")
        forward = packed_losses if layout == "packed" else shared_losses
        microbatches = 1 if "params_dtype" in fields else 2  # More tokens average rounding out.
        found[name, layout] = train(model, steps=2, forward=forward, microbatches=microbatches)
    return parallel_state.get_context_parallel_rank(), found


@pytest.fixture(scope="module")
def alone(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    return folder, train_shared(folder, {})[1]


@pytest.mark.parametrize("sizes", [dict(cp=2), dict(cp=2, tp=2)], ids=["cp", "cp-tp"])
def test_context_parallelism_matches_one_rank(alone, sizes):
    folder, expected = alone
    for rank, results in run_ranks(2 ** len(sizes), train_shared, folder, sizes):
        if not is_newest():  # Earlier releases average MTP's loss on each rank apart.
            del results["mtp", "rows"]
        for case, (found, norms) in results.items():
            bounds = (1e-4, 1e-4) if "params_dtype" in SHARED[case] else (5e-3, 2e-2)
            slots = SLOTS if case[1] == "packed" else [SEQUENCE]
            assert error(found, share(expected[case][0].t(), slots, 2, rank).t()) < bounds[0], case
            assert error(norms, expected[case][1]) < bounds[1], case


LLAMA_FLAGS = (
    "--mock-data --swiglu --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0 "
    "--disable-bias-linear --lr 1e-3 --global-batch-size 4 --eval-iters 0 --num-attention-heads 2 "
    "--train-iters 3"
)


@pytest.mark.parametrize(
    ("model", "split"),
    [
        ("--mtp-num-layers 1", "--context-parallel-size 2"),
        ("--dataloader-inter-document-masking", "--tensor-model-parallel-size 2"),
    ],
)
def test_pretrain_on_two_ranks_gives_one_ranks_losses(tmp_path, model, split):
    flags = f"{LLAMA_FLAGS} {model} --seq-length 512 --max-position-embeddings 512 --num-layers 2"
    one = losses(pretrain(f"{flags} --save {tmp_path} --save-interval 1"))
    two = losses(pretrain(f"{flags} {split} --load {tmp_path} --ckpt-step 1", ranks=2))
    assert two == pytest.approx({step: one[step] for step in (2, 3)}, rel=1e-4)


def test_documents_reach_every_pipeline_stage(tmp_path):
    flags = f"{LLAMA_FLAGS} --dataloader-inter-document-masking --num-layers 3"
    flags += " --seq-length 512 --max-position-embeddings 512"
    one = losses(pretrain(f"{flags} --save {tmp_path} --save-interval 1"))
    split = f"--pipeline-model-parallel-size 3 --load {tmp_path} --ckpt-step 1"
    three = losses(pretrain(f"{flags} {split}", ranks=3))
    assert three == pytest.approx({step: one[step] for step in (2, 3)}, rel=1e-4)


def test_lengths_that_were_refilled_without_a_trace_are_read_anew(megatron):
    from megatron.core.packed_seq_params import PackedSeqParams

    def run(lengths):
        params = PackedSeqParams("thd", lengths, lengths, None, None, SEQUENCE, SEQUENCE)
        return model(tokens, None, None, packed_seq_params=params)

    model, tokens = make_model(**LLAMA, **SHARP), batch(0, rows=1)[:, :-1]
    reused, later = sums([12, 20], DEVICE), sums([25, 7], DEVICE)
    first = run(reused)
    reused.data.copy_(later)
    assert torch.equal(run(reused), run(later)) and not torch.equal(run(reused), first)


def test_settings_that_would_be_ignored_are_refused(megatron):
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.enums import AttnMaskType

    from megatron_plugin.modules.packed_sequences import packings_of

    with pytest.raises(ValueError, match="softmax_type='off_by_one'"):
        make_model(softmax_type="off_by_one")
    with pytest.raises(ValueError, match="cu_seqlens_kv must equal"):
        packings_of(PackedSeqParams("thd", sums([2, 10], "cpu"), sums([6, 6], "cpu")), False)
    attention = make_model().decoder.layers[0].self_attention.core_attention
    x, lengths = torch.ones(12, 4, 16, device=DEVICE), sums([2, 10], DEVICE)
    packed = PackedSeqParams("thd", lengths, lengths, max_seqlen_q=10, max_seqlen_kv=10)
    mask = torch.eye(12, dtype=torch.bool, device=DEVICE)[None, None]
    with pytest.raises(ValueError, match="packed sequences take no arbitrary mask"):
        attention(x, x, x, mask, AttnMaskType.arbitrary, packed_seq_params=packed)


def test_angles_that_differ_across_the_batch(megatron):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    x, angles = (torch.randn(8, 2, heads, 16, device=DEVICE) for heads in (4, 1))
    fused, plain = (
        apply_rotary_pos_emb(x, angles, make_config(apply_rope_fusion=on)) for on in (True, False)
    )
    assert torch.equal(fused, plain)


def test_learned_angles_get_their_gradient(megatron):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    x, angles = torch.randn(8, 2, 4, 16, device=DEVICE), torch.randn(8, 1, 1, 16, device=DEVICE)
    inputs, grads = [x.requires_grad_(), angles.requires_grad_()], []
    for on in (True, False):
        output = apply_rotary_pos_emb(*inputs, make_config(apply_rope_fusion=on))
        grads.append(torch.autograd.grad(output.sum(), angles)[0])
    assert torch.equal(*grads) and grads[0].any()


def test_too_few_angles_for_a_packed_sequence_are_refused(megatron):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    x, angles = torch.randn(12, 4, 16), torch.randn(8, 1, 1, 16)
    with pytest.raises(ValueError, match="longer than the table of 8"):
        apply_rotary_pos_emb(x, angles, make_config(apply_rope_fusion=True), sums([2, 10], "cpu"))
