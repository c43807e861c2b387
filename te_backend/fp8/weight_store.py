"""The bytes and the scales of a weight that is stored in FP8, and the ways to write them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.ops.cast import cast
from te_backend.ops.cast_masters import cast_masters
from te_backend.ops.checks import check_tensor
from te_backend.ops.operand import Request, Scaling
from te_backend.ops.quantized import (
    BLOCK,
    E4M3,
    Fp8Matrix,
    Granularity,
    amax_of,
    blocks,
    empty_fp8,
    layout_of,
    quantize,
    scale_for,
    spread,
)
from te_backend.parallel.collectives import group_size, largest_amax


class WeightStore:
    """E4M3 bytes without padding, so that they can lie in a buffer that is gathered.

    With `keeps_exact`, values that are written whole also stay on the host until an optimizer has
    taken them: master weights must not start from what FP8 has rounded.
    """

    bytes: Tensor
    scale_inv: Tensor
    dtype: torch.dtype
    is_relocated: bool  # The bytes then lie where others may write them without raising `version`.

    def __init__(
        self, values: Tensor, keeps_exact: bool, granularity: Granularity = Granularity.TENSOR
    ) -> None:
        self.keeps_exact, self.granularity = keeps_exact, granularity
        self.exact: Tensor | None = None
        self.version = 0  # raised by whoever changes the bytes
        self._allocate(values)
        self.write(values)

    def state(self) -> tuple["WeightStore", int, int]:
        """It changes with the bytes, also at a write through the buffer that they lie in."""
        return self, self.version, self.bytes._version

    def read(self) -> Tensor:
        """A new tensor in the weight's dtype. Writing it back gives the same FP8 values."""
        if self.exact is not None:
            return self.exact.to(self.bytes.device, copy=True)
        scale_inv = spread(self.scale_inv, self.granularity, *self.bytes.shape)
        return self.bytes.view(E4M3).float().mul_(scale_inv).to(self.dtype)

    def write(self, values: Tensor, is_final: bool = False) -> None:
        """In place, unless `values` has another shape or device. With `is_final` they come from
        an optimizer, and are not kept for one."""
        values = values.detach().contiguous()
        if (values.shape, values.device) != (self.bytes.shape, self.bytes.device):
            self._allocate(values)
        matrix, (rows, cols) = _cast(values, Scaling(E4M3, self.granularity)), values.shape
        self.bytes.copy_(matrix.data.view(torch.uint8)[:rows, :cols])
        self.scale_inv.copy_(matrix.scale_inv)
        self.dtype = values.dtype
        self.exact = values.to("cpu", copy=True) if self.keeps_exact and not is_final else None
        self.version += 1

    def relocate(self, place: Tensor) -> None:
        check_tensor("the FP8 weight's new place", place, self.bytes.shape, self.bytes)
        self.adopt(place.copy_(self.bytes))

    def adopt(self, place: Tensor) -> None:
        """For a place that holds the bytes already, or will before they are read."""
        self.bytes, self.is_relocated = place, True
        self.version += 1

    def relocate_scale(self, place: Tensor) -> None:
        self.scale_inv = place.view_as(self.scale_inv).copy_(self.scale_inv)
        self.version += 1

    def _allocate(self, like: Tensor) -> None:
        self.is_relocated = False
        with torch.inference_mode(mode=False):
            self.bytes = torch.empty(like.shape, dtype=torch.uint8, device=like.device)
            shape = layout_of(*like.shape, E4M3, self.granularity).scales_shape
            self.scale_inv = torch.empty(shape, dtype=torch.float32, device=like.device)


class Shard(NamedTuple):
    """This rank's part of a flattened master weight, which may be empty. Its bytes go `into` a
    tensor of their own if the store has no memory for now, as under FSDP. `amax` is the master's
    largest magnitude, if Adam has just measured it."""

    store: WeightStore
    master: Tensor
    start: int
    into: Tensor | None = None
    amax: Tensor | None = None

    def destination(self) -> Tensor:
        if self.into is not None:
            return self.into.view(-1)
        return self.store.bytes.view(-1)[self.start : self.start + self.master.numel()]


