"""The gradients of the router's linear layer, from BF16 pieces of FP32 numbers."""

import pytest
import torch
from support.groups import poison_free_memory
from support.numerics import error

from te_backend.ops.moe.gating import gating_input_grad, gating_weight_grad, split_floats


@pytest.mark.parametrize("shape", [(0, 4), (1, 1), (77, 5), (300, 256)])
def test_the_pieces_add_up_exactly(device, shape):
    values = torch.randn(shape) * 2.0 ** torch.randint(-80, 120, shape)
    values[:1, :1] = torch.finfo(torch.float32).max
    poison_free_memory(device)
    pieces = split_floats(values.to(device)).cpu()
    assert torch.equal(pieces.double().view(shape[0], 3, shape[1]).sum(1), values.double())
    assert torch.equal(pieces, split_floats(values))


def test_what_is_not_finite_stays_so(device):
    values = torch.tensor([[torch.inf, -torch.inf, torch.nan, 1]], device=device)
    total = split_floats(values).float().view(3, 4).sum(0)
    assert total.isfinite().tolist() == [False, False, False, True]


def test_only_fp32_is_split(device):
    with pytest.raises(TypeError, match="float32 is needed"):
        split_floats(torch.ones(2, 2, device=device).bfloat16())


@pytest.mark.parametrize(
    ("tokens", "experts", "features"), [(0, 4, 8), (1, 1, 8), (77, 5, 133), (8195, 16, 64)]
)
def test_the_gradients_are_rounded_once(device, tokens, experts, features):
    grad = torch.randn(tokens, experts, device=device)
    x, weight = (torch.randn(n, features, device=device).bfloat16() for n in (tokens, experts))
    pieces = split_floats(grad)
    for found, exact in (
        (gating_input_grad(pieces, weight), grad.double() @ weight.double()),
        (gating_weight_grad(pieces, x), grad.double().t() @ x.double()),
    ):
        # From a gradient that was rounded to BF16, this error is above 2e-3.
        assert found.dtype == torch.bfloat16 and error(found, exact.bfloat16()) < 5e-4
