"""Checkpoints that Transformer Engine wrote on an H100, and what it computed from them."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.models import DEVICE, FP8, token_losses
from support.numerics import error

import megatron_plugin
from te_backend.layers import core
from te_backend.ops.quantized import Fp8Matrix

pytestmark = pytest.mark.usefixtures("megatron")
both_models = pytest.mark.parametrize("name", ["llama", "gpt"])


def load(folder, **overrides):
    from megatron.core import dist_checkpointing
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    described = json.loads((folder / "model.json").read_text())
    fields = {**described["TransformerConfig"], "params_dtype": torch.bfloat16, **overrides}
    fields["activation_func"] = getattr(F, fields["activation_func"])
    config = TransformerConfig(**fields)
    model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    spec = megatron_plugin.get_gpt_layer_spec(config)
    model = GPTModel(config, spec, **described["GPTModel"]).to(DEVICE, torch.bfloat16)
    model.load_state_dict(
        dist_checkpointing.load(model.sharded_state_dict(), str(folder / "checkpoint"))
    )
    return model, load_file(folder / "expected.safetensors", DEVICE)


@both_models
@pytest.mark.parametrize("fused", [False, True])
def test_bf16_losses_and_gradient_norms(references, name, fused):
    model, te = load(
        references / name,
        fp8=None,
        apply_rope_fusion=fused,
        cross_entropy_loss_fusion=fused,
        cross_entropy_fusion_impl="te",
    )
    losses = token_losses(model, te["tokens"])
    assert error(losses, te["loss_bf16"]) < 0.01
    losses.mean().backward()
    norms = {
        f"grad_norm.{key}": p.grad.float().norm().item() for key, p in model.named_parameters()
    }
    expected = {key: value.item() for key, value in te.items() if key.startswith("grad_norm.")}
    assert norms == pytest.approx(expected, rel=0.05)


@both_models
@pytest.mark.parametrize("recipe", FP8)
def test_fp8_losses_with_every_linear_quantized(references, name, recipe, monkeypatch):
    model, te = load(references / name, **FP8[recipe])
    operands, gemm = [], core.gemm
    monkeypatch.setattr(core, "gemm", lambda *a, **k: operands.extend(a[:2]) or gemm(*a, **k))
    for _ in range(2):  # delayed scaling uses its history in the second
        model.set_is_first_microbatch()
        losses = token_losses(model, te["tokens"])
        assert error(losses, te.get("loss_fp8", te["loss_bf16"])) < 0.03  # TE ran gpt in BF16
        losses.mean().backward()
    steps, layers, linears, gemms = 2, 2, 4, 3
    assert len(operands) == 2 * steps * layers * linears * gemms
    assert all(isinstance(operand, Fp8Matrix) for operand in operands)
