"""Turns a model's linear layers and norms into plain torch, as a reference for the rest of it."""

from functools import partial

import torch
import torch.nn.functional as F

from support.models import FP32, Trainer, make_model
from support.numerics import error


def _norm(x, weight, bias, eps):
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def _through_fp8(x, dtype):
    scale = torch.finfo(dtype).max / x.float().abs().max()
    return (x.float() * scale).to(dtype).float() / scale


class _RoundedProduct(torch.autograd.Function):
    """`x @ weight.T` with a scale for each tensor: E4M3 forward, and E5M2 for the gradient."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = [_through_fp8(operand, torch.float8_e4m3fn) for operand in (x, weight)]
        return F.linear(*ctx.operands).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.operands, _through_fp8(grad, torch.float8_e5m2)
        return grad @ weight, grad.flatten(0, -2).t() @ x.flatten(0, -2)


def _linear(layer, rounds, x):
    if hasattr(layer, "layer_norm_weight"):
        x = _norm(x, layer.layer_norm_weight, layer.layer_norm_bias, layer.eps)
    if rounds:
        assert layer.bias is None
        return _RoundedProduct.apply(x, layer.weight), None
    if layer.skip_bias_add:
        return F.linear(x, layer.weight), layer.bias
    return F.linear(x, layer.weight, layer.bias), None


def in_plain_torch(model, rounds_through_fp8=False):
    """On one rank. Its experts must not be grouped."""
    from megatron_plugin.modules.linear import MegatronLinear
    from megatron_plugin.modules.norm import PlainNorm

    for module in model.modules():
        if isinstance(module, MegatronLinear):
            module.forward = partial(_linear, module, rounds_through_fp8)
        elif isinstance(module, PlainNorm):
            module.forward = partial(_norm, weight=module.weight, bias=module.bias, eps=module.eps)
    return model


def assert_trains_alike(ours, reference, bound=1e-4):
    """In the losses and in every gradient of the second step. Their parameters pair up in order."""
    with torch.no_grad():
        for own, other in zip(ours.parameters(), reference.parameters(), strict=True):
            own.copy_(other)
    trainers = Trainer(ours), Trainer(reference)
    assert error(*(trainer.train(2) for trainer in trainers)) < bound
    found, expected = (trainer.main_grads() for trainer in trainers)
    for (name, grad), wanted in zip(found.items(), expected.values(), strict=True):
        assert wanted.any() and error(grad, wanted) < 10 * bound, name


def assert_trains_as_plain_torch(**fields):
    fields = dict(FP32, init_method_std=0.1, moe_grouped_gemm=False) | fields
    assert_trains_alike(make_model(**fields), in_plain_torch(make_model(**fields)))
