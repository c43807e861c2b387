"""MLA, multi-token prediction, hybrid stacks, BERT and T5, against Megatron's own layers."""

import functools

import pytest
import torch
from support.attention import exact
from support.models import (
    DEVICE,
    FP8,
    FP32,
    LLAMA,
    MLA,
    SEQUENCE,
    STOCK,
    VOCABULARY,
    Trainer,
    assert_same_training,
    load,
    local_spec,
    make_model,
    save,
    seeded_config,
    start_megatron,
    train,
)
from support.numerics import error
from support.ranks import run_ranks
from support.releases import has_module, require

import megatron_plugin
import te_backend

SHARP = dict(init_method_std=0.1)
EXPERTS = dict(num_moe_experts=4, moe_ffn_hidden_size=32, moe_token_dispatcher_type="alltoall")


class ExactAttention(torch.nn.Module):
    """Megatron's own attention takes no value width."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, *_, **__):
        return exact(q.double(), k.double(), v.double(), scale=self.scale).to(q.dtype)


def local_mla_spec(config):
    spec = local_spec(config)
    for layer in spec.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = ExactAttention
    return spec


def copy_weights(source, target, rename):
    weights = {rename(name): weight for name, weight in source.named_parameters()}
    with torch.no_grad():
        for name, weight in target.named_parameters():
            weight.copy_(weights.pop(name))
    assert not weights


def assert_close(ours, theirs):
    assert error(ours[0], theirs[0]) < 1e-4 and error(ours[1], theirs[1]) < 1e-4


def mla_name(name):
    for norm, linear in (
        ("q_layernorm", "linear_q_up_proj"),
        ("kv_layernorm", "linear_kv_up_proj"),
    ):
        name = name.replace(f"{norm}.", f"{linear}.layer_norm_")
    return name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")


@pytest.mark.parametrize(
    "extra",
    [
        {},
        dict(q_lora_rank=None, qk_layernorm=False),
        dict(q_lora_rank=None, qk_layernorm=False, rope_type="rope", apply_rope_fusion=False),
    ],
)
def test_mla(megatron, extra):
    fields = MLA | dict(FP32, **SHARP, **extra)
    theirs, ours = make_model(local_mla_spec, **fields | STOCK), make_model(**fields)
    copy_weights(theirs, ours, mla_name)
    assert_close(train(ours), train(theirs))


@pytest.mark.parametrize("tied", [False, True])
def test_multi_token_prediction(megatron, tmp_path, tied):
    fields = dict(LLAMA, **FP32, **SHARP, mtp_num_layers=2, mtp_loss_scaling_factor=1.0, tied=tied)
    theirs, ours = make_model(local_spec, **fields | STOCK), make_model(**fields)
    copy_weights(
        theirs,
        ours,
        lambda name: mla_name(name).replace(
            "input_layernorm.", "self_attention.linear_qkv.layer_norm_"
        ),
    )
    assert type(ours.mtp.layers[1].eh_proj).__module__.startswith("megatron_plugin")
    assert_close(train(ours), train(theirs))


def hybrid_name(name):
    """A GPT layer is two layers of a hybrid stack."""
    words = name.replace("final_layernorm", "final_norm").split(".")
    if words[1] == "layers":
        words[2] = str(2 * int(words[2]) + ("mlp" in words[3]))
    return ".".join(words)


@pytest.mark.parametrize(
    ("pattern", "fields"),
    [("*-*E", dict(LLAMA, qk_layernorm=True)), ("+-+E", MLA)],
    ids=["gqa", "mla"],
)
def test_a_hybrid_stack_is_the_gpt_model_in_halves(megatron, pattern, fields):
    require(has_module("core.models.hybrid"), "QK norms in its hybrid spec")
    has_mla = hasattr(megatron_plugin.hybrid_stack_spec.submodules, "mla_layer")
    require(has_mla or "+" not in pattern, "MLA in its hybrid spec")
    fields = dict(fields, **FP32, **SHARP, **EXPERTS)
    gpt = make_model(**fields, moe_layer_freq=[0, 1])
    hybrid = make_model(pattern=pattern, num_layers=4, **fields)
    copy_weights(gpt, hybrid, hybrid_name)
    assert_close(train(hybrid), train(gpt))


def test_the_stock_hybrid_spec_builds_our_layers_and_offloads(megatron):
    require(has_module("core.models.hybrid"), "HybridModel")
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec

    fields = dict(
        LLAMA, **FP8["delayed"], **EXPERTS, pattern="*-*E/*-", num_layers=4, mtp_num_layers=1
    )
    offload = dict(cpu_offloading=True, cpu_offloading_num_layers=3, min_offloaded_tensor_size=1)
    stock = make_model(hybrid_stack_spec, **fields, **offload)
    assert_same_training(Trainer(stock), Trainer(make_model(**fields)))
    assert stock.decoder.activation_offload.summary().bytes_moved > 0
    with pytest.raises(ValueError, match="no hybrid layer for K"):
        make_model(pattern="K*")


def test_a_hybrid_model_without_a_spec_gets_ours(megatron):
    require(has_module("core.models.hybrid"), "HybridModel")
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    model = HybridModel(seeded_config(**LLAMA), None, VOCABULARY, SEQUENCE, "*-")
    assert isinstance(model.decoder.layers[0].self_attention.core_attention, te_backend.Attention)


def real_tokens(tokens):
    return torch.arange(SEQUENCE, device=DEVICE) < 5 + tokens[:, :1] % 27


def bert(stock=False, **fields):
    from megatron.core.models.bert import bert_layer_specs as specs
    from megatron.core.models.bert.bert_model import BertModel

    spec = (
        specs.bert_layer_local_spec
        if stock
        else specs.get_bert_layer_with_transformer_engine_spec()
    )
    config = seeded_config(**fields | (STOCK if stock else {}))
    model = BertModel(config, 0, spec, VOCABULARY, SEQUENCE, add_binary_head=False)
    return model.to(DEVICE, config.params_dtype)


def bert_losses(model, tokens):
    is_real = real_tokens(tokens)
    return model(tokens[:, :-1], is_real.long(), lm_labels=tokens[:, 1:].contiguous())[0] * is_real


def t5(stock=False, positions="learned_absolute", **fields):
    from megatron.core.models.T5 import T5Model, t5_spec

    kind = "local" if stock else "transformer_engine"
    specs = [
        getattr(t5_spec, f"get_t5_{half}_with_{kind}_block_spec")(2)
        for half in ("encoder", "decoder")
    ]
    config = seeded_config(**fields | (STOCK if stock else {}))
    model = T5Model(config, config, *specs, VOCABULARY, SEQUENCE, position_embedding_type=positions)
    return model.to(DEVICE, config.params_dtype)


def t5_losses(model, tokens, stock=False):
    from megatron.core.datasets.t5_dataset import T5MaskedWordPieceDataset

    is_real, is_wanted = real_tokens(tokens), real_tokens(tokens[:, 1:])[:, :24]
    source, target = tokens[:, :-1].clamp(min=1) * is_real, tokens[:, 2:26].clamp(min=1) * is_wanted
    masks = T5MaskedWordPieceDataset.config_attention_mask(
        source, target, ~is_real, ~is_wanted, stock
    )
    return model(source, target, *masks, lm_labels=tokens[:, 3:27].contiguous()) * is_wanted


def test_bert(megatron, tmp_path):
    theirs = save(bert(stock=True, **FP32, **SHARP), tmp_path)
    ours = load(bert(**FP32), tmp_path)
    assert isinstance(ours.encoder.layers[0].self_attention.core_attention, te_backend.Attention)
    assert_close(train(ours, forward=bert_losses), train(theirs, forward=bert_losses))


def test_t5(megatron, tmp_path):
    theirs = save(t5(stock=True, **FP32, **SHARP), tmp_path)
    ours = load(t5(**FP32), tmp_path)
    stock_losses = functools.partial(t5_losses, stock=True)
    assert_close(train(ours, forward=t5_losses), train(theirs, forward=stock_losses))


@pytest.mark.parametrize(
    "recompute",
    [
        dict(recompute_granularity="selective"),
        dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1),
    ],
    ids=["selective", "full"],
)
def test_t5_recomputes_with_its_pair_of_masks(megatron, recompute):
    plain, again = (train(t5(**FP32, **SHARP, **x), forward=t5_losses) for x in ({}, recompute))
    assert error(again[0], plain[0]) < 1e-6 and error(again[1], plain[1]) < 1e-6


MODELS = {
    "mla": (functools.partial(make_model, **MLA), {}),
    "mtp": (functools.partial(make_model, **LLAMA, mtp_num_layers=1), {}),
    "hybrid": (functools.partial(make_model, **LLAMA, **EXPERTS, pattern="*-*E", num_layers=4), {}),
    "sinks": (functools.partial(make_model, **LLAMA, softmax_type="learnable"), {}),
    "bert": (functools.partial(bert, qk_layernorm=True), dict(forward=bert_losses)),
    "t5": (t5, dict(forward=t5_losses)),
    "t5-relative": (functools.partial(t5, positions="relative"), dict(forward=t5_losses)),
}


@pytest.mark.parametrize("name", MODELS)
def test_fp8_follows_fp32_and_resumes(megatron, tmp_path, name):
    build, settings = MODELS[name]
    fields = dict(FP8["delayed"], deterministic_mode=False)
    model = build(**fields)
    assert 0 < error(train(model, **settings)[0], train(build(**FP32), **settings)[0]) < 0.01
    again = load(build(**fields), (save(model, tmp_path), tmp_path)[1]).state_dict()
    histories = {key: value for key, value in model.state_dict().items() if "amax" in key}
    assert histories and all(torch.equal(again[key], value) for key, value in histories.items())


def train_all(folder, tp):
    start_megatron(tp=tp)
    found = {}
    for name, (build, settings) in MODELS.items():
        if name != "t5-relative":  # Megatron's table of biases is not made for it
            model = build(**FP32, **SHARP, sequence_parallel=tp > 1)
            (load if tp > 1 else save)(model, folder / name)
            found[name] = train(model, steps=2, **settings)
    whole_sequences = make_model(**MLA, **FP32, **SHARP)
    found["mla, no sequence parallelism"] = train(load(whole_sequences, folder / "mla"), steps=2)
    return found


def test_tensor_and_sequence_parallelism_match_one_rank(one_rank, tmp_path):
    expected = train_all(tmp_path, 1)
    for name, found in run_ranks(2, train_all, tmp_path, 2)[0].items():
        assert error(found[0], expected[name][0]) < 1e-4, name
        assert error(found[1], expected[name][1]) < 1e-4, name


@pytest.mark.parametrize(
    ("build", "option"), [(bert, dict(fp8_output_head=True)), (t5, dict(loss_chunk_tokens=8))]
)
def test_the_heads_options_are_refused_where_it_does_not_run(megatron, build, option):
    start_megatron(**option)
    with pytest.raises(ValueError, match=r"do not work with (Bert|T5)Model"):
        build(**FP8["tensorwise"])
