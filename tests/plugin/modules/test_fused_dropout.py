"""Bias-dropout-add in our kernel: alone, in the fused blocks, and under recompute and TP."""

from unittest import mock

import pytest
import torch
from support.models import (
    FP8,
    FP32,
    LLAMA,
    Trainer,
    batch,
    make_model,
    start_megatron,
    token_losses,
)
from support.numerics import error
from support.ranks import run_ranks
from test_fused_blocks import nodes_of

from te_backend.ops.dropout import Dropout, bias_dropout_add
from te_backend.ops.operand import PLAIN

DROPOUT = dict(hidden_dropout=0.25, bias_dropout_fusion=True)
FULL = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)


def trained(hooked=None, **fields):
    """Losses and gradients. Building a model seeds its dropout, so it must train at once."""
    model = make_model(**DROPOUT | fields)
    for name, module in model.decoder.named_modules():
        if hooked is not None and hooked in name:
            module.register_forward_hook(lambda *_: None)
        if getattr(module, "bias", None) is not None:
            torch.nn.init.constant_(module.bias, 0.1)
    trainer = Trainer(model, microbatches=1)
    return [trainer.train(2), *trainer.main_grads().values()]


@pytest.mark.every_release
@pytest.mark.parametrize(
    "fields", [FP8["delayed"], LLAMA | FP8["blockwise"]], ids=["biases", "no biases"]
)
def test_single_layers_and_recompute_give_the_blocks_bits(megatron, fields):
    expected = trained(**fields)
    for other in (dict(hooked=""), dict(hooked="linear_proj"), FULL):
        assert all(map(torch.equal, trained(**fields, **other), expected))
    nodes = nodes_of(token_losses(make_model(**DROPOUT, **fields), batch(0)))
    assert nodes.count("_LinearDropoutAddBackward") == 2 and "BiasDropoutAddBackward" not in nodes


def test_it_matches_megatrons_own_code_with_the_same_masks(megatron):
    from megatron.core.fusions import fused_bias_dropout

    def with_our_mask(x, p, **_):
        ones = torch.ones_like(x).flatten(0, 1)
        mask = bias_dropout_add(ones, None, None, Dropout.draw(p, x.device), PLAIN).plain != 0
        return x * mask.view(x.shape) / (1 - p)

    ours = trained(**FP32)
    with mock.patch.object(fused_bias_dropout, "torch") as its_torch:
        its_torch.nn.functional.dropout = with_our_mask
        theirs = trained(**FP32, bias_dropout_fusion=False)
    assert all(error(one, other) < 1e-4 for one, other in zip(ours, theirs, strict=True))


def seeds_of(**fields):
    seeds, draw = [], Dropout.draw

    def noted(*args):
        dropout = draw(*args)
        seeds.append(int(dropout.seed))
        return dropout

    with mock.patch.object(Dropout, "draw", noted):
        fused = trained(**fields)
    assert all(map(torch.equal, fused, trained(hooked="", **fields)))
    return seeds


def seeds_on_two_ranks():
    start_megatron(tp=2)
    return {splits: seeds_of(sequence_parallel=splits, num_layers=1) for splits in (False, True)}


def test_tensor_parallel_ranks_share_a_mask_only_for_the_same_tokens():
    first, second = run_ranks(2, seeds_on_two_ranks)
    assert first[False] == second[False] and len({*first[False]}) == 4
    assert len({*first[True], *second[True]}) == 8
