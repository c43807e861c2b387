"""Which scale a pass gives a layer's input under delayed scaling.

Evaluation takes the one that a training pass in its place would, so that the two agree to the bit.
"""

import enum

from te_backend.fp8 import untracked_writes


class Scales(enum.Enum):
    HISTORY = enum.auto()  # the history's, which hold still within a step
    NEXT = enum.auto()  # those that the history will give once the next step is announced
    MEASURED = enum.auto()  # from the tensor's own amax, since nothing keeps the history current


class ScaleChoice:
    """Steps are named by the count of optimizer steps before them."""

    def __init__(self) -> None:
        self._announced_step: int | None = None
        self.reset()

    @property
    def has_begun(self) -> bool:
        return self._announced_step is not None

    def begin_step(self) -> None:
        self._announced_step = untracked_writes.optimizer_steps
        self._trains_unannounced = False

    def reset(self) -> None:
        self._trains_unannounced = False
        self._recorded_step: int | None = None
        self._unrecorded_step: int | None = None  # the first whose weights learnt in eval mode

    def of_pass(self, trains: bool, ranks_agree: bool) -> Scales:
        """`ranks_agree` says that all who must would find the same `NEXT` scales."""
        step = untracked_writes.optimizer_steps
        is_announced = step == self._announced_step
        if trains:
            self._trains_unannounced = not is_announced
            self._recorded_step, self._unrecorded_step = step, None
            return Scales.HISTORY if is_announced else Scales.MEASURED
        if self._trains_unannounced or self._unrecorded_step not in (None, step):
            return Scales.MEASURED
        if is_announced:
            return Scales.HISTORY
        return Scales.NEXT if ranks_agree else Scales.MEASURED

    def note_unrecorded_weight_grad(self) -> None:
        """A model may be trained in eval mode, to turn dropout off. Its history then goes stale."""
        step = untracked_writes.optimizer_steps
        if self._unrecorded_step is None and self._recorded_step != step:
            untracked_writes.start_counting()
            self._unrecorded_step = step
