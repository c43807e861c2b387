"""Compares `attention_mask` with the causal rule, so that the plain one keeps the fast kernels."""

from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.transformer.cuda_graphs import is_graph_capturing
from torch import Tensor

from megatron_plugin.runtime.log import notice
from te_backend.ops.extension import is_capturing
from te_backend.parallel.collectives import group_size
from te_backend.parallel.context.zigzag import Zigzag


class MaskKind(IntEnum):
    """What serves one kind also serves the kinds before it."""

    CAUSAL = 0  # It hides what the causal rule hides.
    RESTRICTED = 1  # It hides more, such as padding or other documents.
    ARBITRARY = 2  # It shows some query a later key.


class _Label(NamedTuple):
    kind: MaskKind
    version: int
    in_graph: bool


class MaskClassifier:
    """A CUDA graph cannot read a mask back. It is captured for the widest kind that the layer has
    met before, and each replay asserts that its mask is no wider."""

    def __init__(self) -> None:
        self.widest: MaskKind | None = None

    @torch.compiler.disable
    def classify(self, mask: Tensor, group: dist.ProcessGroup | None) -> MaskKind:
        in_graph, label = is_capturing(mask.device), vars(mask).get("_label")
        if label and (label.version, label.in_graph) == (_version(mask), in_graph):
            kind = label.kind
        elif in_graph or is_graph_capturing():  # Megatron warms up on masks of zeros.
            return self._assume(mask, group, in_graph)
        else:
            kind = MaskKind(int(_measure(mask, group)))
            if kind == MaskKind.ARBITRARY:
                notice("attention_mask shows later keys, and layers of the causal type follow it")
        self.widest = max(kind, self.widest or MaskKind.CAUSAL)
        return kind

    @torch.compiler.disable
    def label(self, copy: Tensor, group: dist.ProcessGroup | None) -> None:
        """For the copy of one forward pass and its recompute, which no refill can reach."""
        kind = self.classify(copy, group)
        vars(copy)["_label"] = _Label(kind, _version(copy), is_capturing(copy.device))

    def _assume(self, mask: Tensor, group: dist.ProcessGroup | None, in_graph: bool) -> MaskKind:
        if not is_full(mask):
            return MaskKind.RESTRICTED
        kind = MaskKind.ARBITRARY if self.widest is None else self.widest
        if in_graph and kind != MaskKind.ARBITRARY:
            torch._assert_async(
                _measure(mask, group) <= int(kind),
                f"this CUDA graph was captured for a {kind.name.lower()} attention_mask, and got "
                "another kind; pass such a mask in a step before the capture, or use the "
                "arbitrary mask type",
            )
        return kind


def labelled_kind(mask: object) -> MaskKind | None:
    """The kind of a snapshot. `torch.compile` can trace this, and guards on the result."""
    label = getattr(mask, "_label", None)
    return None if label is None else label.kind


def without_dummy(mask: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """A copy in which a mask that hides everything has become the causal rule.

    TE does not read a causal layer's mask, so code that was written for it passes `torch.ones`.
    """
    is_dummy = mask.all()
    return _causal_mask(mask, group).where(is_dummy, mask) if is_full(mask) else mask & ~is_dummy


def may_be_dummy(mask: Tensor) -> bool:
    """A snapshot is none, and nor is the copy that Megatron's per-layer graphs make of one."""
    return labelled_kind(mask) is None and not is_graph_capturing()


def is_full(mask: Tensor) -> bool:
    """Whether it has an entry for each query and key, and so can state a rule of its own."""
    return mask.shape[-2] > 1 and mask.shape[-1] > 1


def _measure(mask: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The mask's kind, on which all context-parallel ranks agree."""
    excess = mask.view(torch.int8)
    if is_full(mask):
        excess = excess - _causal_mask(mask, group).view(torch.int8)
    least, most = excess.aminmax()
    kind = most.int().masked_fill_(least < 0, MaskKind.ARBITRARY)
    if group_size(group) > 1:
        dist.all_reduce(kind := kind.cuda(), dist.ReduceOp.MAX, group)
    return kind


def _causal_mask(like: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    queries, keys = like.shape[-2:]
    columns = torch.arange(keys, device=like.device)
    if group is not None and queries * group.size() == keys:  # Megatron keeps this rank's rows.
        own = Zigzag(group.size(), queries, like.device).positions(group.rank())[0]
    else:
        own = torch.arange(keys - queries, keys, device=like.device)
    return columns > own[:, None]


def _version(mask: Tensor) -> int:
    return 0 if mask.is_inference() else mask._version
