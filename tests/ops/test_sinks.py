"""The passes that sinks add to attention, against FP64."""

import pytest
import torch
from support.numerics import error

from te_backend.ops.sinks import dot_heads, scale_heads

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(33, 2, 3, 64), (5, 1, 7, 192), (3, 1, 1, 13), (1, 1, 1, 1), (0, 1, 4, 64)]


def heads(shape, dtype, device, offset):
    """An `offset` of one element misaligns them."""
    return torch.randn(offset + torch.Size(shape).numel()).to(device, dtype)[offset:].view(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1])
def test_scaling_rounds_once(device, dtype, offset):
    for shape in SHAPES:
        whole = heads(shape, dtype, device, offset)
        for output in (whole, whole.transpose(0, 2)):
            factors = torch.rand(output.shape[2::-1], device=device).permute(2, 1, 0)
            wanted = (output.double() * factors[..., None]).float().to(dtype)
            scale_heads(output, factors)
            assert torch.equal(output, wanted), shape


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1])
def test_dot_products_ignore_the_gradient_of_padding(device, dtype, offset):
    for shape in SHAPES[:-1]:
        grad, output = (heads(shape, dtype, device, offset) for _ in range(2))
        output[1::2] = 0
        wanted = (grad.double() * output).sum(-1)
        grad[1::2] = torch.nan
        found = dot_heads(grad, output)
        assert found.dtype == torch.float32 and error(found, wanted) < 1e-6, shape
    assert dot_heads(*[heads(SHAPES[-1], dtype, device, 0)] * 2).shape == SHAPES[-1][:-1]


def test_tensors_that_do_not_fit_are_refused(device):
    output = heads(SHAPES[0], torch.bfloat16, device, 0)
    with pytest.raises(ValueError, match="factors has shape"):
        scale_heads(output, torch.ones(33, 2, 4, device=device))
    with pytest.raises(TypeError, match=r"gradient is torch\.float32"):
        dot_heads(output.float(), output)
