"""Plain torch in place of the Triton packages under Megatron's mixers, where those cannot run."""

import functools
import importlib.util

import torch
import torch.nn.functional as F

from support.releases import has_module


def _scan(zxBCdt, conv_weight, conv_bias, dt_bias, A, D, headdim, ngroups, **_):
    """Mamba-2's convolution, recurrence and gate, token by token. Packed sequences run as one."""
    (batch, length, _), heads = zxBCdt.shape, len(A)
    z, xBC, dt = zxBCdt.float().split([heads * headdim, len(conv_weight), heads], -1)
    past = F.pad(xBC.mT, (conv_weight.shape[1] - 1, 0))
    xBC = F.conv1d(past, conv_weight[:, None].float(), conv_bias.float(), groups=len(conv_weight))
    x, BC = F.silu(xBC).mT.tensor_split([heads * headdim], -1)
    B, C = (
        BC.reshape(batch, length, 2, ngroups, -1).repeat_interleave(heads // ngroups, 3).unbind(2)
    )
    x, dt = x.reshape(batch, length, heads, headdim), F.softplus(dt + dt_bias)[..., None, None]
    state, outputs = 0, []
    for at in range(length):
        written = dt[:, at] * x[:, at, :, :, None] * B[:, at, :, None]
        state = state * (dt[:, at] * A[:, None, None]).exp() + written
        outputs.append((state * C[:, at, :, None]).sum(-1) + D[:, None] * x[:, at])
    return (torch.stack(outputs, 1).flatten(2) * F.silu(z)).to(zxBCdt.dtype)


class _GroupNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, dtype, device, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=dtype, device=device))
        self.eps, self.group_size = eps, group_size

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets)


def _can_run(package):
    return torch.cuda.is_available() and importlib.util.find_spec(package)


@functools.cache
def stand_in():
    """The gated delta rule is Megatron's own torch code in deterministic mode."""
    from megatron.core.ssm import mamba_mixer

    if not _can_run("mamba_ssm"):
        vars(mamba_mixer).update(
            _check_mamba_sequence_packing_support=lambda **_: (True, None),
            HAVE_MAMBA_SSM=True,
            ExtendedRMSNorm=_GroupNorm,
            mamba_split_conv1d_scan_combined=_scan,
        )
    for name in ("core.ssm.gated_delta_net", "core.ssm.gated_delta_net.common"):
        if has_module(name) and not _can_run("fla"):
            names = vars(importlib.import_module(f"megatron.{name}"))
            names.update(HAVE_FLA=True, l2norm=functools.partial(F.normalize, dim=-1))
