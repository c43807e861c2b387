"""The short path through Megatron's `alltoall` dispatcher, beside that dispatcher itself."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import (
    MOE,
    PRECISIONS,
    Trainer,
    assert_same_training,
    batch,
    make_model,
    start_megatron,
    starve_the_last_experts,
    token_losses,
)
from support.ranks import run_ranks

from te_backend.layers.moe import exchange

ON_GPU = torch.cuda.is_available()
ONE_LAYER = dict(MOE, num_layers=1)
SHARED = dict(moe_shared_expert_intermediate_size=32)
SHORT = {
    "shared": dict(SHARED, **PRECISIONS["blockwise"], moe_router_dtype="fp32"),
    "biases": dict(add_bias_linear=True, bias_dropout_fusion=False, **PRECISIONS["delayed"]),
}
LONG = {
    "dropped": dict(moe_expert_capacity_factor=0.6),
    "shared-overlap": dict(SHARED, moe_shared_expert_overlap=True),
}
PARTLY_FROZEN = {"experts alone": ["experts"], "with the router": ["experts", "router"]}


def hooked(model):
    """A hook on the MoE layer sends it through Megatron's dispatcher."""
    model.decoder.layers[0].mlp.register_forward_hook(lambda *_: None)
    return model


def training_only(model, *parts):
    """Nothing before the MoE layer learns, so some of the gradients' exchanges fall away."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in parts))
    return model


def is_short(model):
    from megatron_plugin.modules import all_to_all

    with mock.patch.object(all_to_all, "compute", wraps=all_to_all.compute) as compute:
        token_losses(model, batch(0))
    return compute.called


def reads_of_a_pass(model):
    """The tables that the short path reads back. On a GPU, any other wait in it raises."""
    from megatron_plugin.modules import all_to_all

    def strictly(*args, compute=all_to_all.compute):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return compute(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with (
        mock.patch.object(exchange, "_start_reading", wraps=exchange._start_reading) as read,
        mock.patch.object(all_to_all, "compute", strictly if ON_GPU else all_to_all.compute),
    ):
        token_losses(model, batch(0))
    return read.call_count


def compare(short, long):
    assert_same_training(Trainer(short), Trainer(long), steps=2)
    return is_short(short), is_short(long)


def take_both_ways():
    start_megatron(ep=2)
    from megatron.core.tensor_parallel import mappings
    from megatron.core.transformer.moe import token_dispatcher

    found = {
        name: compare(make_model(**ONE_LAYER | fields), hooked(make_model(**ONE_LAYER | fields)))
        for name, fields in SHORT.items()
    }
    starved = [starve_the_last_experts(make_model(**ONE_LAYER)) for _ in range(2)]
    found["starved"] = compare(starved[0], hooked(starved[1]))
    mixed = hooked(make_model(**ONE_LAYER)) if dist.get_rank() else make_model(**ONE_LAYER)
    found["mixed"] = compare(mixed, hooked(make_model(**ONE_LAYER)))
    for name, parts in PARTLY_FROZEN.items():
        one, other = (training_only(make_model(**ONE_LAYER), *parts) for _ in range(2))
        found[name] = compare(hooked(one) if dist.get_rank() else one, hooked(other))
    found |= {name: is_short(make_model(**ONE_LAYER | fields)) for name, fields in LONG.items()}

    model, unpermute = make_model(**ONE_LAYER), token_dispatcher.unpermute
    before = token_losses(model, batch(0))
    found["reads"] = reads_of_a_pass(model)
    with mock.patch.object(token_dispatcher, "unpermute", lambda *a, **k: 2 * unpermute(*a, **k)):
        found["a patch takes effect"] = not torch.equal(token_losses(model, batch(0)), before)
    with mock.patch.object(mappings._AllToAll, "backward", lambda *_: None):
        found["patched collective"] = is_short(model)
    return found


@pytest.mark.every_release
def test_the_bits_are_those_of_megatrons_dispatcher():
    for rank, found in enumerate(run_ranks(2, take_both_ways)):
        assert found == {
            **dict.fromkeys([*SHORT, "starved"], (True, False)),
            **dict.fromkeys(["mixed", *PARTLY_FROZEN], (rank == 0, False)),
            **dict.fromkeys([*LONG, "patched collective"], False),
            "reads": 1,
            "a patch takes effect": True,
        }
