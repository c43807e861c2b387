"""Reads Megatron's description of packed sequences."""

from typing import Any

import torch
from torch import Tensor

from te_backend import Packing
from te_backend.attention.packing import require
from te_backend.parallel.zigzag import Zigzag


def packings_of(params: Any, is_cross: bool) -> tuple[Packing, Packing] | None:
    """Of the queries and of the keys, from a `PackedSeqParams`."""
    if params is None:
        return None
    if params.local_cp_size is not None:
        raise ValueError("te-backend does not support dynamic context parallelism (local_cp_size)")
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
        queries._derived.remember(("keys", id(of_keys)), lambda: _check_same(of_queries, of_keys))
    return queries, queries


def _check_same(of_queries: Tensor, of_keys: Tensor) -> None:
    same = (of_queries == of_keys).all() if of_queries.shape == of_keys.shape else torch.tensor(0)
    require(same, "in self-attention, cu_seqlens_kv must equal cu_seqlens_q")


def forget(params: Any) -> None:
    """A collective or numpy can refill a tensor without a trace, so each pass reads it anew."""
    for value in vars(params).values():
        if isinstance(value, Tensor):
            vars(value).pop("_packings", None)


def packing(sums: Tensor, longest: int | None = None, slots: Tensor | None = None) -> Packing:
    """The same one for all layers, kept on `sums` until that changes."""
    tensors = (sums,) if slots is None else (sums, slots)
    if any(tensor.is_inference() for tensor in tensors):  # these do not count their changes
        return Packing(sums, longest, slots)
    key = (longest, *((tensor.data_ptr(), tensor._version) for tensor in tensors))
    known = vars(sums).get("_packings", {})
    if key not in known:
        current = {old: found for old, found in known.items() if old[1] == key[1]}
        known = vars(sums)["_packings"] = {**current, key: Packing(sums, longest, slots)}
    return known[key]


def partitioned_indices(slots: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """Which of all packed tokens a context-parallel rank holds."""
    layout = Zigzag.of(slots.new_empty(tokens // ranks, 0), ranks, Packing(slots))
    return layout.positions(rank)[0].to(torch.int32)
