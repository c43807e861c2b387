"""Attention over the dynamic inference engine's paged KV cache, on our own kernels."""

import torch
from torch import Tensor

from megatron_plugin.modules.attention import TEDotProductAttention
from te_backend import Packing


def attend(
    core: TEDotProductAttention,
    query: Tensor,
    caches: tuple[Tensor, Tensor],
    queries: Packing,
    key_counts: Tensor,
    most_keys: int,
    block_table: Tensor,
) -> Tensor:
    """Each request's queries are its last tokens. Nothing is read back, so a graph can hold this.

    [tokens, 1, heads, dim] over two of [blocks, block size, groups, dim] gives the query's shape.
    """
    block_size, device = caches[0].shape[1], query.device
    blocks = block_table[: len(key_counts), : -(-most_keys // block_size)].clamp(min=0)
    slot = blocks.shape[1] * block_size
    # Whatever lies in a block beyond its request's keys may be NaN.
    is_unused = (torch.arange(slot, device=device) >= key_counts[:, None]).view(-1, 1, 1, 1)
    key, value = (x[blocks].flatten(0, 2)[:, None].masked_fill_(is_unused, 0) for x in caches)
    sums = torch.nn.functional.pad(key_counts.cumsum(0), (1, 0))
    keys = Packing(sums, slot, torch.arange(len(sums), device=device) * slot)
    output = core.attend_to_cache(query, key, value, (queries, keys))
    return output.unflatten(2, (query.shape[2], -1))
