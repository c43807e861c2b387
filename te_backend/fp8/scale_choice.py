"""Which scale a pass gives a layer's input under delayed scaling.

Evaluation takes the one that a training pass in its place would, so that the two agree to the bit.
"""

import enum
from collections.abc import Sequence

import torch
from torch import Tensor

from te_backend.fp8 import untracked_writes
from te_backend.fp8.weight_snapshot import WeightSnapshot
from te_backend.ops.extension import is_capturing


class Scales(enum.Enum):
    HISTORY = enum.auto()  # the history's, which hold still within a step
    NEXT = enum.auto()  # those that the history will give once the next step is announced
    MEASURED = enum.auto()  # from the tensor's own amax, since nothing keeps the history current


class ScaleChoice:
    """A step in which the layer has trained ends at `end_step`, or at a torch optimizer's step.
    A loop that gave neither signal in its last step may update the weights by hand, so there the
    step is also over while the model's weights differ from those that it began with."""

    def __init__(self) -> None:
        self._announced_at: int | None = None  # This and the like count optimizer steps.
        self._opened_at: int | None = None  # at this step's first training pass
        self._snapshot: WeightSnapshot | None = None  # from that pass
        self._offered: WeightSnapshot | None = None  # of the model, when the step was announced
        self._was_signalled = False  # whether the last step's end was
        self._is_end_promised = False  # by whoever announced the step
        self.reset()

    def begin_step(self, snapshot: WeightSnapshot | None = None) -> None:
        """There is no `snapshot` if the caller will `end_step`."""
        self._close(is_signalled=self._opened_at != untracked_writes.optimizer_steps)
        self._announced_at, self._missed_a_step = untracked_writes.optimizer_steps, False
        self._is_end_promised = snapshot is None
        # It holds the whole model's weights, which a copy or a pickle of this layer would take.
        self._offered = None if self._was_signalled else snapshot

    @property
    def will_be_ended(self) -> bool:
        return self._announced_at is not None and self._is_end_promised

    def end_step(self) -> None:
        self._close(is_signalled=True)

    def move(self, device: torch.device) -> None:
        if self._snapshot:
            self._snapshot.move(device)

    def reset(self) -> None:
        self._close(self._was_signalled)
        self._missed_a_step = False
        self._trained_at: int | None = None
        self._learnt_in_eval_at: int | None = None

    def of_pass(
        self, weights: Sequence[Tensor], *, trains: bool, may_watch: bool, ranks_agree: bool
    ) -> Scales:
        """`may_watch` says that a change of weights can end the step, and `ranks_agree` that all
        who must would find the same `NEXT` scales."""
        step = untracked_writes.optimizer_steps
        if self._opened_at not in (None, step):
            self.end_step()
        is_over = bool(may_watch and self._snapshot and self._snapshot.differs(self, trains))
        if trains:
            self._note_training(weights if may_watch else (), is_over)
        elif self._learnt_in_eval_at not in (None, step):
            return Scales.MEASURED
        is_announced = self._announced_at is not None
        # Evaluation ends no step, since the weights may have been swapped in for it alone.
        if is_announced and not is_over and step in (self._opened_at, self._announced_at):
            return Scales.HISTORY
        is_stale = self._missed_a_step or (is_over and not trains and not is_announced)
        # A graph would replay these scales in all later steps.
        is_replayed = trains and is_capturing(weights[0].device)
        return Scales.NEXT if ranks_agree and not (is_stale or is_replayed) else Scales.MEASURED

    def note_unrecorded_weight_grad(self) -> None:
        """A model may be trained in eval mode, to turn dropout off. Its history then goes stale."""
        step = untracked_writes.optimizer_steps
        if self._learnt_in_eval_at is None and self._trained_at != step:
            self._learnt_in_eval_at = step

    def _note_training(self, own_weights: Sequence[Tensor], is_over: bool) -> None:
        step = untracked_writes.optimizer_steps
        self._trained_at, self._learnt_in_eval_at = step, None
        if is_over:
            self._close(is_signalled=False)
        if self._opened_at is None:
            self._opened_at = step
            if not (self._was_signalled or self._missed_a_step):
                is_announced = self._announced_at is not None
                self._snapshot = self._offered if is_announced else WeightSnapshot(own_weights)
                if self._snapshot:
                    self._snapshot.take(self)

    def _close(self, is_signalled: bool) -> None:
        if self._opened_at is not None:
            self._was_signalled, self._missed_a_step = is_signalled, self._announced_at is None
            self._announced_at = self._opened_at = self._snapshot = self._offered = None
