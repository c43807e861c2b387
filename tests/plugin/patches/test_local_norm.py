"""Megatron's local specs with the settings for which they would need Apex's norm."""

import pytest
import torch
from support.models import FP32, GPT, LLAMA, STOCK, Trainer, local_spec, make_config, make_model
from support.numerics import error

pytestmark = [pytest.mark.usefixtures("megatron"), pytest.mark.every_release]


def local_norm(**fields):
    from megatron.core.models.backends import LocalSpecProvider

    return LocalSpecProvider().layer_norm(rms_norm=True)(make_config(**fields), 64, 0.5)


@pytest.mark.parametrize("setting", ["persist_layer_norm", "layernorm_zero_centered_gamma"])
@pytest.mark.parametrize("fields", [GPT, LLAMA], ids=["gpt", "llama"])
def test_a_local_spec_computes_what_it_does_on_torchs_norms(fields, setting):
    fields = fields | FP32 | STOCK
    asked_for = {"transformer_impl": "transformer_engine", setting: True}
    ours, theirs = (Trainer(make_model(local_spec, **x), 1) for x in (fields | asked_for, fields))
    assert error(ours.gradients(), theirs.gradients()) < 1e-6
    expected = theirs.main_grads()
    for name, grad in ours.main_grads().items():
        assert error(grad, expected[name]) < 1e-4, name


def test_its_gradients_are_summed_under_sequence_parallelism():
    norm = local_norm(tensor_model_parallel_size=2, sequence_parallel=True)
    assert norm.weight.sequence_parallel and norm.bias.sequence_parallel
    assert norm.eps == 0.5
    assert list(norm.state_dict()) == list(local_norm().state_dict())


def test_torchs_norm_stays_where_it_serves_or_the_backend_is_not_chosen():
    assert type(local_norm()) is torch.nn.LayerNorm
    with pytest.raises(AssertionError, match="persist_layer_norm"):
        local_norm(**STOCK, persist_layer_norm=True)
    with pytest.raises(AssertionError, match="by torch LayerNorm"):
        local_norm(persist_layer_norm=True, memory_efficient_layer_norm=True)
