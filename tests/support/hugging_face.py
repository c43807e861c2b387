"""Tiny Hugging Face models, as the frameworks take them and as the reference for their results."""

import torch

from support.tokenizer import save_tokenizer

VOCABULARY = 256
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    initializer_range=0.1,
    pad_token_id=None,
    bos_token_id=1,
    eos_token_id=2,
)
FAMILIES = {
    "llama": {},
    "qwen2": {},  # Its QKV projection has a bias.
    "qwen3": dict(head_dim=32),
    "qwen3_moe": dict(
        head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=48,
        norm_topk_prob=True,
    ),
    "deepseek_v3": dict(
        num_key_value_heads=4,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=16,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        num_experts_per_tok=2,
        moe_intermediate_size=48,
        first_k_dense_replace=1,
        num_nextn_predict_layers=0,
    ),
    "gpt_oss": dict(head_dim=16, num_local_experts=4, num_experts_per_tok=2, sliding_window=8),
    "gemma3_text": dict(
        num_hidden_layers=6, head_dim=16, query_pre_attn_scalar=16, sliding_window=8
    ),
}


def save_model(family, folder, dtype=torch.float32, **fields):
    """Every norm and bias is random too, so that none can be lost unseen."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family] | fields)
    model = AutoModelForCausalLM.from_config(config)
    for name, value in model.state_dict().items():
        if value.dim() == 1 or "bias" in name:
            value += 0.1 * torch.randn_like(value)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def tokens():
    return torch.randint(6, VOCABULARY, (2, 32), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits_of(folder, rows=None):
    """From transformers, in FP32 on the CPU."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model(tokens() if rows is None else rows).logits


def weights_of(folder):
    from safetensors.torch import load_file

    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
