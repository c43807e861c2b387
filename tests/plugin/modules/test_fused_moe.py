"""The residual adds and the shared experts' add, fused around a mixture of experts."""

from unittest import mock

import pytest
import torch
from support.models import (
    LLAMA,
    MLA,
    MOE,
    PRECISIONS,
    Trainer,
    assert_same_training,
    batch,
    make_model,
    token_losses,
)

pytestmark = pytest.mark.usefixtures("megatron")

SHARED = dict(moe_shared_expert_intermediate_size=32)
# name: (fields, how many tensors join the sum of the rows)
VARIANTS = {
    "plain": (dict(moe_router_dtype="fp32"), 1),
    "shared": (dict(SHARED, **PRECISIONS["blockwise"]), 2),
    "biases": (dict(add_bias_linear=True, bias_dropout_fusion=False, normalization="LayerNorm"), 1),
    "shared-overlap": (dict(SHARED, moe_shared_expert_overlap=True), 0),
    "recomputed": (dict(recompute_granularity="selective", recompute_modules=["moe"]), 0),
}


def fusions(model):
    """How many norms took in a residual add, and how many addends each sum of rows had."""
    from te_backend.layers.dense import fused_blocks
    from te_backend.layers.moe import grouped_functions

    with (
        mock.patch.object(fused_blocks, "residual_norm", wraps=fused_blocks.residual_norm) as norm,
        mock.patch.object(grouped_functions, "unpermute", wraps=grouped_functions.unpermute) as add,
    ):
        token_losses(model, batch(0))
    return norm.call_count, [len(call.kwargs["addends"]) for call in add.call_args_list]


def unfused(model):
    for layer in model.decoder.layers:
        layer.pre_mlp_layernorm.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.every_release
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_bits_are_those_of_megatrons_way(variant):
    fields, addends = VARIANTS[variant]
    fused, single = make_model(**MOE | fields), unfused(make_model(**MOE | fields))
    assert_same_training(Trainer(fused), Trainer(single), steps=2)
    assert fusions(fused) == (2, [addends] * 2) and fusions(single) == (0, [0, 0])
    with torch.no_grad():
        assert torch.equal(*(token_losses(model.eval(), batch(1)) for model in (fused, single)))


@pytest.mark.every_release
def test_the_adds_around_latent_attention_are_fused_too():
    fields = MOE | MLA | SHARED | dict(moe_layer_freq=[0, 1])
    fused, single = make_model(**fields), make_model(**fields)
    for layer in single.decoder.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: None)
    assert_same_training(Trainer(fused), Trainer(single), steps=2)
    assert fusions(fused) == (3, [2]) and fusions(single) == (0, [0])


def doubled(method):
    def patched(*args, **kwargs):
        result = method(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return patched


def hook_doubles(module):
    module.register_forward_hook(doubled(lambda _, args, result: result))


def patch_doubles(owner, name):
    setattr(owner, name, doubled(getattr(owner, name)))


CHANGES = {
    "layer-hook": hook_doubles,
    "router-hook": lambda moe: hook_doubles(moe.router),
    "experts-hook": lambda moe: hook_doubles(moe.experts),
    "experts-in-fp32": lambda moe: moe.experts.register_forward_hook(
        lambda _, args, result: (1.7 * result[0].float(), None)
    ),
    "shared-hook": lambda moe: hook_doubles(moe.shared_experts),
    "shared-broadcast": lambda moe: moe.shared_experts.register_forward_hook(
        lambda _, args, result: result[:1]
    ),
    "postprocess": lambda moe: patch_doubles(moe, "postprocess"),
    "token_combine": lambda moe: patch_doubles(moe.token_dispatcher, "token_combine"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_hooks_and_patches_take_effect(change):
    fused, single = make_model(**MOE, **SHARED), unfused(make_model(**MOE, **SHARED))
    before = token_losses(fused, batch(0))
    for model in (fused, single):
        CHANGES[change](model.decoder.layers[1].mlp)
    after = token_losses(fused, batch(0))
    assert torch.equal(after, token_losses(single, batch(0))) and not torch.equal(after, before)


def test_a_patched_residual_add_is_called(monkeypatch):
    from megatron.core.fusions import fused_bias_dropout

    model = make_model(**MOE, bias_dropout_fusion=False)
    add = mock.Mock(wraps=fused_bias_dropout.bias_dropout_add_unfused)
    monkeypatch.setattr(fused_bias_dropout, "bias_dropout_add_unfused", add)
    assert fusions(model) == (0, [0, 0]) and add.call_count == 4


DENSE = {"grouped-query": LLAMA, "latent": MLA}
BRANCHES = {"fp32": lambda x: 1.7 * x.float(), "broadcast": lambda x: x.mean(0, keepdim=True)}


@pytest.mark.parametrize("attention", DENSE)
@pytest.mark.parametrize("change", BRANCHES)
def test_a_hook_may_give_attentions_output_another_dtype_or_shape(attention, change):
    fused, single = make_model(**DENSE[attention]), make_model(**DENSE[attention])
    for layer in single.decoder.layers:
        layer.cross_attention.register_forward_hook(lambda *_: None)
    for model in (fused, single):
        model.decoder.layers[0].self_attention.linear_proj.register_forward_hook(
            lambda _, args, result: (BRANCHES[change](result[0]), None)
        )
    assert torch.equal(token_losses(fused, batch(0)), token_losses(single, batch(0)))


@pytest.mark.parametrize("attention", DENSE)
def test_a_patched_residual_add_is_called_around_a_dense_mlp(attention, monkeypatch):
    from megatron.core.fusions import fused_bias_dropout

    model = make_model(**DENSE[attention], bias_dropout_fusion=False)
    add = mock.Mock(wraps=fused_bias_dropout.bias_dropout_add_unfused)
    monkeypatch.setattr(fused_bias_dropout, "bias_dropout_add_unfused", add)
    token_losses(model, batch(0))
    assert add.call_count == 4


def test_a_compiled_layer_gives_the_same_losses():
    model = make_model(**MOE | MLA | dict(num_layers=1, moe_router_fusion=False))
    wanted = token_losses(model, batch(0))
    model.decoder.layers[0].compile(backend="eager")
    assert torch.equal(token_losses(model, batch(0)), wanted)
