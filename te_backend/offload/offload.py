"""Activation offload for any sequence of torch layers."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from te_backend.offload.forward_pass import ForwardPass, Shared
from te_backend.offload.host_copier import copier_for
from te_backend.offload.plan import fixed_plan, hidden_plan
from te_backend.offload.pool import shared_pool


class Summary(NamedTuple):
    """Totals over the forward passes since the last summary, and the backward passes since.

    Attributes:
        bytes_moved: Copied to the host.
        bytes_skipped: Saved by offloaded layers, but left on the device: small, or still in use.
        seconds_stalled: How long computation waited for copies.
        pinned_bytes: The size of the pool now.
    """

    passes: int
    bytes_moved: int
    bytes_skipped: int
    seconds_stalled: float
    pinned_bytes: int


class ActivationOffload:
    """Moves what `layers` save for backward to pinned host memory. No result changes by a bit.

    Run each forward call inside `with offload.forward_pass():`, and backward after it as usual.

    Args:
        layers: The modules whose saved tensors may be offloaded, in the order in which they run.
        offloaded: How many of the first layers to offload; "auto" for as much as the link to the
            host can hide; or "manual", to take the steps yourself.
        min_elements: Smaller storages stay.
        max_pinned_bytes: Needing more is an error. By default, this GPU's share of half the
            machine's memory.
        double_buffering: Reloads one layer further ahead, at the cost of that layer's memory.
        retain_pinned_buffers: Keeps pinned memory in the pool even when it lies idle.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module],
        offloaded: int | Literal["auto", "manual"],
        *,
        min_elements: int = 1 << 18,
        max_pinned_bytes: int | None = None,
        double_buffering: bool = False,
        retain_pinned_buffers: bool = False,
    ) -> None:
        self._layers = list(layers)
        count = len(self._layers)
        if offloaded not in ("auto", "manual") and not (
            type(offloaded) is int and 0 <= offloaded <= count
        ):
            raise ValueError(
                f"cannot offload {offloaded!r} layers; choose 0 to {count}, 'auto' or 'manual'"
            )
        if min_elements < 0 or (max_pinned_bytes is not None and max_pinned_bytes < 1):
            raise ValueError("min_elements must be 0 or more, and max_pinned_bytes 1 or more")
        self._mode, self._min_elements = offloaded, min_elements
        self._pool_settings = (max_pinned_bytes and int(max_pinned_bytes), retain_pinned_buffers)
        self._double_buffering = double_buffering
        # Until it has measured, "auto" takes all it can, since the model may need that to fit.
        most = offloaded if isinstance(offloaded, int) else count - (offloaded == "auto")
        self._plan = fixed_plan(most, count)
        self._shared: Shared | None = None
        self._current: ForwardPass | None = None
        self._measured: ForwardPass | None = None
        self._must_measure = offloaded == "auto"
        self._passes, self._reported = 0, Summary(0, 0, 0, 0.0, 0)

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[ForwardPass]:
        """Each use has its own state, so any number of passes may await their backward."""
        current = self._begin_pass()
        with self._saving(current), contextlib.ExitStack() as stack:
            for index, layer in enumerate(self._layers):
                begin = partial(current._begin_layer, index)
                stack.enter_context(layer.register_forward_pre_hook(begin))
                if current._is_timed:  # after `begin`, which leaves out the wait for a release
                    mark = partial(current._mark, index)
                    stack.enter_context(layer.register_forward_pre_hook(mark))
                    stack.enter_context(layer.register_forward_hook(mark))
            yield current
            self._end_pass(current)

    def summary(self) -> Summary:
        """On a GPU, it waits for the work that has been launched."""
        before, shared = self._reported, self._shared
        if shared is not None:
            stalled = shared.link.seconds_stalled()
            self._reported = Summary(
                self._passes, shared.moved, shared.skipped, stalled, shared.pool.size
            )
        changes: list[Any] = [now - then for now, then in zip(self._reported, before, strict=True)]
        return Summary(*changes)._replace(pinned_bytes=self._reported.pinned_bytes)

    def _begin_pass(self) -> ForwardPass:
        if self._current is not None:
            raise RuntimeError("this offload is already in a forward pass; end that one first")
        shared, is_timed = self._prepare(), False
        lookahead = (
            None
            if self._mode == "manual"
            else max(self._plan.window - 1, 0) + self._double_buffering
        )
        if torch.is_grad_enabled():
            # The first pass tunes its kernels.
            is_timed = self._must_measure and self._passes > 0 and not shared.link.is_capturing()
            self._passes += 1
            shared.pool.begin_pass()
        return ForwardPass(shared, self._plan, lookahead, is_timed)

    @contextlib.contextmanager
    def _saving(self, current: ForwardPass) -> Iterator[None]:
        """What autograd saves inside belongs to that pass, which may be entered many times."""
        hooks = torch.autograd.graph.saved_tensors_hooks(current._pack, current._unpack)
        self._current = current
        try:
            with hooks if torch.is_grad_enabled() else contextlib.nullcontext():
                yield
        finally:
            self._current = None

    def _end_pass(self, current: ForwardPass) -> None:
        current._release_up_to(len(self._layers))
        if current._marks and len(current._marks) == len(self._layers):
            self._measured, self._must_measure = current, False

    def _select(self, selects: Callable[[Tensor], bool]) -> None:
        """Narrows what is offloaded from here on in the present pass."""
        if self._current is not None:
            self._current._selects = selects

    def _prepare(self) -> Shared:
        parameters = itertools.chain.from_iterable(layer.parameters() for layer in self._layers)
        first: Tensor | None = next(parameters, None)
        if first is None:
            first = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu")
        device = first.device
        if self._shared is None or self._shared.link.device != device:
            pool = shared_pool(device, *self._pool_settings)
            self._shared = Shared(
                copier_for(device), pool, self._min_elements, self._mode == "auto"
            )
            self._reported = Summary(self._passes, 0, 0, 0.0, 0)
        copier = self._shared.link
        if self._measured is not None and not copier.is_capturing():
            timed, self._measured = self._measured, None
            seconds = [timed._seconds_in(layer) for layer in range(len(self._layers))]
            rate = min(
                copier.bytes_per_second(to_host=True), 2 * copier.bytes_per_second(to_host=False)
            )
            self._plan = hidden_plan(timed._sizes, seconds, rate, self._plan.layers)
        return self._shared
