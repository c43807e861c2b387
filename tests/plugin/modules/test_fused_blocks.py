"""The fused blocks: the same bits as the single layers, less memory, and good manners."""

import pytest
import torch
from support.models import (
    DEVICE,
    FP8,
    LLAMA,
    PRECISIONS,
    SEQUENCE,
    Trainer,
    assert_same_training,
    batch,
    make_model,
    start_megatron,
    token_losses,
)
from torch import nn

pytestmark = pytest.mark.usefixtures("megatron")


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        rows, cols = base.weight.shape
        self.down = nn.Parameter(torch.randn(4, cols).to(base.weight))
        self.up = nn.Parameter(torch.zeros(rows, 4).to(base.weight))

    def forward(self, x):
        output, bias = self.base(x)
        return output + x @ self.down.t() @ self.up.t(), bias


def nodes_of(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
    return [type(node).__name__ for node in seen]


def fused_blocks(model):
    names = nodes_of(token_losses(model, batch(0)))
    kinds = ("ProjectQkv", "MlpDown", "LinearCrossEntropy")
    return [names.count(f"_{kind}Backward") for kind in kinds]


@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)
@pytest.mark.parametrize(
    "shape",
    [
        LLAMA,
        {},
        dict(num_query_groups=2, ffn_hidden_size=72, fp8_wgrad=False),
        dict(LLAMA, qk_layernorm=True),
        dict(qk_layernorm=True, layernorm_zero_centered_gamma=True),
    ],
    ids=["llama", "gpt", "ragged", "llama-qk-norm", "gpt-qk-norm"],
)
def test_fused_and_single_layers_give_the_same_bits(shape, precision):
    fused, single = (Trainer(make_model(**shape, **precision)) for _ in range(2))
    for module in single.model.decoder.modules():
        module.register_forward_hook(lambda *_: None)
    assert_same_training(fused, single)
    assert fused_blocks(fused.model) == [2, 2, 1] and fused_blocks(single.model) == [0, 0, 1]


@pytest.mark.gpu
def test_a_large_mlps_shortcut_to_its_gradients_amax_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr("te_backend.ops.activation.LARGE_INPUT", 0)
    fused, single = (Trainer(make_model(**LLAMA, **FP8["tensorwise"])) for _ in range(2))
    for module in single.model.decoder.modules():
        module.register_forward_hook(lambda *_: None)
    assert_same_training(fused, single)


@pytest.mark.parametrize(
    ("path", "blocks"),
    [
        ("decoder.layers.0.self_attention", [1, 2, 1]),
        ("decoder.layers.0.self_attention.linear_qkv", [1, 2, 1]),
        ("decoder.layers.0.self_attention.k_layernorm", [1, 2, 1]),
        ("decoder.layers.0.self_attention.core_attention", [2, 2, 1]),
        ("decoder.layers.0.mlp", [2, 2, 1]),
        ("decoder.layers.0.mlp.linear_fc2", [2, 1, 1]),
        ("output_layer", [2, 2, 0]),
    ],
)
@pytest.mark.parametrize("way", ["forward_hook", "forward_pre_hook", "forward"])
def test_a_hooked_child_is_called(path, blocks, way):
    model, calls = make_model(**LLAMA, qk_layernorm=True), []
    child = model.get_submodule(path)
    if way == "forward":
        original = child.forward
        child.forward = lambda *a, **k: calls.append(1) or original(*a, **k)
    else:
        getattr(child, f"register_{way}")(lambda *_: calls.append(1))
    assert fused_blocks(model) == blocks
    assert calls == [1]


def test_a_replaced_loss_is_called():
    model = make_model()
    model.compute_language_model_loss = lambda labels, logits: logits
    assert token_losses(model, batch(0)).dim() == 3


def test_lora_trains_around_frozen_fp8_layers():
    model = make_model(**LLAMA, **FP8["tensorwise"]).requires_grad_(False)
    before = token_losses(model, batch(0))
    for layer in model.decoder.layers:
        layer.self_attention.linear_qkv = LoRA(layer.self_attention.linear_qkv)
        layer.mlp.linear_fc2 = LoRA(layer.mlp.linear_fc2)
    trainer = Trainer(model, microbatches=1)
    assert torch.equal(trainer.step(), before.cpu())
    assert all(m.up.any() for m in model.modules() if isinstance(m, LoRA))
    assert token_losses(model, batch(0)).mean() < before.mean()


@pytest.mark.parametrize("fp8_fc1_output", [False, True])
def test_a_layer_keeps_only_its_kernels_inputs(fp8_fc1_output):
    start_megatron(fp8_fc1_output=fp8_fc1_output)
    model = make_model(**LLAMA, **FP8["tensorwise"], num_layers=1)
    layer, storages = model.decoder.layers[0], {}
    layer.self_attention.core_attention.forward = lambda q, k, v, *_, **__: q.flatten(2) + 0

    def note(tensor):
        if not isinstance(tensor, nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = torch.randn(SEQUENCE, 1, 64, device=DEVICE).bfloat16().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = layer(x, attention_mask=None)
    assert output[0].requires_grad
    norm_inputs, context, fc1 = 2 * (2 * 64 + 4), 2 * 64, 256 + 8 if fp8_fc1_output else 2 * 256
    assert sum(storages.values()) == SEQUENCE * (norm_inputs + context + fc1)
