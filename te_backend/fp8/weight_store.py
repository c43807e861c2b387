"""The bytes and the scale of a weight that is stored in FP8, and the ways to write them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.cast import cast
from te_backend.ops.checks import check_tensor
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import E4M3, Fp8Matrix, Granularity, scale_for
from te_backend.parallel.collectives import group_size, largest_amax

SHARD_WIDTH = 512  # the cast works in tiles, so a flat shard is folded into rows


class WeightStore:
    """E4M3 bytes without padding, so that they can lie in a buffer that is gathered.

    With `keeps_exact`, values that are written whole also stay on the host until an optimizer has
    taken them: master weights must not start from what FP8 has rounded.
    """

    bytes: Tensor
    scale_inv: Tensor
    dtype: torch.dtype
    is_relocated: bool  # The bytes then lie where others may write them without raising `version`.

    def __init__(self, values: Tensor, keeps_exact: bool) -> None:
        self.keeps_exact = keeps_exact
        self.exact: Tensor | None = None
        self.version = 0  # raised by whoever changes the bytes
        self._allocate(values)
        self.write(values)

    def read(self) -> Tensor:
        """A new tensor in the weight's dtype. Writing it back gives the same bytes and scale."""
        if self.exact is not None:
            return self.exact.to(self.bytes.device, copy=True)
        return self.bytes.view(E4M3).float().mul_(self.scale_inv).to(self.dtype)

    def write(self, values: Tensor) -> None:
        """In place, unless `values` has another shape or device."""
        values = values.detach().contiguous()
        if (values.shape, values.device) != (self.bytes.shape, self.bytes.device):
            self._allocate(values)
        matrix, (rows, cols) = _cast(values, Scaling(E4M3)), values.shape
        self.bytes.copy_(matrix.data.view(torch.uint8)[:rows, :cols])
        self.scale_inv.copy_(matrix.scale_inv)
        self.dtype = values.dtype
        self.exact = values.to("cpu", copy=True) if self.keeps_exact else None
        self.version += 1

    def relocate(self, place: Tensor) -> None:
        check_tensor("the FP8 weight's new place", place, self.bytes.shape, self.bytes)
        self.bytes, self.is_relocated = place.copy_(self.bytes), True
        self.version += 1

    def relocate_scale(self, place: Tensor) -> None:
        self.scale_inv = place.copy_(self.scale_inv)
        self.version += 1

    def _allocate(self, like: Tensor) -> None:
        self.is_relocated = False
        with torch.inference_mode(mode=False):
            self.bytes = torch.empty(like.shape, dtype=torch.uint8, device=like.device)
            self.scale_inv = torch.empty(1, dtype=torch.float32, device=like.device)


class Shard(NamedTuple):
    """This rank's part of a flattened master weight, which may be empty."""

    store: WeightStore
    master: Tensor
    start: int


@torch.no_grad()
def write_shards(shards: Sequence[Shard], group: dist.ProcessGroup | None) -> None:
    """Writes each weight's scale, and this rank's part of its bytes, as a cast of the whole weight
    would. All ranks pass the same weights, of one dtype, and then gather the bytes."""
    if not shards:
        return
    stores = [shard.store for shard in shards]
    zero = stores[0].scale_inv.new_zeros(1)
    masters = [shard.master if shard.master.numel() else zero for shard in shards]
    # Rounding keeps order, so this is the amax of the rounded weights.
    amaxes = torch.stack(torch._foreach_norm(masters, torch.inf)).to(stores[0].dtype).float()
    if group is not None and group_size(group) > 1:
        largest_amax(amaxes, group).wait()
    inverses = scale_for(amaxes, E4M3, Granularity.TENSOR).reciprocal()
    torch._foreach_copy_([store.scale_inv for store in stores], inverses.split(1))

    for (store, master, start), amax in zip(shards, amaxes.split(1), strict=True):
        store.exact = None
        store.version += 1
        if count := master.numel():
            rounded = master.to(store.dtype)
            if count % SHARD_WIDTH:
                rounded = F.pad(rounded, (0, -count % SHARD_WIDTH))
            matrix = _cast(rounded.view(-1, SHARD_WIDTH), Scaling(E4M3).repeated(amax))
            store.bytes.view(-1)[start : start + count].copy_(matrix.buffer[:count])


def _cast(values: Tensor, scaling: Scaling) -> Fp8Matrix:
    matrix = cast(values, Request(rowwise=True, scaling=scaling)).rowwise
    assert matrix is not None
    return matrix
