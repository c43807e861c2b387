"""Soft-capping of attention's logits, their maximum, and the clipping that follows it."""

import re
from types import SimpleNamespace

import pytest
import torch
from support.attention import exact
from support.jobs import pretrain
from support.models import (
    DEVICE,
    FP32,
    LLAMA,
    MLA,
    STOCK,
    batch,
    load,
    local_spec,
    make_model,
    save,
    token_losses,
    train,
)
from support.numerics import ROUNDING, error, with_grads

from te_backend import Attention


def test_the_soft_cap_comes_before_the_bias(device):
    shapes = ((20, 2, 4, 16), (20, 2, 2, 16), (20, 2, 2, 16), (1, 4, 20, 20))
    inputs, layer = [torch.randn(shape, device=device) for shape in shapes], Attention(softcap=0.7)
    output, grads, grad = with_grads(lambda *x: layer(*x[:3], bias=x[3]), inputs)
    expected, expected_grads, _ = with_grads(
        lambda *x: exact(*x[:3], bias=x[3], softcap=0.7), [x.double() for x in inputs], grad
    )
    for found, wanted in zip((output, *grads), (expected, *expected_grads), strict=True):
        assert error(found, wanted) < ROUNDING[torch.float32]
    halves = [x.bfloat16() for x in inputs[:3]]  # On a GPU, the fused kernels must step aside.
    wanted = exact(*(x.double() for x in halves), softcap=0.7)
    assert error(layer(*halves), wanted) < ROUNDING[torch.bfloat16]
    with pytest.raises(ValueError, match="soft cap is 0"):
        Attention(softcap=0)


def test_soft_capping_trains_as_on_megatrons_own_attention(megatron, tmp_path):
    fields = dict(LLAMA, **FP32, init_method_std=0.2, attn_logit_softcapping=1.5)
    theirs = save(make_model(local_spec, **fields | STOCK), tmp_path)
    ours, expected = train(load(make_model(**fields), tmp_path)), train(theirs)
    assert error(ours[0], expected[0]) < 1e-4 and error(ours[1], expected[1]) < 1e-4


def max_logits_by_hand(model, seeds):
    """For each head of the first layer."""
    core, found = model.decoder.layers[0].self_attention.core_attention, []

    def note(_, inputs):
        q, k = (x.detach().double() for x in inputs[:2])
        k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
        scores = torch.einsum("sbhd,tbhd->hbst", q, k) * (core.scale or q.shape[3] ** -0.5)
        found.append(scores.tril().amax((1, 2, 3)))

    with core.register_forward_pre_hook(note):
        for seed in seeds:
            token_losses(model, batch(seed))
    return torch.stack(found).amax(0)


@pytest.mark.every_release
@pytest.mark.parametrize(
    "fields", [LLAMA, dict(LLAMA, attention_output_gate=True), MLA], ids=["gqa", "gated", "mla"]
)
@torch.compiler.set_stance("force_eager")  # Megatron compiles the gate, which takes long.
def test_clipping_brings_the_top_logit_down_to_the_threshold(megatron, fields):
    from megatron.core.optimizer.qk_clip import clip_qk

    model = make_model(**fields, **FP32, init_method_std=0.3, qk_clip=True, qk_clip_threshold=2.0)
    core = model.decoder.layers[0].self_attention.core_attention
    token_losses(model.eval(), batch(5))
    assert core.current_max_attn_logits is None
    before = max_logits_by_hand(model.train(), [0, 1])
    assert before.min() > 3 and error(core.current_max_attn_logits, before) < 1e-5
    assert clip_qk([SimpleNamespace(module=SimpleNamespace(module=model))]) >= before.max() - 1e-3
    after = max_logits_by_hand(model, [0, 1])
    assert float(after.max()) == pytest.approx(2.0, rel=1e-4)
    assert error(core.current_max_attn_logits, after) < 1e-5


def test_a_head_whose_logits_are_all_negative_is_left_alone(megatron):
    core = make_model(qk_clip=True).decoder.layers[0].self_attention.core_attention
    x = torch.ones(4, 1, 4, 16, device=DEVICE)
    core(x, -x, x, None)
    assert core.current_max_attn_logits.tolist() == [0] * 4


def test_a_clipped_and_capped_job_in_fp8_resumes_exactly(tmp_path):
    flags = (
        "--num-layers 1 --global-batch-size 2 --mock-data --bf16 --fp8-format hybrid --qk-clip "
        "--qk-clip-threshold 0.05 --log-max-attention-logit --attn-logit-softcapping 5 "
        f"--deterministic-mode --save {tmp_path} --save-interval 3"
    )
    logs = pretrain(flags), pretrain(f"{flags} --load {tmp_path} --ckpt-step 3")
    whole, resumed = (re.findall(r"lm loss: .*grad norm: \S+", log) for log in logs)
    assert len(resumed) == 3 and whole[3:] == resumed
