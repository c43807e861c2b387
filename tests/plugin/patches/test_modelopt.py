"""Megatron's specs for ModelOpt, against its local spec and ours."""

import pytest
import torch
from support.models import (
    FP8,
    FP32,
    GPT,
    LLAMA,
    MLA,
    STOCK,
    Trainer,
    assert_same_training,
    load,
    local_spec,
    make_model,
    save,
)
from support.numerics import error
from support.releases import has_module

pytestmark = pytest.mark.usefixtures("megatron")

EXPERTS = dict(LLAMA, num_moe_experts=2, moe_grouped_gemm=False, qk_layernorm=True)


def gpt_spec(**keywords):
    from megatron.core.post_training.modelopt.gpt.model_specs import get_gpt_modelopt_spec

    return lambda config: get_gpt_modelopt_spec(config, **keywords)


def hybrid_spec(**keywords):
    if has_module("core.post_training.modelopt.hybrid"):
        from megatron.core.post_training.modelopt.hybrid import model_specs
    else:
        from megatron.core.post_training.modelopt.mamba import model_specs
    return model_specs.get_mamba_stack_modelopt_spec(**keywords)


def perturbed(model):
    """Norms and biases begin as constants, which would hide a mix-up."""
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("fields", [GPT, EXPERTS], ids=["gpt", "experts"])
def test_it_computes_what_the_local_spec_does(fields):
    fields = fields | FP32 | dict(apply_rope_fusion=False)
    model = perturbed(make_model(gpt_spec(), **fields))
    reference = make_model(local_spec, **fields | STOCK)
    for name, parameter in reference.named_parameters():
        parameter.data.copy_(model.get_parameter(name))
    ours, theirs = Trainer(model, 1), Trainer(reference, 1)
    assert error(ours.gradients(), theirs.gradients()) < 1e-6
    expected = theirs.main_grads()
    for name, grad in ours.main_grads().items():
        assert error(grad, expected[name]) < 1e-4, name


@pytest.mark.every_release
@pytest.mark.parametrize(
    ("pattern", "fields"), [(None, GPT), (None, MLA), ("*-", GPT)], ids=["gpt", "mla", "hybrid"]
)
def test_our_checkpoint_loads_with_remap_te_layernorm(pattern, fields, tmp_path):
    fields = dict(fields, **FP32, pattern=pattern)
    source = save(perturbed(make_model(**fields)), tmp_path)
    spec = (hybrid_spec if pattern else gpt_spec)(remap_te_layernorm=True)
    model = load(make_model(spec, **fields), tmp_path)
    assert error(Trainer(model, 1).train(2), Trainer(source, 1).train(2)) < 1e-5


@pytest.mark.parametrize("pattern", [None, "*-"], ids=["gpt", "hybrid"])
def test_its_own_checkpoint_has_its_own_names_and_loads(pattern, tmp_path):
    spec, fields = (hybrid_spec if pattern else gpt_spec)(), dict(LLAMA, pattern=pattern)
    source = save(perturbed(make_model(spec, **fields)), tmp_path)
    keys = [shard.key for name, shard in source.sharded_state_dict().items() if "layernorm" in name]
    assert keys and all(key.endswith("norm.weight") for key in keys)
    model = load(make_model(spec, **fields), tmp_path)
    assert_same_training(Trainer(model, 1), Trainer(source, 1), steps=2)


def test_fp8_is_refused_since_its_linear_layers_are_local():
    with pytest.raises(ValueError, match="fp8 is set, but these are Megatron's local layers"):
        make_model(gpt_spec(), **FP8["tensorwise"])
