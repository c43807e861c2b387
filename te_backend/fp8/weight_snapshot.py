"""Tells that a loop has updated its weights by hand, which nothing else would announce."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.untracked_writes import state_of
from te_backend.ops.checksum import checksums
from te_backend.ops.extension import is_capturing


class WeightSnapshot:
    """The checksums of trainable weights, which tell an update from a read of `.data`, and from a
    swap that has been undone. A model's layers share one, so a frozen layer sees the update too."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = [*weights]
        self._is_taken = self._answer = self._was_for_training = False
        self._askers: set[int] = set()

    def take(self, asker: object) -> None:
        """Comes at each layer's first training pass in the step. The earliest counts."""
        self._askers.add(id(asker))
        if not self._is_taken:
            self._is_taken = self._was_for_training = True
            self._weights = [*filter(_can_be_updated, self._weights)]
            self._states, self._versions = self._current_states(), self._current_versions()
            self._sums = _checksums_of(self._weights)

    def move(self, device: torch.device) -> None:
        if self._is_taken and self._sums is not None and device.type != "meta":
            self._sums = self._sums.to(device)

    def differs(self, asker: object, trains: bool) -> bool:
        """One comparison serves a pass over the model, which is over when a layer asks again."""
        if id(asker) in self._askers or trains != self._was_for_training:
            self._askers.clear()
            self._answer, self._was_for_training = self._compare(trains), trains
        self._askers.add(id(asker))
        return self._answer

    def _compare(self, trains: bool) -> bool:
        """Reading waits for the device, so a training pass needs a sign that they were touched."""
        states = self._current_states()
        if trains and states == self._states:
            return False
        if self._sums is None or (sums := _checksums_of(self._weights)) is None:
            return self._versions != self._current_versions()
        if not torch.equal(sums, self._sums.to(sums.device)):
            return True
        self._states = states
        return False

    def _current_states(self) -> list[object]:
        return [
            one.store.state() if isinstance(one, Fp8Parameter) else state_of(one)
            for one in self._weights
        ]

    def _current_versions(self) -> list[int]:
        return [one._version for one in self._weights]


def _can_be_updated(weight: Tensor) -> bool:
    """FSDP's shards are left out, since its `finish_grad_sync` ends each step."""
    is_whole = type(weight) is nn.Parameter or isinstance(weight, Fp8Parameter)
    return is_whole and weight.requires_grad and not weight.is_inference()


def _checksums_of(weights: Sequence[Tensor]) -> Tensor | None:
    """None for weights without memory, and in a CUDA graph, whose replays nobody would compare."""
    parts = [part for weight in weights for part in _memory_of(weight)]
    if not parts or any(map(is_capturing, devices := {part.device: None for part in parts})):
        return None
    if any(part.is_meta or not part.untyped_storage().nbytes() for part in parts):
        return None
    sums = [checksums([_words(one) for one in parts if one.device == place]) for place in devices]
    return torch.cat([one.to(parts[0].device) for one in sums])


def _memory_of(weight: Tensor) -> tuple[Tensor, ...]:
    if isinstance(weight, Fp8Parameter):
        return weight.store.bytes, weight.store.scale_inv
    return (weight.detach(),) if weight.numel() else ()


def _words(part: Tensor) -> Tensor:
    flat = part.contiguous().view(-1)
    is_ragged = flat.itemsize == 1 and (flat.numel() % 2 or flat.storage_offset() % 2)
    return flat.to(torch.int16) if is_ragged else flat.view(torch.int16)
