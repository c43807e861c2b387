import pytest
import torch
from support.numerics import DTYPES, ROUNDING, error, with_grads

from te_backend import Attention


def exact(causal, scale=None):
    def attend(q, k, v):
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = torch.einsum("sbhd,tbhd->bhst", q, k) * (scale or q.shape[3] ** -0.5)
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf)
        return torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1), v).flatten(2)

    return attend


def qkv(length=77, groups=2, width=64, **where):
    return [torch.randn(length, 2, heads, width, **where) for heads in (4, groups, groups)]


def kernels_run(layer, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with_grads(layer, inputs)
    return " ".join(event.key for event in profile.key_averages())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_matches_fp64(device, dtype, causal, deterministic):
    for groups, width, scale in ((4, 64, None), (2, 128, 0.05), (1, 20, None)):
        inputs = qkv(77, groups, width, device=device, dtype=dtype)
        layer = Attention(causal=causal, scale=scale, deterministic=deterministic)
        output, grads, grad = with_grads(layer, inputs)
        expected, expected_grads, _ = with_grads(
            exact(causal, scale), [x.double() for x in inputs], grad
        )
        # A fused kernel also rounds the probabilities and the scores' gradient.
        for found, wanted in zip((output, *grads), (expected, *expected_grads), strict=True):
            assert error(found, wanted) < 2 * ROUNDING[dtype]


def test_dropout_drops_its_share_in_training_only(device):
    q, k, v = qkv(64, 2, 64, device=device, dtype=torch.bfloat16)
    v = torch.eye(64).to(v)[:, None, None].expand(v.shape).contiguous()  # shows the weights
    layer = Attention(causal=False, dropout=0.25)
    weights, all_weights = layer(q, k, v), layer.eval()(q, k, v)
    kept = weights != 0
    assert all_weights.all() and kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert error(weights[kept], all_weights[kept] / 0.75) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_runs_on_cudnn(causal, dropout):
    inputs = qkv(256, device="cuda", dtype=torch.bfloat16)
    names = kernels_run(Attention(causal=causal, dropout=dropout), inputs)
    assert "_scaled_dot_product_cudnn_attention_backward" in names


@pytest.mark.gpu
def test_deterministic_mode_repeats_on_flash_attention():
    inputs, layer = qkv(4096, device="cuda", dtype=torch.bfloat16), Attention(deterministic=True)
    assert "_scaled_dot_product_flash_attention_backward" in kernels_run(layer, inputs)
    _, first, grad = with_grads(layer, inputs)
    for _ in range(5):
        assert all(map(torch.equal, first, with_grads(layer, inputs, grad)[1]))
    assert not torch.are_deterministic_algorithms_enabled()


def test_compiles_as_one_graph(device):
    inputs, layer = qkv(device=device, dtype=torch.bfloat16), Attention()
    output = torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs)
    assert error(output, exact(True)(*(x.double() for x in inputs))) < 6e-3


def test_bad_input_is_refused():
    q, k, v = qkv(groups=3)
    with pytest.raises(ValueError, match="whole number of query heads"):
        Attention()(q, k, v)
    with pytest.raises(TypeError, match="the key is"):
        Attention()(q, q.half(), q)
    with pytest.raises(ValueError, match="dropout"):
        Attention(dropout=1.0)
