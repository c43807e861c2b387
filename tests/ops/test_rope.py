import pytest
import torch
from support.numerics import (
    DTYPES,
    ROUNDING,
    SCALINGS,
    all_forms,
    assert_cast_of_its_plain_form,
    error,
    with_grads,
)

from te_backend.layers.dense.functions import RopeFunction
from te_backend.ops.operand import PLAIN
from te_backend.ops.rope import Rotation, gather_heads


def make_rotation(positions, features, interleaved, device):
    """Starts far out, where a sine needs a careful range reduction."""
    pairs = torch.outer(torch.arange(positions) + 120_000.0, 1e-4 ** torch.rand(features // 2))
    angles = pairs.repeat_interleave(2, 1) if interleaved else pairs.repeat(1, 2)
    return Rotation(angles.view(positions, 1, 1, features).to(device), interleaved, 1.2)


def rotate(x, rotation):
    """Each pair as a complex number, times exp(i angle)."""
    half = rotation.angles.shape[-1] // 2
    index = torch.arange(half)
    real, imaginary = (2 * index, 2 * index + 1) if rotation.interleaved else (index, index + half)
    turn = (1j * rotation.angles[: len(x), ..., real].double()).exp()
    turned = torch.complex(x[..., real], x[..., imaginary]) * turn * rotation.magnitude
    output = x.clone()
    output[..., real], output[..., imaginary] = turned.real, turned.imag
    return output


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "features"), [(128, 128), (64, 32), (24, 24), (11, 6)])
def test_matches_complex_multiplication(device, dtype, interleaved, width, features):
    rotation = make_rotation(80, features, interleaved, device)
    x = torch.randn(3, 70, 5, 2 * width, device=device, dtype=dtype).transpose(0, 1)[..., :width]
    output, (grad_input,), grad = with_grads(lambda x: RopeFunction.apply(rotation, x), [x])
    expected, (expected_grad,), _ = with_grads(lambda x: rotate(x, rotation), [x.double()], grad)
    assert error(output, expected) < ROUNDING[dtype]
    assert error(grad_input, expected_grad) < ROUNDING[dtype]


@pytest.mark.parametrize(("queries", "width"), [(1, 64), (4, 32), (3, 10)])
@pytest.mark.parametrize("rotates", [False, True])
def test_unpacks_and_packs_qkv(device, queries, width, rotates):
    rotation = make_rotation(70, width, False, device) if rotates else None
    packed = torch.randn(70, 2, 3, queries + 2, width, device=device)

    def unpack(packed):
        q, k, v = (part.flatten(2, 3) for part in packed.split((queries, 1, 1), 3))
        q, k = (rotate(x, rotation) if rotates else x for x in (q, k))
        return torch.cat([q, k, v], dim=2)

    expected, (expected_grad,), grad = with_grads(unpack, [packed.double()])
    unpacked = gather_heads(packed.split((queries, 1, 1), 3), rotation, PLAIN).plain
    assert error(unpacked.view(expected.shape), expected) < ROUNDING[torch.float32]

    parts = [part.unflatten(2, (3, -1)) for part in grad.float().split((3 * queries, 3, 3), 2)]
    for scaling in SCALINGS.values():
        made = gather_heads(parts, rotation, all_forms(scaling), inverse=True, grouped=True)
        assert error(made.plain.view(packed.shape), expected_grad) < ROUNDING[torch.float32]
        assert_cast_of_its_plain_form(made, scaling)


def test_too_few_angles_are_refused(device):
    x = torch.randn(9, 1, 2, 16, device=device)
    with pytest.raises(ValueError, match="at least 9 positions"):
        RopeFunction.apply(make_rotation(8, 16, False, device), x)
