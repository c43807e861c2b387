"""A buffer of sequence lengths that is refilled in a way which leaves no trace."""

import functools
from unittest import mock

import pytest
import torch
from support.attention import exact_by_sequence, packed, sums
from support.models import DEVICE, FP32, LLAMA, SEQUENCE, batch, make_model
from support.numerics import error, with_grads
from torch.utils.checkpoint import checkpoint

from te_backend import Attention, Packing
from te_backend.attention.packing import PackingSnapshot

FIRST, SECOND = [12, 20], [25, 7]
SHARP = dict(LLAMA, **FP32, init_method_std=0.15)
FULL = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
REFILLS = {
    "copy_": lambda buffer, new: buffer.copy_(new),
    "data.copy_": lambda buffer, new: buffer.data.copy_(new),
    "data": lambda buffer, new: setattr(buffer, "data", new),
}


def qkv(device):
    return [torch.randn(SEQUENCE, 1, 2, 16, device=device) for _ in range(3)]


def reference(lengths):
    sequences = packed(lengths, lengths, "cpu")[1]
    return lambda *inputs: exact_by_sequence(*inputs, sequences, sequences)


def params_of(lengths):
    from megatron.core.packed_seq_params import PackedSeqParams

    return PackedSeqParams("thd", lengths, lengths, None, None, SEQUENCE, SEQUENCE)


@pytest.mark.parametrize("refill", REFILLS)
def test_a_packing_gives_the_next_call_the_new_lengths_and_backward_the_old(device, refill):
    buffer, inputs = sums(FIRST, device), qkv(device)
    layer = functools.partial(Attention(), packing=Packing(buffer))

    def refilled_before_backward(*tensors):
        output = layer(*tensors)
        REFILLS[refill](buffer, sums(SECOND, device))
        return output

    for lengths in (FIRST, SECOND):
        output, grads, grad = with_grads(refilled_before_backward, inputs)
        wanted, wanted_grads, _ = with_grads(reference(lengths), [x.double() for x in inputs], grad)
        assert all(e < 1e-5 for e in map(error, (output, *grads), (wanted, *wanted_grads)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_users_checkpoint_refuses_lengths_that_changed_under_it(reentrant):
    buffer, inputs = sums(FIRST, "cpu"), [x.requires_grad_() for x in qkv("cpu")]
    layer = functools.partial(Attention(), packing=Packing(buffer))

    def run(lengths):
        buffer.numpy()[:] = sums(lengths, "cpu").numpy()
        return checkpoint(layer, *inputs, use_reentrant=reentrant).square().sum()

    for lengths in (FIRST, SECOND):  # Refills between whole passes are sound.
        inputs[0].grad = None
        run(lengths).backward()
        [wanted] = torch.autograd.grad(reference(lengths)(*inputs).square().sum(), inputs[0])
        assert error(inputs[0].grad, wanted) < 1e-5
    first, second = run(FIRST), run(SECOND)
    second.backward()
    with pytest.raises(ValueError, match="refilled between a forward pass and its recompute"):
        first.backward()


@pytest.mark.parametrize("part", ["", "self_attention"])
def test_a_layer_outside_its_block_reads_them_anew(megatron, part):
    model, params = make_model(**SHARP), params_of(sums(FIRST, DEVICE))
    run = functools.partial(
        model.decoder.layers[0].get_submodule(part),
        torch.randn(SEQUENCE, 1, 64, device=DEVICE),
        attention_mask=None,
        rotary_pos_emb=model.rotary_pos_emb(SEQUENCE),
    )
    first = run(packed_seq_params=params)[0]
    params.cu_seqlens_q.data.copy_(sums(SECOND, DEVICE))
    second = run(packed_seq_params=params)[0]
    assert torch.equal(second, run(packed_seq_params=params_of(sums(SECOND, DEVICE)))[0])
    assert error(second, first) > 0.01


@pytest.mark.parametrize(
    "fields",
    [{}, FULL, dict(recompute_granularity="selective"), dict(FULL, mtp_num_layers=1)],
    ids=["plain", "full", "core_attn", "mtp"],
)
def test_a_model_goes_backward_on_the_lengths_of_its_forward_pass(megatron, fields):
    model, tokens = make_model(**SHARP, **fields), batch(0, rows=1)
    positions = torch.arange(SEQUENCE, device=DEVICE)[None]

    def grad(later):
        params = params_of(sums(FIRST, DEVICE))
        model.zero_grad()
        keywords = dict(labels=tokens[:, 1:], packed_seq_params=params)
        loss = model(tokens[:, :-1], positions, None, **keywords).mean()
        params.cu_seqlens_q.data.copy_(sums(later, DEVICE))
        loss.backward()
        return model.embedding.word_embeddings.weight.grad.clone()

    assert torch.equal(grad(SECOND), grad(FIRST))


def test_a_blocks_layers_share_what_follows_from_the_lengths(megatron):
    def derivations(layers):
        model, real = make_model(**SHARP, **FULL, num_layers=layers), PackingSnapshot._checked
        with mock.patch.object(PackingSnapshot, "_checked", autospec=True, side_effect=real) as spy:
            params = params_of(sums(FIRST, DEVICE))
            model(batch(0, rows=1)[:, :-1], None, None, packed_seq_params=params).sum().backward()
        return spy.call_count

    assert derivations(3) == derivations(1) > 0
