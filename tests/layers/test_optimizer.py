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


BF16_MOMENTS = dict(exp_avg_dtype=torch.bfloat16, exp_avg_sq_dtype=torch.bfloat16)
MASTERS = dict(master_weights=True, use_decoupled_grad=True)
REMAINDERS = dict(MASTERS, store_param_remainders=True)


def adamw_by_hand(weight, grad, moments, step, moment_dtype):
    """In FP64. The step takes the moments before they are rounded for storage."""
    first, second = 0.8 * moments[0] + 0.2 * grad, 0.95 * moments[1] + 0.05 * grad**2
    change = first / (1 - 0.8**step) / ((second / (1 - 0.95**step)).sqrt() + 1e-8)
    moments[:] = (moment.float().to(moment_dtype).double() for moment in (first, second))
    return weight * (1 - 1e-3 * 0.1) - 1e-3 * change


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("dtype", "settings", "state_bytes"),
    [
        (torch.float32, BF16_MOMENTS | dict(use_decoupled_grad=True), 4),
        (torch.bfloat16, MASTERS, 12),
        (torch.bfloat16, REMAINDERS, 10),
        (torch.bfloat16, REMAINDERS | BF16_MOMENTS, 6),
        (torch.float16, REMAINDERS | BF16_MOMENTS, 8),
    ],
)
def test_narrow_state_follows_the_formula(
    device, monkeypatch, dtype, settings, state_bytes, grad_dtype
):
    monkeypatch.setattr("te_backend.ops.adam.ELEMENTS_AT_ONCE", 1000)
    ours = [torch.randn(shape, device=device).to(dtype) for shape in (1, 767, (70, 50), 300)]
    exact = torch.cat([parameter.flatten() for parameter in ours]).double()
    start, moments, state = exact.clone(), [0.0, 0.0], None
    for step in range(1, 5):
        optimizer = FusedAdam(ours, lr=1e-3, betas=(0.8, 0.95), weight_decay=0.1, **settings)
        if state:
            optimizer.load_state_dict(state)
        for parameter in ours:
            parameter.decoupled_grad = torch.randn_like(parameter, dtype=grad_dtype)
        grad = torch.cat([parameter.decoupled_grad.flatten() for parameter in ours]).double()
        exact = adamw_by_hand(
            exact, grad, moments, step, settings.get("exp_avg_dtype", torch.float32)
        )
        optimizer.step()
        state = copy.deepcopy(optimizer.state_dict())
    masters = ours
    if optimizer.master_weights:
        masters = [optimizer.get_unscaled_state(parameter, "master_param") for parameter in ours]
        assert all(torch.equal(p, m.to(dtype)) for p, m in zip(ours, masters, strict=True))
    # Steps this small are lost on most BF16 weights, so only a true master passes.
    assert error(torch.cat([x.flatten() for x in masters]) - start, exact - start) < 2e-4
    held = sum(x.nbytes for one in optimizer.state.values() for x in one.values())
    assert held == state_bytes * len(exact)
    optimizer.zero_grad()
    assert ours[0].decoupled_grad is None


@pytest.mark.parametrize("decoupled", [False, True])
def test_many_odd_shards_follow_torch_and_leave_their_neighbours(device, decoupled):
    """As in the distributed optimizer, they lie anywhere in one buffer, and some are empty."""
    sizes = [size for index in range(150) for size in (index * 37 % 1100 * (index % 7 != 0), 1)]
    buffer = torch.randn(sum(sizes), device=device).bfloat16()
    ours, gaps = buffer.split(sizes)[::2], buffer.split(sizes)[1::2]
    theirs, before = [shard.double() for shard in ours], torch.cat(gaps)
    # With an exact product, a gradient that the decay cancels does so in FP32 and FP64 alike.
    settings = dict(lr=0.01, betas=(0.8, 0.95), weight_decay=0.125)
    optimizer = FusedAdam(ours, adam_w_mode=decoupled, **settings, **REMAINDERS)
    reference = (torch.optim.AdamW if decoupled else torch.optim.Adam)(theirs, **settings)
    for step in range(3):
        for index, (shard, twin) in enumerate(zip(ours, theirs, strict=True)):
            dtype = torch.float32 if index % 9 else torch.bfloat16
            shard.decoupled_grad = torch.randn_like(shard, dtype=dtype)
            twin.grad = shard.decoupled_grad.double()
        optimizer.step(), reference.step()
        assert buffer._version > step
    masters = [optimizer.get_unscaled_state(shard, "master_param") for shard in ours]
    assert error(torch.cat(masters), torch.cat(theirs)) < 1e-6
    assert torch.equal(torch.cat(gaps), before)


def test_a_gradient_of_another_shape_is_refused(device):
    parameter = torch.zeros(8, device=device, dtype=torch.bfloat16)
    parameter.decoupled_grad = torch.zeros(7, device=device)
    with pytest.raises(ValueError, match="a gradient has shape"):
        FusedAdam([parameter], **REMAINDERS).step()


def test_remainders_hold_every_master_but_for_the_last_place_of_a_tie(device):
    highs = torch.tensor([0, 1, 0x3F80, 0x3F81, 0x3FFF, -0x8000, -0x4080, -0x407F], device=device)
    bits = ((highs[:, None] << 16) + torch.arange(2**16, device=device)).int()
    masters = bits.view(torch.float32)
    optimizer = FusedAdam([parameter := masters.bfloat16()], **REMAINDERS)
    optimizer.set_scaled_state(parameter, "master_param", masters)
    lost = bits - optimizer.get_unscaled_state(parameter, "master_param").view(torch.int32)
    is_even_tie = (bits & 0x1FFFF) == 0x8000
    assert torch.equal(lost, is_even_tie.int())


@pytest.mark.parametrize("loaded_as", [torch.int16, torch.float32])
@pytest.mark.parametrize("settings", [MASTERS, REMAINDERS])
def test_tes_remainders_are_read(device, settings, loaded_as):
    masters = torch.randn(5000, device=device)
    low, high = masters.view(torch.int16).view(-1, 2).t()
    parameter = (high + (low < 0)).view(torch.bfloat16)  # TE's kernel rounds ties away from zero.
    optimizer = FusedAdam([parameter], **settings)
    optimizer.set_scaled_state(parameter, "master_param", low.to(loaded_as))
    assert torch.equal(optimizer.get_unscaled_state(parameter, "master_param"), masters)


@pytest.mark.parametrize("name", ["exp_avg_dtype", "exp_avg_sq_dtype", "master_weight_dtype"])
def test_state_that_would_need_a_scale_is_refused(name):
    dtype = torch.uint8 if name == "master_weight_dtype" else torch.float16
    with pytest.raises(ValueError, match=f"{name} is {dtype}; choose"):
        FusedAdam([torch.zeros(1)], **{name: dtype})
