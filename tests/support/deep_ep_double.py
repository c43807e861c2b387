"""DeepEP's buffers on plain collectives, under Megatron's own wrappers for them.

DeepEP needs several GPUs on NVLink. These return what its source does: that of its main branch at
dd758ca, and of its `hybrid-ep` branch at 94a9f8f. Every rank must send as many tokens.
"""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist


class Event:
    def __init__(self, *_):
        pass

    def current_stream_wait(self):
        pass


class Exchange:
    def __init__(self, group, *_, **__):
        self.group = group

    def from_all(self, tensor):
        parts = [torch.empty_like(tensor) for _ in range(self.group.size())]
        dist.all_gather(parts, tensor.contiguous(), self.group)
        return torch.cat(parts)

    def sum_to_owners(self, values, places, shape):
        total = values.new_zeros(shape, dtype=torch.float32)
        total.index_put_(places, values.float(), accumulate=True)
        dist.all_reduce(total, group=self.group)
        return total.chunk(self.group.size())[self.group.rank()].to(values.dtype, copy=True)


class Buffer(Exchange):
    """A token arrives once, with the numbers of its experts on this rank, and -1 for the rest."""

    num_nvl_bytes = num_rdma_bytes = 0
    sizes = SimpleNamespace(
        get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0
    )
    get_dispatch_config = get_combine_config = staticmethod(lambda _: Buffer.sizes)
    set_num_sms = staticmethod(lambda _: None)

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        return None, None, torch.empty(num_experts), None, Event()

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, **given):
        x = self.from_all(x)
        if handle is not None:
            return x[handle.tokens], None, None, None, None, Event()
        experts = len(given["num_tokens_per_expert"]) // self.group.size()
        indices = self.from_all(topk_idx) - self.group.rank() * experts
        is_here = (indices >= 0) & (indices < experts)
        tokens = is_here.any(1).nonzero()[:, 0]
        counts = torch.bincount(indices[is_here], minlength=experts).tolist()
        indices, weights = indices.where(is_here, -1), self.from_all(topk_weights) * is_here
        handle = SimpleNamespace(tokens=tokens, total=len(x))
        return x[tokens], indices[tokens], weights[tokens], counts, handle, Event()

    def combine(self, x, handle, topk_weights=None, **_):
        def send_back(values):
            return self.sum_to_owners(values, (handle.tokens,), (handle.total, values.shape[1]))

        return send_back(x), None if topk_weights is None else send_back(topk_weights), Event()


class HybridEPBuffer(Exchange):
    """Rows arrive sorted by expert, each expert's padded with zeros. Spare rows hold anything."""

    def dispatch_with_permute(self, hidden, pad_multiple, num_permuted_tokens, **given):
        hidden, handle, probs = self.from_all(hidden), given.get("handle"), given.get("probs")
        if handle is None:
            chosen = self.from_all(given["routing_map"])
            handle = self.plan(chosen, given["num_of_experts_per_rank"], pad_multiple or 1)
        plan = handle[0]
        rows = int(plan.counts.sum() if num_permuted_tokens is None else num_permuted_tokens)

        def lay_out(values):
            buffer = values.new_full((rows, *values.shape[1:]), torch.nan)
            buffer[: plan.counts.sum()] = 0
            return buffer.index_put_((plan.rows,), values)

        if probs is not None:
            probs = lay_out(self.from_all(probs)[plan.tokens, plan.experts])
        counts = plan.counts if given.get("non_blocking") else plan.counts.cpu()
        return lay_out(hidden[plan.tokens]), probs, None, counts, handle

    def plan(self, chosen, count, multiple):
        first = self.group.rank() * count
        experts, tokens = chosen[:, first : first + count].t().nonzero().t()
        exact = torch.bincount(experts, minlength=count)
        padding = -exact % multiple
        rows = torch.arange(len(tokens), device=tokens.device)
        plan = SimpleNamespace(
            tokens=tokens,
            experts=experts + first,
            rows=rows + (padding.cumsum(0) - padding)[experts],
            counts=exact + padding,
            shape=chosen.shape,
        )
        return plan, exact.new_zeros(1)  # The last says whether the rows overflowed.

    def combine_with_unpermute(self, hidden, handle, probs=None, **_):
        plan = handle[0]
        if probs is not None:
            probs = self.sum_to_owners(probs[plan.rows], (plan.tokens, plan.experts), plan.shape)
        shape = plan.shape[0], hidden.shape[1]
        return self.sum_to_owners(hidden[plan.rows], (plan.tokens,), shape), probs


def install():
    """Megatron looks for the package as it is imported, which it already has been."""
    from megatron.core.transformer.moe import fused_a2a, token_dispatcher

    package = ModuleType("deep_ep")
    vars(package).update(Buffer=Buffer, HybridEPBuffer=HybridEPBuffer)
    vars(package).update(EventHandle=Event, EventOverlap=Event)
    sys.modules.update({"deep_ep": package, "deep_ep.utils": package})
    for name, found in vars(importlib.reload(fused_a2a)).items():
        if vars(token_dispatcher).get(name, "") is None:
            setattr(token_dispatcher, name, found)
