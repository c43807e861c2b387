"""What `state_dict()` gave in format version 1 loads whole, and under the same names."""

from pathlib import Path

import pytest
import torch
from support.numerics import error

import te_backend

# Never write this file again: it stands for what users have stored.
VERSION_1 = Path(__file__).parents[1] / "data" / "layers-v1.pt"
DELAYED = dict(recipe=te_backend.DelayedScaling(history_length=3))
LAYERS = {
    "Linear": ((16, 8), DELAYED),
    "ColumnParallelLinear": ((16, 8), DELAYED),
    "RowParallelLinear": ((16, 8), DELAYED),
    "NormLinear": ((16, 8), DELAYED),
    "GroupedLinear": ((2, 16, 8), DELAYED),
    "GroupedMLP": ((2, 16, 8, True), DELAYED),
    "LayerNorm": ((16,), {}),
    "RMSNorm": ((16,), {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_version_1_state_loads(device, name):
    stored, (sizes, settings) = torch.load(VERSION_1, device)[name], LAYERS[name]
    layer = getattr(te_backend, name)(*sizes, **settings, device=device)
    layer.load_state_dict(stored["state"])
    # A stored optimizer goes by the parameters' order.
    assert [key for key, _ in layer.named_parameters()] == stored["parameters"]
    torch.testing.assert_close(dict(layer.state_dict()), stored["state"], rtol=0, atol=0)
    te_backend.begin_step(layer)
    assert error(layer(*stored["inputs"]), stored["output"]) < 0.02
