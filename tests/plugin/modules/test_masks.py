"""Megatron's mask types, bias and choice of kernel, as its attention hands them to ours."""

import pytest
import torch
from support.attention import exact
from support.models import DEVICE, FP32, LLAMA, SEQUENCE, batch, make_config, make_model
from support.numerics import error

import megatron_plugin
from te_backend.attention import flash4

pytestmark = pytest.mark.usefixtures("megatron")
LENGTH, ROWS, HEADS = 8, 4, 4  # as many rows as heads, so that a mask could pass for the heads'


def mask_type(name):
    from megatron.core.transformer.enums import AttnMaskType

    return AttnMaskType[name]


def core_attention(kind, **fields):
    from megatron_plugin.modules.attention import TEDotProductAttention

    return TEDotProductAttention(make_config(**fields), 1, mask_type(kind), "self")


def qkv(queries=LENGTH, dtype=torch.float32):
    sizes = (queries, LENGTH, LENGTH)
    return [torch.randn(size, ROWS, HEADS, 16, device=DEVICE, dtype=dtype) for size in sizes]


def padding():
    return (torch.arange(LENGTH) >= torch.tensor([[8], [5], [3], [6]])).to(DEVICE)


def reference(tensors, **settings):
    return exact(*(x.double() for x in tensors), **settings)


@pytest.mark.parametrize("kind", ["padding", "padding_causal"])
@pytest.mark.parametrize("shape", [(ROWS, 1, 1, -1), (ROWS, 1, -1), (ROWS, -1)], ids=str)
def test_a_padding_mask_in_each_of_its_shapes(kind, shape):
    tensors, hidden, real = qkv(), padding()[:, None, None], ~padding().t()
    found = core_attention(kind)(*tensors, hidden.view(shape))
    expected = reference(tensors, causal="causal" in kind, mask=hidden)
    assert error(found[real], expected[real]) < 1e-5


def test_a_pair_may_pad_the_keys_alone():
    tensors, hidden = qkv(), padding()[:, None, None]
    found = core_attention("padding")(*tensors, (None, hidden))
    assert error(found, reference(tensors, causal=False, mask=hidden)) < 1e-5


def test_a_padding_mask_is_not_spread_over_the_heads():
    with pytest.raises(ValueError, match=r"padding mask has shape \(4, 8, 8\)"):
        core_attention("padding")(*qkv(), padding()[:, None].expand(-1, LENGTH, -1))


def test_an_arbitrary_mask_and_a_bias():
    tensors, bias = qkv(), torch.randn(1, HEADS, LENGTH, LENGTH, device=DEVICE)
    mask = torch.rand(ROWS, 1, LENGTH, LENGTH, device=DEVICE) < 0.4
    found = core_attention("arbitrary")(*tensors, mask, attention_bias=bias)
    assert error(found, reference(tensors, causal=False, mask=mask, bias=bias)) < 1e-5


def test_causal_from_the_bottom_right():
    tensors = qkv(queries=3)
    found = core_attention("causal_bottom_right")(*tensors, None)
    assert error(found, reference(tensors, bottom_right=True)) < 1e-5


@pytest.mark.parametrize("kind", ["padding_causal", "arbitrary"])
def test_generation_keeps_the_mask_after_the_prompt(kind):
    from megatron.core.inference.contexts import StaticInferenceContext

    def spec(config):
        block = megatron_plugin.get_gpt_layer_spec(config)
        for layer in block.layer_specs:
            layer.submodules.self_attention.params["attn_mask_type"] = mask_type(kind)
        return block

    def mask(at):
        hidden = is_padding[:, None, None, : at.stop]
        return hidden | future[at, : at.stop] if kind == "arbitrary" else hidden

    model, tokens = make_model(spec, **LLAMA, **FP32, init_method_std=0.15).eval(), batch(0)[:, :-1]
    positions = torch.arange(SEQUENCE, device=DEVICE).expand(2, -1)
    is_padding = positions < torch.tensor([[0], [7]], device=DEVICE)
    future = positions[0] > positions[0, :, None]
    context, steps = StaticInferenceContext(2, SEQUENCE), []
    context.materialize_only_last_token_logits = False
    with torch.no_grad():
        whole = model(tokens, positions, mask(slice(0, SEQUENCE)))
        for at in (slice(0, 20), slice(20, 21), slice(21, 32)):
            context.sequence_len_offset = at.start
            keywords = dict(inference_context=context, runtime_gather_output=True)
            steps.append(model(tokens[:, at], positions[:, at], mask(at), **keywords))
    assert error(torch.cat(steps, 1)[~is_padding], whole[~is_padding]) < 1e-5


def test_flash_attention_version_is_honoured_or_refused(monkeypatch):
    assert core_attention("causal", flash_attention_version=2)._kernels == ("cudnn", "flash")
    monkeypatch.setattr(flash4, "is_installed", lambda: True)
    assert core_attention("causal", flash_attention_version=4)._kernels[0] == "flash4"
    monkeypatch.setattr(flash4, "is_installed", lambda: False)
    with pytest.raises(ValueError, match=r"install te-backend\[flash4\]"):
        core_attention("causal", flash_attention_version=4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "deterministic", "kernel", "says"),
    [
        ("auto", False, "cudnn", "runs on the cudnn kernel"),
        ("fused", False, "cudnn", "runs on the cudnn kernel"),
        ("flash", False, "flash", "runs on the flash kernel"),
        ("unfused", False, "tiled", "runs on the tiled kernel"),
        ("auto", True, "flash", "fell back to the flash kernel, because cudnn is not determ"),
    ],
)
def test_attention_backend_picks_the_kernel(capsys, backend, deterministic, kernel, says):
    from megatron.core.transformer.enums import AttnBackend

    fields = dict(attention_backend=AttnBackend[backend], deterministic_mode=deterministic)
    layer = core_attention("causal", **fields)
    layer(*(x.requires_grad_() for x in qkv(dtype=torch.bfloat16)), None)
    assert layer.kernel == kernel and says in capsys.readouterr().out
