"""Adam on FP32 masters and their FP8 cast, against separate passes, on shards that lie anywhere."""

import pytest
import torch
from support.numerics import error

from te_backend.ops.adam import AdamStep
from te_backend.ops.cast_masters import cast_masters
from te_backend.ops.checksum import checksums
from te_backend.ops.deferred_grad import DeferredGrad
from te_backend.ops.master_adam import MasterUpdate, master_adam
from te_backend.optimizer import l2_norm, scale

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# More than one launch takes, with whole blocks, ragged ends and empty shards among them.
SIZES = [8192, 4099, 0, 1, 2048, 6150, 4097, 3, *range(5, 65)]
GAP = 77


def shards(device, dtype=FP32, aligned=True, fill=torch.randn):
    """Views of one buffer, and the gaps between them."""
    gaps = [-size % 16 + 16 if aligned else 1 for size in SIZES]
    sizes = [size for pair in zip(SIZES, gaps, strict=True) for size in pair]
    pieces = fill(sum(sizes), device=device).to(dtype).split(sizes)
    for gap in pieces[1::2]:
        gap.fill_(GAP)
    return pieces[::2], pieces[1::2]


def same(ours, theirs):
    return torch.equal(torch.cat(ours), torch.cat(theirs))


@pytest.mark.parametrize("unaligned", ["none", "grads", "weights", "state"])
@pytest.mark.parametrize(
    ("grad_dtype", "dtype", "unscale", "clip", "decoupled"),
    [
        (FP32, BF16, 1.0, 0.3, True),
        (FP32, FP16, 1.0, 1.0, False),
        (BF16, BF16, 1.0, 0.3, True),
        (FP16, FP16, 0.001, 0.7, True),
    ],
    ids=["fp32", "unclipped", "bf16", "fp16"],
)
def test_one_pass_has_the_bits_of_five(
    device, grad_dtype, dtype, unscale, clip, decoupled, unaligned
):
    step = AdamStep(3, 0.01, (0.8, 0.95), 1e-8, 0.125, decoupled)
    made = [
        shards(device, aligned=unaligned != "state"),
        shards(device, grad_dtype, unaligned != "grads"),
        shards(device, aligned=unaligned != "state"),
        shards(device, aligned=unaligned != "state", fill=torch.rand),
        shards(device, dtype, unaligned != "weights"),
    ]
    masters, grads, firsts, seconds, weights = columns = [views for views, _ in made]
    clip, amaxes = torch.tensor([clip], device=device), torch.zeros(len(SIZES), 1, device=device)
    given, scaled = [g.clone() for g in grads], [g.float() * unscale * clip for g in grads]
    apart = [[x.clone() for x in column] for column in (masters, scaled, firsts, seconds)]
    w, g, m, v = (torch.cat(column).double() for column in apart)

    master_adam(step, [*map(MasterUpdate, *columns, amaxes)], unscale, clip)
    master_adam(step, [*map(MasterUpdate, *apart)])
    assert same(masters, apart[0]) and same(firsts, apart[2]) and same(seconds, apart[3])
    assert same(weights, [master.to(dtype) for master in masters])
    assert same(grads, scaled if grad_dtype == FP32 else given)
    assert amaxes.flatten().tolist() == [max(x.abs().tolist(), default=0) for x in masters]
    assert all((torch.cat(gaps) == GAP).all() for _, gaps in made)

    w, g = (w * (1 - 0.01 * 0.125), g) if decoupled else (w, g + 0.125 * w)
    m, v = 0.8 * m + 0.2 * g, 0.95 * v + 0.05 * g**2
    w = w - 0.01 * m / (1 - 0.8**3) / ((v / (1 - 0.95**3)).sqrt() + 1e-8)
    for ours, exact in ((masters, w), (firsts, m), (seconds, v)):
        assert error(torch.cat(ours), exact) < 2e-7


def test_a_master_that_is_not_a_number_shows_in_its_amax(device):
    master, grad, first, second = torch.ones(4, 5000, device=device)
    grad[4321], amax = torch.nan, torch.zeros(1, device=device)
    update = MasterUpdate(master, grad, first, second, amax=amax)
    master_adam(AdamStep(1, 0.01, (0.8, 0.95), 1e-8, 0, True), [update])
    assert amax.isnan() and master.isnan().sum() == 1


def test_a_weight_of_another_size_is_refused(device):
    update = MasterUpdate(*torch.ones(4, 8, device=device), torch.ones(7, device=device))
    with pytest.raises(ValueError, match="a weight has shape"):
        master_adam(AdamStep(1, 0.01, (0.8, 0.95), 1e-8, 0, True), [update])


@pytest.mark.parametrize("unaligned", ["none", "masters", "bytes"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
def test_masters_are_rounded_and_then_cast(device, dtype, unaligned):
    masters, _ = shards(device, aligned=unaligned != "masters")
    places, gaps = shards(device, torch.uint8, unaligned != "bytes", torch.zeros)
    masters[0][5], masters[1][-1] = torch.inf, torch.nan
    amaxes = torch.rand(len(SIZES)) + 2  # So that some values saturate.
    amaxes[4] = 0
    cast_masters(masters, amaxes.to(device), dtype, places)
    for master, amax, place in zip(masters, amaxes, places, strict=True):
        scaled = master.cpu().to(dtype).float() * (torch.tensor(448.0) / amax if amax else 1)
        wanted = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).float()
        found = place.cpu().view(torch.float8_e4m3fn).float()
        wanted[~scaled.isfinite()] = torch.nan
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert (torch.cat(gaps) == GAP).all()


@pytest.mark.parametrize(
    ("dtype", "inv_scale"), [(BF16, None), (FP16, 2.0**-32), (FP16, 0.001), (FP32, 0.25)]
)
def test_deferred_gradients_have_the_norm_and_values_of_copies(device, dtype, inv_scale):
    buffer = torch.randn(300_000, device=device).to(dtype)
    sources = [*buffer.split([140_000, 1, 70_000, 3, 0, 89_996]), torch.randn(9, device=device)]
    results = []
    for grads in ([x.to(FP32, copy=True) for x in sources], [*map(DeferredGrad, sources)]):
        if dtype == FP32 and not results:  # Megatron copies none of these, so they stay unaligned.
            grads[:-1] = buffer.clone().split([len(x) for x in sources[:-1]])
        found_inf = torch.zeros(1, device=device)
        if inv_scale:
            factor = torch.tensor([inv_scale], device=device)
            torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, factor)
        norms = [l2_norm(grads), *(l2_norm([grad]) for grad in grads if len(grad))]
        scale(grads, grads, 0.3)
        results.append([found_inf, *norms, torch.cat(grads)])
    assert same(*results)


def checksum_in_python(tensor):
    total = 0
    for count, bits in enumerate(tensor.cpu().view(torch.uint16).tolist(), 1):
        spread = count * 0x9E3779B1 % 2**32
        total += bits * (spread ^ spread >> 15 | 1)
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("aligned", [True, False])
def test_a_checksum_weighs_each_element_by_its_place(device, aligned):
    tensors = [*shards(device, BF16, aligned)[0], torch.randn(2**20 + 9, device=device).half()]
    assert checksums(tensors).tolist() == [*map(checksum_in_python, tensors)]
    with pytest.raises(TypeError, match="for 16-bit tensors"):
        checksums([torch.ones(2, device=device)])
