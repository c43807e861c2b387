"""Reads Megatron's description of packed sequences."""

import copy

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.distributed import ProcessGroup

from te_backend import Packing
from te_backend.attention.packing import PackingSnapshot
from te_backend.attention.snapshots import require_equal, snapshot
from te_backend.ops.extension import is_capturing
from te_backend.parallel.collectives import group_size
from te_backend.parallel.context.zigzag import Zigzag

LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")


@torch.compiler.disable
def snapshot_of(params: PackedSeqParams, copies_lengths: bool = True) -> PackedSeqParams:
    """A copy of a `PackedSeqParams` for one forward pass and its recompute. No refill can reach
    its tensors, so the layers may share what they derive from them."""
    params, copies = copy.copy(params), dict[int, Tensor]()
    for name, sums in [(name, getattr(params, name)) for name in LENGTHS]:
        if copies_lengths and isinstance(sums, Tensor):
            if id(sums) not in copies:
                copies[id(sums)] = own = snapshot(sums)
                vars(own)["_packings"] = {is_capturing(sums.device): {}}
            setattr(params, name, copies[id(sums)])
    for name in ("max_seqlen_q", "max_seqlen_kv"):
        if isinstance(longest := getattr(params, name), Tensor):
            setattr(params, name, int(longest))
    return params


def cp_group_of(params: PackedSeqParams | None, fixed: ProcessGroup | None) -> ProcessGroup | None:
    """Under dynamic context parallelism, each microbatch names the ranks that share it."""
    if params is None or params.local_cp_size is None:
        return fixed
    if group_size(params.cp_group) != params.local_cp_size:
        raise ValueError(
            f"packed_seq_params has local_cp_size={params.local_cp_size}; give it a cp_group of "
            "so many ranks"
        )
    return params.cp_group


def packings_of(params: PackedSeqParams | None, is_cross: bool) -> tuple[Packing, Packing] | None:
    """Of the queries and of the keys, from a `PackedSeqParams`."""
    if params is None:
        return None
    if params.qkv_format != "thd" or params.cu_seqlens_q is None:
        raise ValueError(
            f"packed_seq_params has qkv_format={params.qkv_format!r}; give it 'thd' and "
            "cu_seqlens_q, or leave it out and pass a padding mask"
        )
    queries = packing(params.cu_seqlens_q, params.max_seqlen_q, params.cu_seqlens_q_padded)
    of_queries, of_keys = params.cu_seqlens_q, params.cu_seqlens_kv
    if is_cross:
        return queries, packing(of_keys, params.max_seqlen_kv, params.cu_seqlens_kv_padded)
    if of_keys is not None and of_keys is not of_queries:
        message = "in self-attention, cu_seqlens_kv must equal cu_seqlens_q"
        queries.memoize(("keys", id(of_keys)), lambda: require_equal(of_queries, of_keys, message))
    return queries, queries


@torch.compiler.disable
def packing(
    sums: Tensor, longest: int | None = None, slots: Tensor | None = None
) -> PackingSnapshot:
    """The same one for all layers if the tensors are a snapshot's, and otherwise a new one."""
    given, tensors = Packing(sums, longest, slots), (sums,) if slots is None else (sums, slots)
    # A graph must derive everything itself from a tensor that was made outside it.
    caches = [vars(x).get("_packings", {}).get(is_capturing(x.device)) for x in tensors]
    if None in caches:
        return given._snapshot()
    key = (longest, *((id(x), 0 if x.is_inference() else x._version) for x in tensors))
    if key not in caches[0]:
        caches[0][key] = given._snapshot()
    return caches[0][key]


def partitioned_indices(slots: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """Which of all packed tokens a context-parallel rank holds."""
    layout = Zigzag.of(slots.new_empty(tokens // ranks, 0), ranks, packing(slots))
    return layout.positions(rank)[0].to(torch.int32)
