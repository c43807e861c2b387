"""Which scale a pass gives a layer's input under delayed scaling.

Evaluation takes the one that a training pass in its place would, so that the two agree to the bit.
"""

import enum

from torch import Tensor, nn

from te_backend.fp8 import untracked_writes
from te_backend.ops.extension import is_capturing


class Scales(enum.Enum):
    HISTORY = enum.auto()  # the history's, which hold still within a step
    NEXT = enum.auto()  # those that the history will give once the next step is announced
    MEASURED = enum.auto()  # from the tensor's own amax, since nothing keeps the history current


class ScaleChoice:
    """A step ends when the layer has trained in it and its weight may then have been updated."""

    def __init__(self) -> None:
        self._announced_at: int | None = None  # This and the like count optimizer steps.
        self._trained_with: object = None  # the weight's state in this step's first training pass
        self._data: untracked_writes.DataWatch | None = None  # from that pass on
        self.reset()

    def begin_step(self) -> None:
        self._announced_at = untracked_writes.optimizer_steps
        self._trained_with, self._data, self._missed_a_step = None, None, False

    def end_step(self) -> None:
        if self._trained_with is not None:
            self._missed_a_step = self._announced_at is None
            self._announced_at = self._trained_with = self._data = None

    def reset(self) -> None:
        self.end_step()
        self._missed_a_step = False
        self._trained_at: int | None = None
        self._learnt_in_eval_at: int | None = None

    def of_pass(
        self, weight: Tensor, *, trains: bool, gathers: bool, ranks_agree: bool, is_resident: bool
    ) -> Scales:
        """`ranks_agree` says that all who must would find the same `NEXT` scales. A weight
        `is_resident` unless it is gathered anew for each pass, as under FSDP."""
        step = untracked_writes.optimizer_steps
        # Ranks that gather must end a step together, whatever one of them does to its shard.
        watched = None if gathers else weight
        has_changed = self._trained_with not in (None, self._state_of(watched))
        if has_changed or (self._data and self._data.has_seen_write()):
            self.end_step()
        if trains:
            self._trained_at, self._learnt_in_eval_at = step, None
            if self._trained_with is None:
                untracked_writes.start_counting()
                self._trained_with = self._state_of(watched)
                if is_resident and self._announced_at is not None and type(watched) is nn.Parameter:
                    self._data = untracked_writes.DataWatch.of(watched)
        elif self._learnt_in_eval_at not in (None, step):
            return Scales.MEASURED
        if self._announced_at is not None and (self._trained_with or self._announced_at == step):
            return Scales.HISTORY
        # A graph would replay these scales in all later steps.
        is_current = not (self._missed_a_step or (trains and is_capturing(weight.device)))
        return Scales.NEXT if is_current and ranks_agree else Scales.MEASURED

    def note_unrecorded_weight_grad(self) -> None:
        """A model may be trained in eval mode, to turn dropout off. Its history then goes stale."""
        step = untracked_writes.optimizer_steps
        if self._learnt_in_eval_at is None and self._trained_at != step:
            untracked_writes.start_counting()
            self._learnt_in_eval_at = step

    def _state_of(self, weight: Tensor | None) -> tuple[int, object]:
        """`.data` may only have been read, which must not disturb a step that was announced."""
        step = untracked_writes.optimizer_steps
        if not isinstance(weight, nn.Parameter) or weight.is_inference():
            return step, None
        if self._announced_at is None and type(weight) is nn.Parameter:
            return step, untracked_writes.state_of(weight)
        return step, weight._version
