"""Writes data/torch.npz. Run it on the CPU, with a Python that has te-backend and torch."""

from pathlib import Path

import numpy as np
import te_backend
import torch
from te_backend.ops.cast import cast
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, E5M2, Granularity

from reference import SAMPLE, SHAPE, stored_operands

RECIPES = {
    "tensorwise": te_backend.TensorwiseScaling(),
    "blockwise": te_backend.BlockwiseScaling(),
    "max": te_backend.DelayedScaling(history_length=2, margin=1),
    "most_recent": te_backend.DelayedScaling(history_length=2, algorithm="most_recent"),
}


def casts():
    x = torch.from_numpy(stored_operands()[0])
    for name, dtype in (("e4m3", E4M3), ("e5m2", E5M2)):
        for granularity in Granularity:
            request = Request(rowwise=True, transposed=True, scaling=Scaling(dtype, granularity))
            for form in ("rowwise", "transposed"):
                matrix, key = getattr(cast(x, request), form), f"{name}.{granularity.name}.{form}"
                yield f"{key}.scale_inv", matrix.scale_inv
                # The other transposes hold the same bytes as the rows do.
                if form == "rowwise" or granularity is Granularity.ROW_BLOCK:
                    yield f"{key}.bytes", matrix.data.view(torch.uint8)


def layers():
    for name, recipe in RECIPES.items():
        layer = te_backend.Linear(*SHAPE[1:], bias=False, recipe=recipe, device="cpu")
        for step in range(5 if isinstance(recipe, te_backend.DelayedScaling) else 1):
            x, weight, grad = map(torch.from_numpy, stored_operands(step))
            layer.weight.data.copy_(weight.t())
            te_backend.begin_step(layer)
            output = layer(x.requires_grad_())
            grad_input, grad_weight = torch.autograd.grad(output, (x, layer.weight), grad)
            for index, result in enumerate((output.detach(), grad_input, grad_weight.t())):
                yield f"{name}.{step}.{index}", result[SAMPLE]


if __name__ == "__main__":
    arrays = {key: tensor.numpy() for key, tensor in (*casts(), *layers())}
    np.savez_compressed(Path(__file__).parent / "data" / "torch.npz", **arrays)