@torch.no_grad()
def write_shards(shards: Sequence[Shard], group: dist.ProcessGroup | None) -> None:
    """Writes each weight's scale, and this rank's part of its bytes, as a cast of the whole weight
    would. All ranks pass the same weights, of one dtype and recipe, and then gather the bytes."""
    for store, *_ in shards:
        store.exact = None
        store.version += 1
    if shards:
        is_tiled = shards[0].store.granularity is Granularity.TILE
        (_write_tiles if is_tiled else _write_tensors)(shards, group)


def _write_tensors(shards: Sequence[Shard], group: dist.ProcessGroup | None) -> None:
    stores = [shard.store for shard in shards]
    # Rounding keeps order, so this is the amax of the rounded weights.
    amaxes = _amaxes(shards).to(stores[0].dtype).float()
    if group is not None and group_size(group) > 1:
        largest_amax(amaxes, group).wait()
    inverses = scale_for(amaxes, E4M3, Granularity.TENSOR).reciprocal()
    torch._foreach_copy_([store.scale_inv for store in stores], inverses.split(1))
    masters = [shard.master for shard in shards]
    cast_masters(masters, amaxes, stores[0].dtype, [shard.destination() for shard in shards])


def _amaxes(shards: Sequence[Shard]) -> Tensor:
    zero = shards[0].store.scale_inv.new_zeros(1)
    sources = [shard.master if shard.amax is None else shard.amax for shard in shards]
    return torch.stack(torch._foreach_norm([x if x.numel() else zero for x in sources], torch.inf))


def _write_tiles(shards: Sequence[Shard], group: dist.ProcessGroup | None) -> None:
    """A shard may end inside a tile, so the ranks first agree on every tile's amax."""
    sizes = [store.scale_inv.numel() for store, *_ in shards]
    amaxes = shards[0].store.scale_inv.new_zeros(sum(sizes))
    for shard, amax in zip(shards, amaxes.split(sizes), strict=True):
        if shard.master.numel():
            band, tile_rows, _ = _band(shard)
            amax.view_as(shard.store.scale_inv)[tile_rows] = amax_of(band, Granularity.TILE)
    if group is not None and group_size(group) > 1:
        largest_amax(amaxes, group).wait()
    scales = scale_for(amaxes, E4M3, Granularity.TILE)
    torch._foreach_copy_(
        [store.scale_inv.view(-1) for store, *_ in shards], scales.reciprocal().split(sizes)
    )
    for shard, amax in zip(shards, amaxes.split(sizes), strict=True):
        if count := shard.master.numel():
            band, tile_rows, offset = _band(shard)
            matrix = empty_fp8(layout_of(*band.shape, E4M3, Granularity.TILE), band.device)
            quantize(band, amax.view_as(shard.store.scale_inv)[tile_rows], matrix)
            own = matrix.data.view(torch.uint8)[:, : band.shape[1]].flatten()
            shard.destination().copy_(own[offset : offset + count])


def _band(shard: Shard) -> tuple[Tensor, slice, int]:
    """The rows of tiles that a shard touches, with zeros around its rounded values; which of the
    weight's they are; and where in them the shard begins."""
    store, master, start, *_ = shard
    cols = store.bytes.shape[1]
    first, stop = start // (BLOCK * cols), blocks(-(-(start + master.numel()) // cols))
    band = master.new_zeros((stop - first) * BLOCK, cols, dtype=store.dtype)
    offset = start - first * BLOCK * cols
    band.view(-1)[offset : offset + master.numel()] = master
    return band, slice(first, stop), offset


def _cast(values: Tensor, scaling: Scaling) -> Fp8Matrix:
    matrix = cast(values, Request(rowwise=True, scaling=scaling)).rowwise
    assert matrix is not None
    return matrix
