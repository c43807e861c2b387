import pytest
import torch
import torch.nn.functional as F
from support.numerics import (
    DTYPES,
    ROUNDING,
    SCALINGS,
    all_forms,
    assert_cast_of_its_plain_form,
    assert_same_fp8,
    error,
    with_grads,
)

from te_backend.ops.norm import Norm, norm_backward, norm_forward, norm_rebuild
from te_backend.ops.operand import PLAIN, Request


def make_norm(cols, centered, zero_centered=False, **where):
    bias = torch.randn(cols, **where) if centered else None
    return Norm(torch.randn(cols, **where), bias, 1e-5, zero_centered)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("shape", [(7, 767), (1500, 128), (300, 4096), (5, 12288), (3, 20001)])
def test_matches_fp64(device, dtype, centered, shape):
    where = dict(device=device, dtype=dtype)
    norm = make_norm(shape[1], centered, zero_centered=shape[0] % 2 == 1, **where)
    x, addend, grad, residual = torch.randn(4, *shape, **where).unbind()
    output, kept = norm_forward(x + 1, norm, PLAIN, addend)
    assert torch.equal(kept.x, x + 1 + addend)

    def exact(x, weight, *bias):
        normalize = F.layer_norm if centered else F.rms_norm
        return normalize(x, shape[1:], weight + norm.zero_centered, *bias, eps=1e-5)

    inputs = [t.double() for t in (kept.x, norm.weight, norm.bias) if t is not None]
    expected, expected_grads, _ = with_grads(exact, inputs, grad)
    assert error(output.plain, expected) < ROUNDING[dtype]
    grad_input, *sums = norm_backward(grad, kept, norm)
    assert error(grad_input, expected_grads[0]) < ROUNDING[dtype]
    for partial, exact_sum in zip(sums, expected_grads[1:], strict=False):
        assert error(partial.sum(0), exact_sum) < 1e-5
    assert torch.equal(norm_backward(grad, kept, norm, residual)[0], grad_input + residual)


@pytest.mark.parametrize("scaling", [*SCALINGS, "delayed"])
@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("shape", [(7, 767), (130, 712), (256, 1024)])
def test_writes_and_rebuilds_the_cast_of_its_output(device, scaling, centered, shape):
    where = dict(device=device, dtype=torch.bfloat16)
    norm, x = make_norm(shape[1], centered, True, **where), torch.randn(shape, **where)
    amax = norm_forward(x, norm, PLAIN)[0].plain.abs().max().float().view(1)
    recorded = torch.zeros_like(amax)
    delayed = SCALINGS["e4m3"]._replace(measure=False, expected=amax, record=recorded)
    used = SCALINGS.get(scaling, delayed)

    everything, _ = norm_forward(x, norm, all_forms(used))
    assert_cast_of_its_plain_form(everything, SCALINGS.get(scaling, SCALINGS["e4m3"]))
    recorded.zero_()
    first, kept = norm_forward(x, norm, Request(rowwise=True, scaling=used))
    rebuilt = norm_rebuild(kept, norm, Request(transposed=True, scaling=first.scaling))
    assert_same_fp8(first.rowwise, everything.rowwise)
    assert_same_fp8(rebuilt.transposed, everything.transposed)
    assert recorded == (amax if scaling == "delayed" else 0)
