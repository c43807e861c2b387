"""Checkpoints that Transformer Engine wrote on an H100, what it computed from them, and what it
makes of ours."""

import json
import os
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.jobs import python, search_path
from support.models import DEVICE, FP8, LLAMA, Trainer, batch, make_model, token_losses
from support.numerics import error
from support.releases import require_newer_checkpoint_format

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

    require_newer_checkpoint_format()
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
    for owner in (core, sys.modules[gemm.__module__]):
        monkeypatch.setattr(owner, "gemm", lambda *a, **k: operands.extend(a[:2]) or gemm(*a, **k))
    for _ in range(2):  # delayed scaling uses its history in the second
        model.set_is_first_microbatch()
        losses = token_losses(model, te["tokens"])
        assert error(losses, te.get("loss_fp8", te["loss_bf16"])) < 0.03  # TE ran gpt in BF16
        losses.mean().backward()
    steps, layers, linears, gemms = 2, 2, 4, 3
    assert len(operands) == 2 * steps * layers * linears * gemms
    assert all(isinstance(operand, Fp8Matrix) for operand in operands)


def test_tes_amax_history_is_taken_over(references):
    model, _ = load(references / "llama")
    x, grad = model.decoder.layers[0].mlp.linear_fc2.core.histories
    assert x.entries[0, :4].tolist() == [1.953125, 1.953125, 2.0625, 1.8671875]
    assert x.entries[0, 12:].tolist() == [0.3046875, 0, 0, 0]
    # The scales that TE stored beside the histories.
    assert 448 / x.expected.item() == pytest.approx(217.21212768554688)
    assert 57344 / grad.expected.item() == pytest.approx(4745071.0)


@both_models
def test_we_store_all_that_tes_spec_asks_for(references, name, tmp_path):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.serialization import load_sharded_metadata

    model, _ = load(references / name)
    dist_checkpointing.save(model.sharded_state_dict(), str(tmp_path))
    ours, theirs = (
        {key: shard.global_shape for key, shard in load_sharded_metadata(str(folder)).items()}
        for folder in (tmp_path, references / name / "checkpoint")
    )
    assert {k: shape for k, shape in ours.items() if not k.endswith("amax_history_v1")} == theirs
    extra = [v.data for k, v in model.sharded_state_dict().items() if k.endswith("_extra_state")]
    assert {(payload.dtype, payload.numel()) for payload in extra} == {(torch.uint8, 0)}


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def load_payload(model, payload):
    state = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    bytes_ = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
    model.load_state_dict({**state, "decoder.layers.1.mlp.linear_fc2._extra_state": bytes_})
    return model.decoder.layers[1].mlp.linear_fc2.core.histories


def test_tes_pickle_is_read_but_never_run(tmp_path):
    model, call = make_model(**FP8["delayed"]), Call(os.mkdir, str(tmp_path / "ran"))
    # With a history of one, TE keeps only the scale. A grouped layer's tensors are strided.
    state = dict(
        recipe=call,
        amax_history_fwd=torch.zeros(1, 3, 2)[:, :, 1],
        amax_history_bwd=torch.zeros(1, 2),
        scale_fwd=torch.tensor([1.0, 112, 1, 1, 1, 1])[1::2],
        scale_bwd=torch.ones(2),
        extra_fp8_variables=dict(fp8_max_fwd=448, fp8_max_bwd=57344),
    )
    for payload in (pickle.dumps(call), pickle.dumps(state)[:-9], b"not a pickle"):
        with pytest.raises(ValueError, match=r"1\.mlp\.linear_fc2\._extra_state is damaged"):
            load_payload(model, payload)
        assert model.embedding.word_embeddings.weight.any()
    assert [h.expected.item() for h in load_payload(model, pickle.dumps(state))] == [4, 0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.gpu
@pytest.mark.skipif(
    "TE_PATH" not in os.environ, reason="needs Transformer Engine, in the folder TE_PATH"
)
@pytest.mark.parametrize("experts", [None, 4])
def test_checkpoints_pass_to_and_from_real_te(tmp_path, experts):
    from megatron.core import dist_checkpointing

    # Megatron's default, a history of one, is the case where TE stores no amax.
    fields = dict(LLAMA, **FP8["delayed"], deterministic_mode=False, num_moe_experts=experts)
    trainer, tokens = Trainer(make_model(**fields)), batch(0)
    untrained = token_losses(trainer.model.eval(), tokens).detach()
    trainer.model.train()
    for _ in range(30):  # on one batch, so that the loss tells these weights from others
        trainer.steps = 0
        trainer.step()
    (tmp_path / "ours").mkdir()
    dist_checkpointing.save(trainer.model.sharded_state_dict(), str(tmp_path / "ours"))
    torch.save({"fields": fields, "tokens": tokens}, tmp_path / "job.pt")
    python("-m", "support.real_te", tmp_path, PYTHONPATH=search_path(with_te=True))
    te = torch.load(tmp_path / "results.pt")

    def loaded(name, **overrides):
        model = make_model(**{**fields, **overrides})
        state = dist_checkpointing.load(model.sharded_state_dict(), str(tmp_path / name))
        model.load_state_dict(state)
        return model

    plain = token_losses(loaded("ours", fp8=None), tokens)
    assert error(untrained, plain) > 0.1
    assert error(plain, te["bf16"]) < 0.01
    assert error(token_losses(loaded("ours"), tokens), te["fp8"]) < 0.03

    back = loaded("theirs")
    assert all(map(torch.equal, back.parameters(), trainer.model.parameters()))
    for name, (forward, backward) in te["scales"].items():
        x, grad = back.get_submodule(name).core.histories
        assert (448 / x.expected.item(), 57344 / grad.expected.item()) == pytest.approx(
            (forward, backward), rel=1e-5
        )
    assert len(te["scales"]) == (4 if experts else 8)
