"""Finds the writes to a weight that leave no trace in torch, and so would leave its copy stale.

A CUDA graph's replay is one, and so is any kernel that kept the weight's address. Only the values
can tell, so each forward pass that reuses a copy compares checksums on the device. A backward pass
compares nothing, since it must use the weight that its forward pass did.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from te_backend.fp8.backward_pass import at_end_of_backward, is_in_backward
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.ops.extension import current_capture, is_capturing
from te_backend.ops.fingerprint import Fingerprint, Report
from te_backend.ops.quantized import BorrowedFp8, Fp8Matrix

SAMPLE_STRIDE = 251  # It is prime, so that a sample meets all of a matrix's columns.
FREE_SEGMENTS = 512  # So few take no longer to read than the launch does.

_report = Report()
_failures = 0
_awaited: torch.cuda.Event | None = None  # It follows the comparisons of what may be a last pass.
_has_unawaited = False


class WeightAudit:
    """A pass compares everything, unless a schedule has promised a later one in the same step. It
    then compares a sample, which moves on each time."""

    def __init__(self) -> None:
        self._fingerprint: Fingerprint | None = None
        self._taken_at: int | None = None  # as a count of failures, each of which expires all
        self._microbatches: int | None = None
        self._capture: object = None  # the CUDA graph that holds the cast, if any
        self._passes = 0
        self._expects_reuse = True

    def __reduce__(self) -> tuple[object, ...]:
        """A copied or unpickled layer has other weights."""
        return WeightAudit, ()

    def begin_step(self, microbatches: int | None) -> None:
        self._expects_reuse = self._passes != 1
        self._microbatches, self._passes = microbatches, 0

    def note_pass(self) -> None:
        """For a pass that reuses no copy, and so does not ask `allows_reuse`."""
        self._passes += not is_in_backward()

    def note_cast(self, weights: Sequence[Tensor], is_frozen: bool = False) -> None:
        """Where steps have one pass, nothing would read the checksums, so none are taken."""
        self._taken_at, self._capture, memory = None, None, [*map(_memory_of, weights)]
        is_wanted = is_frozen or self._expects_reuse or self._passes > 1
        if is_capturing(memory[0].device):
            self._capture = current_capture(memory[0])
        elif is_wanted and Fingerprint.can_be_taken(memory):
            _watch_optimizers()
            self._fingerprint, self._taken_at = Fingerprint(memory, self._fingerprint), _failures

    def allows_reuse(
        self, weights: Sequence[Tensor], trains: bool = True, frozen: Fp8Matrix | None = None
    ) -> bool:
        """False if the weights must be cast again, since there is nothing to compare them with.

        Nothing may follow to raise for a `frozen` copy, so a stale one is made to give NaN.
        """
        if is_in_backward():
            raise_after_backward()
            return True
        fingerprint, first = self._fingerprint, _memory_of(weights[0])
        if is_capturing(first.device):  # Replays compare nothing, so each must cast.
            return self._capture == current_capture(first)
        if _report.flag.value:
            _fail()
        if self._taken_at != _failures or not (fingerprint and fingerprint.starts_at(first)):
            return False
        self._passes += 1
        is_scheduled = trains and self._microbatches is not None
        may_be_last = not is_scheduled or self._passes >= (self._microbatches or 0)
        stride = min(SAMPLE_STRIDE, fingerprint.segments_each)  # Each expert is in each sample.
        if may_be_last or fingerprint.segments <= FREE_SEGMENTS:
            stride = 1
        memory = weights if first is weights[0] else [*map(_memory_of, weights)]
        # A schedule's end raises, and the scales of a borrowed copy are the parameter's own.
        spoilt = None if is_scheduled or isinstance(frozen, BorrowedFp8) else frozen
        fingerprint.compare(memory, _report, (self._passes % stride, stride), spoilt)
        if trains and may_be_last:
            _note_unawaited(first.device)
        return True

    def release(self) -> None:
        self._fingerprint = self._taken_at = None


def raise_if_stale() -> None:
    """It waits only for the last forward pass, so a backward pass keeps the device busy."""
    global _has_unawaited
    if _has_unawaited and _awaited and not torch.cuda.is_current_stream_capturing():
        _awaited.synchronize()
    _has_unawaited = False
    if _report.flag.value:
        _fail()


def raise_after_backward() -> None:
    if _has_unawaited:
        at_end_of_backward(raise_if_stale)


@functools.cache
def _watch_optimizers() -> None:
    """No backward pass need cross a frozen layer whose output has been trained on."""
    register_optimizer_step_pre_hook(torch.compiler.disable(lambda *_: raise_if_stale()))


def _note_unawaited(device: torch.device) -> None:
    global _awaited, _has_unawaited
    _has_unawaited = True
    if device.type == "cuda":
        if _awaited is None or _awaited.device != device:
            _awaited = torch.cuda.Event()
        _awaited.record(torch.cuda.current_stream(device))


def _fail() -> None:
    global _failures
    if torch.cuda.is_initialized():  # Comparisons under way would report the same write again.
        torch.cuda.synchronize()
    _report.flag.value = 0
    _failures += 1
    raise RuntimeError(
        "a weight was written without torch's knowledge, as by a CUDA graph's replay or a kernel "
        "that kept its address, and a pass then used its older FP8 copy; discard that pass's "
        "results, and call torch.autograd.graph.increment_version(weights) after each such write"
    )


def _memory_of(weight: Tensor) -> Tensor:
    return weight.store.bytes if isinstance(weight, Fp8Parameter) else weight
