"""Reads statistics logs, and works out in FP64 what they should hold, from torch's own hooks."""

import json
import math
from collections import defaultdict

import torch

import te_backend

FORMATS = {False: torch.float8_e4m3fn, True: torch.float8_e5m2}


def records(folder):
    lines = [line for path in sorted(folder.glob("*.jsonl")) for line in path.open()]
    return [record for record in map(json.loads, lines) if "step" in record]


def logged(folder, step):
    """By layer, tensor and statistic."""
    return {
        (record["layer"], tensor, name): value
        for record in records(folder)
        if record["step"] == step
        for tensor, values in record.items()
        if isinstance(values, dict)
        for name, value in values.items()
    }


def capture(model):
    """Fills what it returns with each linear layer's tensors on this rank, as they pass."""
    seen = defaultdict(list)

    def keep(name, tensor, x):
        seen[name, tensor].append(x.detach().reshape(-1, x.shape[-1]).to("cpu", copy=True))

    def watch(name, layer):
        before = []

        def forward(_, inputs, outputs):
            x, y = inputs[0], outputs[0]
            if not seen[name, "weight"]:
                keep(name, "weight", layer.weight)
            if isinstance(layer, te_backend.NormLinear):
                norm = te_backend.RMSNorm(x.shape[-1], eps=layer.eps).to(x)
                norm.weight = layer.layer_norm_weight
                x = norm(x)
            else:
                x.register_hook(lambda grad: keep(name, "dgrad", grad))
            keep(name, "activation", x)
            keep(name, "output", y)
            y.register_hook(backward)
            # A hook on the weight itself would send its gradient through autograd, in BF16.
            y.grad_fn.register_hook(
                lambda *_: keep(name, "wgrad", layer.weight.main_grad - before[0])
            )

        def backward(grad):
            keep(name, "gradient", grad)
            before[:] = [layer.weight.main_grad.double()]

        layer.register_forward_hook(forward)

    for block in model.decoder.layers:
        for name, layer in block.named_modules(prefix=f"decoder.layers.{block.layer_number - 1}"):
            if isinstance(layer, te_backend.Linear):
                watch(name, layer)
    return seen


def without_copies(parts):
    return [x for i, x in enumerate(parts) if not any(torch.equal(x, y) for y in parts[:i])]


def plain_statistics(parts, both_orientations):
    x = torch.cat([part.double().flatten() for part in parts])
    strips = [strip for part in parts for strip in part.double().abs().split(24, 1)]
    if both_orientations:
        strips += [strip for part in parts for strip in part.double().abs().t().split(24, 1)]
    ranges = [s.amax(1) / s.where(s > 0, math.inf).amin(1) for s in strips]
    block_range = "max_blockwise_dynamic_range_block_size_24_dims_1"
    return {
        "min": x.min(),
        "max": x.max(),
        "mean": x.mean(),
        "std": x.std(correction=0),
        "l1_norm": x.abs().sum(),
        "l2_norm": x.norm(),
        "amax": x.abs().max(),
        "dynamic_range": (x.abs().max() / x[x != 0].abs().min()).log2(),
        "non_finite": (~x.isfinite()).sum(),
        block_range + "_max_over_orientations" * both_orientations: torch.cat(ranges).max().log2(),
    }


def block_amax(x, height):
    amax = torch.empty_like(x, dtype=torch.float32)
    for i in range(0, len(x), height):
        for j in range(0, x.shape[1], 128):
            amax[i : i + height, j : j + 128] = x[i : i + height, j : j + 128].abs().max()
    return amax


def quantized_statistics(parts, amaxes, dtype, powers_of_two=False):
    """`amaxes` has, for each part, the amax that sets each element's scale."""
    limit, found = torch.finfo(dtype).max, []
    for x, amax in zip(parts, amaxes, strict=True):
        scale = (limit / amax.double()).float().expand(x.shape)
        scale = scale.double().log2().floor().exp2().float() if powers_of_two else scale
        stored = (x.float() * scale).clamp(-limit, limit).to(dtype)
        found.append(torch.stack([x.double(), stored.double(), scale.double()]).flatten(1))
    x, stored, scale = torch.cat(found, 1)
    errors = stored / scale - x
    return {
        "underflows%": 100 * ((x != 0) & (stored == 0)).double().mean(),
        "overflows%": 100 * (x.abs() * scale > limit * 1.00001).double().mean(),
        "relative_error%": 100 * (errors / x)[x != 0].abs().mean(),
        "mse": errors.square().mean(),
        "scale_inv_min": 1 / scale.max(),
        "scale_inv_max": 1 / scale.min(),
    }
