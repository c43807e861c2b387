"""The FP8 copies of one weight, cast once a step."""

import torch
from torch import Tensor

from te_backend.fp8 import optimizer_steps
from te_backend.ops.cast import cast
from te_backend.ops.operand import EMPTY, Operand, Request, Scaling


class WeightCast:
    """A weight can be changed through `.data` without a trace. So a copy is reused only once
    somebody has begun to announce steps; until then, every use casts afresh."""

    def __init__(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self.may_reuse = True
        self._reuses = False
        self._copy = EMPTY
        self._made_from: tuple[int, int, int] | None = None

    def of(self, weight: Tensor, transposed: bool = False) -> Operand:
        if not (self._reuses and isinstance(weight, torch.nn.Parameter)):
            request = Request(False, not transposed, transposed, False, self._scaling)
            return cast(weight.contiguous(), request)
        source = (weight.data_ptr(), weight._version, optimizer_steps.count)
        if source != self._made_from:
            # Written in place, since a captured graph may hold these addresses.
            request = Request(False, True, True, False, self._scaling)
            with torch.inference_mode(False):
                self._copy = cast(weight.detach().contiguous(), request, into=self._copy)
            self._made_from = source
        return self._copy

    def refresh(self, weight: Tensor) -> None:
        """Brings the reused copy up to date, ahead of a graph that reads it."""
        if self._reuses:
            self.of(weight)

    def begin_step(self) -> None:
        self._reuses = self.may_reuse
        self.expire()

    def expire(self) -> None:
        self._made_from = None

    def move(self, device: torch.device) -> None:
        self.expire()
        if self._copy.rowwise is not None and self._copy.rowwise.buffer.device != device:
            self._copy = EMPTY
