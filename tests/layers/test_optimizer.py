import copy

import pytest
import torch
from support.numerics import error

from te_backend.optimizer import FusedAdam, l2_norm, scale


@pytest.mark.parametrize("decoupled", [False, True])
def test_adam_follows_torch_and_resumes(device, decoupled):
    ours = [torch.randn(n, device=device) for n in (1, 767, 70_000)]
    theirs = [parameter.double() for parameter in ours]
    settings = dict(lr=0.01, betas=(0.8, 0.95), weight_decay=0.1)
    reference = (torch.optim.AdamW if decoupled else torch.optim.Adam)(theirs, **settings)
    state = None
    for _ in range(4):
        optimizer = FusedAdam(ours, adam_w_mode=decoupled, **settings)
        if state:
            optimizer.load_state_dict(state)
        for parameter, twin in zip(ours, theirs, strict=True):
            parameter.grad = torch.randn_like(parameter)
            twin.grad = parameter.grad.double()
        optimizer.step(), reference.step()
        state = copy.deepcopy(optimizer.state_dict())
    assert error(torch.cat(ours), torch.cat(theirs)) < 1e-6


def test_norm_and_scale(device):
    tensors = [torch.randn(n, device=device) for n in (0, 3, 70_000)]
    exact = torch.cat(tensors).double()
    assert error(l2_norm(tensors), exact.norm().view(1)) < 1e-6
    assert error(l2_norm([t.bfloat16() for t in tensors]), exact.norm().view(1)) < 1e-4
    scale(tensors, tensors, torch.tensor([0.5], device=device))
    copies = [torch.empty_like(t, dtype=torch.float16) for t in tensors]
    scale(tensors, copies, 4.0)
    assert error(torch.cat(tensors), exact / 2) == 0 and error(torch.cat(copies), exact * 2) < 4e-4
