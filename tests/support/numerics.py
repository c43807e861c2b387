import torch

from te_backend import BlockwiseScaling, DelayedScaling, TensorwiseScaling
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# The relative error of a result that is rounded once, with room for FP32 arithmetic before that.
ROUNDING = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 3e-6}
# E4M3 rounds with a relative error near 2.7% and E5M2 near 5.3%. A product has two of them.
FP8_FORWARD, FP8_BACKWARD = 0.045, 0.07
RECIPES = {
    "delayed": DelayedScaling(history_length=4),
    "tensorwise": TensorwiseScaling(),
    "blockwise": BlockwiseScaling(),
}
SCALINGS = {
    "e4m3": Scaling(E4M3),
    "e5m2": Scaling(E5M2),
    "1x128": Scaling(E4M3, Granularity.ROW_BLOCK),
}


def error(actual, expected):
    """The relative L2 error. NaN fails every comparison."""
    assert actual.shape == expected.shape
    actual, expected = (x.detach().double().cpu() for x in (actual, expected))
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def all_forms(scaling):
    return Request(plain=True, rowwise=True, transposed=True, column_sums=True, scaling=scaling)


def bytes_of(matrix):
    return matrix.data.view(torch.uint8).cpu()


def assert_same_fp8(actual, expected):
    assert actual.layout == expected.layout
    assert torch.equal(bytes_of(actual), bytes_of(expected))
    assert torch.equal(actual.scale_inv.cpu(), expected.scale_inv.cpu())


def assert_same_operand(actual, expected, groups=None):
    """Bit for bit, NaN included. Of grouped forms, only the groups' own tiles are compared."""
    from te_backend.ops.moe.grouped_gemm import cut

    def same(a, b):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)

    assert [form is None for form in actual[:4]] == [form is None for form in expected[:4]]
    if actual.plain is not None:
        same(actual.plain, expected.plain)
    if actual.column_sums is not None:
        used = (
            sum(-((part.start - part.stop) // 128) for part in groups.parts()) if groups else None
        )
        same(actual.column_sums[:used], expected.column_sums[:used])
    for transposed in (False, True):
        forms = actual[1 + transposed], expected[1 + transposed]
        if forms[0] is not None and groups is None:
            assert_same_fp8(*forms)
        elif forms[0] is not None:
            width = forms[0].layout[not transposed]
            for part in groups.parts():
                assert_same_fp8(*(cut(form, part, width, transposed) for form in forms))


def assert_cast_of_its_plain_form(operand, scaling):
    """A producer's FP8 forms are what the reference cast makes of its plain result."""
    from te_backend.ops.cast import cast

    expected = cast(operand.plain.cpu(), all_forms(scaling))
    assert_same_fp8(operand.rowwise, expected.rowwise)
    assert_same_fp8(operand.transposed, expected.transposed)
    assert error(operand.column_sums.sum(0), operand.plain.double().sum(0)) < 1e-5


def with_grads(function, inputs, grad=None):
    """The output and the gradients of all inputs, for the output gradient that is returned too."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    grad = torch.randn_like(output) if grad is None else grad.to(output)
    return output, torch.autograd.grad(output, inputs, grad), grad
