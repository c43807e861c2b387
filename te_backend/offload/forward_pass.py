"""What one forward call has saved, and the steps that move it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_backend.offload.host_copier import HostCopier
from te_backend.offload.plan import OffloadPlan, Slot
from te_backend.offload.pool import PinnedPool, PoolFull
from te_backend.offload.stash import SavedTensor, Stash, keep


@dataclass
class Shared:
    """What the passes over one model have in common."""

    link: HostCopier
    pool: PinnedPool
    smallest: int  # elements
    may_overflow: bool  # what does not fit the pool stays, and is no error
    # Whether moving a slot freed memory last time. If so, its copy starts without waiting to see.
    frees: dict[Slot, bool] = field(default_factory=dict)
    moved: int = 0
    skipped: int = 0


class Saved(NamedTuple):
    layer: int
    holder: Stash | SavedTensor
    view: int = 0


class ForwardPass:
    """The activations of one forward call. In manual mode, the caller takes its three steps.
    A copy that was not started is made when it is needed. Layers are counted from 0."""

    def __init__(
        self, shared: Shared, plan: OffloadPlan, lookahead: int | None, is_timed: bool
    ) -> None:
        """Backward reloads `lookahead` layers ahead. None is manual mode."""
        self._shared, self._plan, self._lookahead = shared, plan, lookahead
        self._layer = self._newest = -1
        self._has_saved = True
        self._places: Counter[int] = Counter()
        self._unreleased: dict[int, list[tuple[Slot, weakref.ref[Stash]]]] = {}
        self._away: dict[int, list[tuple[Slot, weakref.ref[Stash]]]] = {}
        self._by_storage: weakref.WeakValueDictionary[int, Stash] = weakref.WeakValueDictionary()
        self._selects: Callable[[Tensor], bool] | None = None
        self._sizes: dict[Slot, int] = {}
        self._is_timed = is_timed
        self._marks: dict[int, list[Any]] = {}  # before and after each stretch of a layer's work

    def start_offload(self, layer: int) -> None:
        """Starts to copy what `layer` has saved, beside the work that follows."""
        for slot, stash in self._stashes(self._unreleased.get(self._checked(layer), ())):
            if not stash.is_copied and (self._shared.frees.get(slot) or stash.would_free_memory()):
                self._copy(stash)

    def release(self, layer: int) -> None:
        """Makes the work that follows wait for those copies, and frees the device's memory."""
        shared, entries = self._shared, self._unreleased.pop(self._checked(layer), [])
        leaving = []
        for slot, stash in self._stashes(entries):
            del self._by_storage[id(stash.storage)]
            shared.frees[slot] = stash.would_free_memory()
            if shared.frees[slot]:
                self._sizes[slot] = stash.size
            if shared.frees[slot] and (stash.is_copied or self._copy(stash)):
                leaving.append((slot, weakref.ref(stash)))
            else:
                stash.drop_copy()
                shared.skipped += stash.size
        for _, stash in self._stashes(leaving):
            stash.release()
        if leaving:
            self._away.setdefault(layer, []).extend(leaving)

    def start_reload(self, layer: int) -> None:
        """Starts to copy them back, beside the work that follows."""
        for _, stash in self._stashes(self._away.pop(self._checked(layer), [])[::-1]):
            stash.start_reload()

    @torch._disable_dynamo
    def _begin_layer(self, layer: int, *_: object) -> None:
        if layer <= self._newest:  # it is being recomputed, or used again
            return
        if self._lookahead is not None and self._layer >= 0:
            self.start_offload(self._layer)
        self._newest = layer
        # A checkpoint saves its input after its layers have run. That belongs with the first.
        if self._has_saved or torch.is_grad_enabled():
            self._layer, self._has_saved = layer, False
        self._release_up_to(layer - 1 - self._plan.window)

    def _mark(self, layer: int, *_: object) -> None:
        if self._is_timed:
            self._marks.setdefault(layer, []).append(self._shared.link.mark())

    def _seconds_in(self, layer: int) -> float:
        marks = self._marks[layer]
        return sum(map(self._shared.link.seconds_between, marks[::2], marks[1::2]))

    def _release_up_to(self, last: int) -> None:
        if self._lookahead is not None:
            for layer in [layer for layer in self._unreleased if layer <= last]:
                self.release(layer)

    @torch._disable_dynamo
    def _pack(self, tensor: Tensor) -> Saved:
        layer, shared, self._has_saved = self._layer, self._shared, True
        if not 0 <= layer < self._plan.layers or not self._is_activation(tensor):
            return Saved(layer, keep(tensor))
        slot = (layer, self._places[layer])
        self._places[layer] += 1
        storage = tensor.untyped_storage()
        stash = self._by_storage.get(id(storage))
        if stash is None:
            if self._selects and not self._selects(tensor):
                return Saved(layer, keep(tensor))
            if (
                not storage.nbytes()
                or storage.nbytes() < shared.smallest * tensor.itemsize
                or slot in self._plan.stay
            ):
                shared.skipped += tensor.nbytes
                return Saved(layer, keep(tensor))
            stash = self._by_storage[id(storage)] = Stash(storage, shared.link, shared.pool)
            # An op may save a buffer and fill it afterwards, unseen by the version counter.
            if self._lookahead is not None and shared.frees.get(slot) and tensor.requires_grad:
                self._copy(stash)
            self._unreleased.setdefault(layer, []).append((slot, weakref.ref(stash)))
        return Saved(layer, stash, stash.add(tensor))

    @torch._disable_dynamo
    def _unpack(self, saved: Saved) -> Tensor:
        layer, holder, view = saved
        if self._away and self._lookahead is not None:
            for ahead in sorted(self._away, reverse=True):
                if ahead >= layer - self._lookahead:
                    self.start_reload(ahead)
        return holder.get() if isinstance(holder, SavedTensor) else holder.get(view)

    def _is_activation(self, tensor: Tensor) -> bool:
        """Of a kind that a storage's bytes say all about, and no view of a parameter."""
        return (
            type(tensor) is Tensor
            and tensor.device == self._shared.link.device
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and not isinstance(tensor._base, torch.nn.Parameter)
        )

    def _copy(self, stash: Stash) -> bool:
        try:
            stash.start_offload()
        except PoolFull:
            if not self._shared.may_overflow:
                raise
            return False
        self._shared.moved += stash.size
        return True

    def _checked(self, layer: int) -> int:
        if not 0 <= layer <= self._newest:
            raise IndexError(f"layer {layer} has not run in this pass; {self._newest + 1} have")
        return layer

    @staticmethod
    def _stashes(entries: Any) -> Iterator[tuple[Slot, Stash]]:
        """Those whose part of the graph is still alive."""
        return ((slot, stash) for slot, ref in entries if (stash := ref()) is not None)
