import pytest
import torch
import torch.nn.functional as F
from support.numerics import DTYPES, FP8_BACKWARD, RECIPES, ROUNDING, error, with_grads

from te_backend.layers.core import LinearCore
from te_backend.layers.dense.loss import cross_entropy, linear_cross_entropy


def exact_loss(logits, labels):
    return F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [5, 767, 50304])
def test_cross_entropy_matches_fp64(device, dtype, classes):
    logits = (4 * torch.randn(9, 3, classes, device=device) + 100).to(dtype)
    logits[1, :, 2] = -torch.inf
    labels = torch.randint(3, classes, (9, 3), device=device)
    labels[0] = torch.tensor([-100, 0, classes - 1])
    expected, (expected_grad,), grad = with_grads(
        lambda x: exact_loss(x, labels), [logits.double()]
    )
    loss, (logit_grad,), _ = with_grads(lambda x: cross_entropy(x, labels), [logits], grad)
    assert loss.dtype == torch.float32 and error(loss, expected) < 1e-5
    assert error(logit_grad, expected_grad) < ROUNDING[dtype] + 1e-5


def test_a_bad_label_or_logit_shows_in_the_loss(device):
    logits = torch.randn(3, 16, device=device)
    logits[1, 7] = torch.nan
    loss = cross_entropy(logits, torch.tensor([16, 0, 0], device=device))
    assert loss.isfinite().tolist() == [False, False, True]
    with pytest.raises(ValueError, match="one for each token"):
        cross_entropy(logits, torch.zeros(4, dtype=torch.long, device=device))
    with pytest.raises(TypeError, match="int64"):
        cross_entropy(logits, torch.zeros(3, device=device))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("chunk", [None, 48])
def test_head_and_loss_in_one(device, recipe, chunk):
    x, weight = torch.randn(50, 2, 72, device=device), torch.randn(300, 72, device=device) / 16
    inputs, labels = [x.bfloat16(), weight.bfloat16()], torch.randint(300, (50, 2), device=device)
    core = LinearCore(RECIPES.get(recipe), x.device)
    kept = []

    def head(x, weight):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            return linear_cross_entropy(core, True, x, weight, labels, None, chunk)

    loss, grads, grad = with_grads(head, inputs)
    expected, expected_grads, _ = with_grads(
        lambda x, weight: exact_loss(x @ weight.t(), labels), [t.double() for t in inputs], grad
    )
    assert error(loss, expected) < (5e-3 if recipe else 5e-4)
    for found, exact in zip(grads, expected_grads, strict=True):
        assert error(found, exact) < (FP8_BACKWARD if recipe else 6e-3)
    assert any(t.shape == (100, 300) for t in kept) == (chunk is None)
