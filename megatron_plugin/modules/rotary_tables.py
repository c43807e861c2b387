"""The caches of Megatron's rotary embeddings, kept by all that their values depend on."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from torch import Tensor

from megatron_plugin.modules.fusion import is_unmodified
from megatron_plugin.runtime.refusal import Refusal
from te_backend.ops.extension import is_capturing

MOST_TABLES = 4  # for each embedding; under context parallelism every length has its own

Angles = Tensor | tuple[Tensor, float]  # YaRN gives its scale too.


@torch.compiler.disable
def get_cached_cos_sin(
    self: RotaryEmbedding,
    seq_len: int,
    offset: int = 0,
    dtype: torch.dtype = torch.float32,
    packed_seq: bool = False,
    cp_group: dist.ProcessGroup | None = None,
    mscale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Cosines and sines of the angles that calling the embedding would give."""
    if not is_unmodified(self, type(self)):  # A hook or a patch may answer anew each time.
        return _make_tables(self, seq_len, offset, dtype, packed_seq, cp_group, mscale)
    group = self.cp_group if cp_group is None else cp_group
    # A rank's share of a sequence is not the start of its share of a longer one.
    is_whole = packed_seq or group is None or group.size() == 1
    share = None if is_whole else (seq_len, group.rank(), group.size())
    key, kept = (offset, dtype, mscale, share), vars(self).setdefault("_kept_tables", {})
    length, cosines, sines = kept.get(key, (-1, None, None))
    if length < seq_len:
        with torch.inference_mode(mode=False):  # Training may be the next to read them.
            cosines, sines = _make_tables(self, seq_len, offset, dtype, packed_seq, group, mscale)
        if not is_capturing(cosines.device):  # A capture leaves them unwritten.
            kept[key] = int(seq_len), cosines, sines
            if len(kept) > MOST_TABLES:
                del kept[next(iter(kept))]
        return cosines, sines
    if is_capturing(cosines.device):
        _keep_for_graphs(self, cosines, sines)
    return (cosines, sines) if length == seq_len else (cosines[:seq_len], sines[:seq_len])


def _make_tables(
    embedding: RotaryEmbedding,
    seq_len: int,
    offset: int,
    dtype: torch.dtype,
    packed_seq: bool,
    cp_group: dist.ProcessGroup | None,
    mscale: float | None,
) -> tuple[Tensor, Tensor]:
    own_group = {} if cp_group is None else {"cp_group": cp_group}
    angles, scale = embedding(seq_len, offset, packed_seq=packed_seq, **own_group), 1.0
    if isinstance(angles, tuple):  # Only YaRN has a scale, and only its scale can be overridden.
        angles, scale = angles[0], angles[1] if mscale is None else mscale
    cosines, sines = ((x * scale).to(dtype).contiguous() for x in (angles.cos(), angles.sin()))
    if cosines.requires_grad:
        raise Refusal("MLA's fused RoPE gives its angles no gradient; turn off apply_rope_fusion")
    return cosines, sines


def _keep_for_graphs(embedding: RotaryEmbedding, *tensors: Tensor) -> None:
    """A graph reads them by address, long after a cache may have dropped them."""
    vars(embedding).setdefault("_read_by_graphs", {}).update({id(x): x for x in tensors})


def keyed_by_group(cached: Callable[..., Angles]) -> Callable[..., Angles]:
    """For a `forward` under `lru_cache`, whose key lacks the embedding's own `cp_group`."""

    def forward(
        self: RotaryEmbedding,
        max_seq_len: int,
        offset: int = 0,
        packed_seq: bool = False,
        cp_group: dist.ProcessGroup | None = None,
    ) -> Angles:
        group = self.cp_group if cp_group is None else cp_group
        result = cached(self, max_seq_len, offset, packed_seq, group)
        angles = result[0] if isinstance(result, tuple) else result
        if is_capturing(angles.device):
            _keep_for_graphs(self, angles)
        return result

    for name in ("cache_clear", "cache_info", "cache_parameters"):
        setattr(forward, name, getattr(cached, name))
    return forward
