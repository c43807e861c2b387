"""OpenAI's published GPT-2, in our layers and in transformers."""

import codecs
import contextlib
import io

import pytest
import torch
from support.models import DEVICE, FP8, FP32, seeded_config

import megatron_plugin

NAME = "openai-community/gpt2"
LAYER_NAMES = {
    "self_attention.linear_qkv.layer_norm_": "ln_1.",
    "self_attention.linear_qkv.": "attn.c_attn.",
    "self_attention.linear_proj.": "attn.c_proj.",
    "mlp.linear_fc1.layer_norm_": "ln_2.",
    "mlp.linear_fc1.": "mlp.c_fc.",
    "mlp.linear_fc2.": "mlp.c_proj.",
}
NAMES = {
    "embedding.word_embeddings": "wte",
    "embedding.position_embeddings": "wpe",
    "decoder.final_layernorm": "ln_f",
    "decoder.layers": "h",
    **LAYER_NAMES,
}


@pytest.fixture(scope="module")
def published():
    """The weights, some tokens, and transformers' loss for each."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    tokens = tokenizer(codecs.decode(this.s, "rot13"), return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits
    losses = torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:], reduction="none")
    return model.transformer.state_dict(), tokens, losses


def converted(name, weights):
    for ours, theirs in NAMES.items():
        name = name.replace(ours, theirs)
    weight = weights[name].t() if ".c_" in name else weights[name]
    if "c_attn" in name:  # Megatron keeps each head's query, key and value together
        weight = weight.unflatten(0, (3, 12, 64)).transpose(0, 1).flatten(0, 2)
    return weight


@pytest.mark.parametrize(
    ("fields", "bound"),
    [(FP32, 1e-5), ({}, 0.01), (FP8["blockwise"], 0.03)],
    ids=["fp32", "bf16", "fp8"],
)
def test_the_loss_is_that_of_transformers(megatron, published, fields, bound):
    from megatron.core.models.gpt import GPTModel

    weights, tokens, expected = published
    sizes = dict(num_layers=12, hidden_size=768, ffn_hidden_size=3072, num_attention_heads=12)
    config = seeded_config(
        **sizes, **fields, bias_activation_fusion=True, perform_initialization=False
    )
    spec = megatron_plugin.get_gpt_layer_spec(config)
    model = GPTModel(config, spec, 50257, 1024, share_embeddings_and_output_weights=True)
    model, tokens = model.to(DEVICE, config.params_dtype).eval(), tokens.to(DEVICE)
    positions = torch.arange(len(expected), device=DEVICE)[None]
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(converted(name, weights))
        found = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    print(f"loss {found.mean():.6f}, and transformers' {expected.mean():.6f}")
    assert found.mean().item() == pytest.approx(expected.mean().item(), rel=bound)
