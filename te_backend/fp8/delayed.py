"""The amax histories of delayed scaling.

Scales change only between steps. Within a step a cast only raises a running maximum, so a forward
pass that is recomputed gives the same bits and records nothing new.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.fp8.recipes import DelayedScaling
from te_backend.ops.extension import is_capturing
from te_backend.ops.operand import Scaling
from te_backend.ops.scale_update import update_scales
from te_backend.parallel.collectives import Pending, largest_amax


class Board(Protocol):
    """Where ranks leave a step's amax for each other, as in `amax_board.py`."""

    def post_in_backward(self) -> None: ...
    def post_after_frozen_forward(self) -> None: ...
    def read(self, reader: "AmaxHistory") -> None: ...


class AmaxHistory:
    """The state of one tensor, with a slot for each group of its rows. It is no buffer, so
    `module.bfloat16()` leaves it in FP32."""

    def __init__(self, recipe: DelayedScaling, group: dist.ProcessGroup | None, slots: int) -> None:
        self.recipe = recipe
        self.group = group
        self.pool: Pool | None = None
        self.board: Board | None = None  # in a step whose ranks may never meet to reduce
        self.recorded = torch.zeros(slots, dtype=torch.float32, device="cpu")  # in this step
        self.expected = torch.zeros_like(self.recorded)  # zero until there is a history
        self.entries = self.recorded.new_zeros(slots, recipe.history_length)  # newest first
        self.has_recorded = False
        self.known_to_expect = False
        self.is_reduced = True  # whether `recorded` is known to be the same on all ranks
        self.is_pending = False  # whether a pass has recorded since ranks last met to reduce
        self._waits = 0

    def under(self, recipe: DelayedScaling) -> "AmaxHistory":
        """This history, or one with the same entries if the recipe is another."""
        if recipe == self.recipe:
            return self
        other = AmaxHistory(recipe, self.group, len(self.recorded))
        other.move(self.recorded.device)
        for slot in range(len(self.recorded)):
            other.restore(self.state(slot), slot)
        other.is_reduced, other.is_pending = self.is_reduced, self.is_pending
        return other

    def is_worth_reading(self) -> bool:
        """Asked once a step. Ever more rarely true, since an expert may never get a token."""
        if self.known_to_expect or not self.has_recorded:
            return False
        self._waits += 1
        return self._waits.bit_count() == 1

    def scaling(self, current: Scaling, record: bool, must_measure: bool) -> Scaling:
        """`current` made delayed. It goes on measuring until the host knows of a history."""
        if record:
            self.has_recorded, self.is_reduced, self.is_pending = True, False, True
            if self.board:
                self.board.post_in_backward()
        recorded = self.recorded if record else None
        measure = must_measure or not self.known_to_expect
        return Scaling(
            current.dtype,
            current.granularity,
            measure=measure,
            expected=self.expected,
            record=recorded,
        )

    def next_scaling(self, current: Scaling, recorded: Tensor) -> Scaling:
        """As `scaling` will be after an update with `recorded`. The history is not disturbed."""
        expected = self.next_expected(recorded)
        return Scaling(current.dtype, current.granularity, measure=True, expected=expected)

    def next_expected(self, recorded: Tensor) -> Tensor:
        recorded, entries, expected = (
            tensor.clone() for tensor in (recorded, self.entries, self.expected)
        )
        most_recent = self.recipe.algorithm == "most_recent"
        update_scales(recorded, entries, expected, self.recipe.margin, most_recent)
        return expected

    def catch_up(self) -> None:
        """Takes in the amax that other ranks have posted in this step."""
        if self.board:
            self.board.read(self)

    def wait_for_amax(self) -> None:
        """Ends an asynchronous update. It comes before anything reads or writes the state."""
        if self.pool is not None and self.pool.reduction is not None:
            self.pool.wait_for_amax()

    def move(self, device: torch.device) -> None:
        self.wait_for_amax()
        if device != self.recorded.device and device.type != "meta":
            self.pool = None
            self.recorded, self.expected, self.entries = (
                tensor.to(device) for tensor in (self.recorded, self.expected, self.entries)
            )

    def reset(self) -> None:
        self.wait_for_amax()
        for tensor in (self.recorded, self.expected, self.entries):
            tensor.zero_()
        self.has_recorded = self.known_to_expect = self.is_reduced = self.is_pending = False
        self.board, self._waits = None, 0

    def state(self, slot: int) -> Tensor:
        """A copy of this step's amax, and then of the entries."""
        self.wait_for_amax()
        return torch.cat([self.recorded[slot : slot + 1], self.entries[slot]])

    def restore(self, state: Tensor, slot: int) -> None:
        """Takes a `state` of any length, in place, since a captured graph holds these addresses.

        It follows `reset`, so `known_to_expect` is false. That costs one step's measuring and
        changes no bit, and ranks that share a layer agree on it whatever each was given.
        """
        entries, given = self.entries[slot], state.detach()[1 : 1 + self.recipe.history_length]
        self.recorded[slot].copy_(state.detach()[0])
        entries[: len(given)].copy_(given)
        amax = entries[0] if self.recipe.algorithm == "most_recent" else entries.max()
        self.expected[slot].copy_(amax * 2.0**self.recipe.margin)


class Pool:
    """Histories stored side by side, so that one collective and one launch update them all."""

    def __init__(self, members: Sequence[AmaxHistory]) -> None:
        if is_capturing(members[0].recorded.device):
            raise RuntimeError(
                "delayed scaling is set up in the first step; run one before capturing a CUDA graph"
            )
        self.members = members
        self.reduction: Pending | None = None
        for member in members:
            member.wait_for_amax()
        with torch.inference_mode(mode=False):
            self.recorded: Tensor = torch.cat([member.recorded for member in members])
            self.expected: Tensor = torch.cat([member.expected for member in members])
            self.entries: Tensor = torch.cat([member.entries for member in members])
            self._slots = [len(member.recorded) for member in members]
            shares = (t.split(self._slots) for t in (self.recorded, self.expected, self.entries))
            for member, *own in zip(members, *shares, strict=True):
                member.pool = self
                member.recorded, member.expected, member.entries = own

    def update(self, asynchronous: bool = False) -> None:
        """If `asynchronous`, it only starts the reduction, and the first use of a scale ends it."""
        self.wait_for_amax()
        group = self.members[0].group
        if group is not None and group.size() > 1:
            self.reduction = largest_amax(self.recorded, group)
        else:
            self.reduction = Pending(self.recorded)
        if not asynchronous or is_capturing(self.recorded.device):
            self.wait_for_amax()

    def wait_for_amax(self) -> None:
        if self.reduction is None:
            return
        recorded, self.reduction = self.reduction.wait(), None
        recipe = self.members[0].recipe
        most_recent = recipe.algorithm == "most_recent"
        update_scales(recorded, self.entries, self.expected, recipe.margin, most_recent)

        # The kernels pick the right amax by themselves. This read, which stops once every history
        # has an entry, only lets the host drop the measuring pass. Ranks that share a layer drop it
        # in the same step, whatever their other layers do.
        may_read = not is_capturing(self.expected.device)
        if any(waiting := [may_read and m.is_worth_reading() for m in self.members]):
            amaxes = self.expected.cpu().split(self._slots)
            for member, amax in compress(zip(self.members, amaxes, strict=True), waiting):
                member.known_to_expect, member.has_recorded = bool(amax.all()), False


def update_histories(histories: Iterable[AmaxHistory], asynchronous: bool) -> None:
    alike: dict[object, list[AmaxHistory]] = defaultdict(list)
    for history in histories:
        history.is_pending = False
        alike[history.recipe, history.group, history.recorded.device].append(history)
    for members in alike.values():
        pool = members[0].pool
        if pool is None or pool.members != members or any(m.pool is not pool for m in members):
            pool = Pool(members)
        pool.update(asynchronous)


def share_recorded(histories: Iterable[AmaxHistory]) -> None:
    """Reduces this step's amax ahead of time, so that one rank can save or score by itself. The
    next update takes the same maximum again, so no bit changes. Every rank of a group must call."""
    shared: dict[dist.ProcessGroup, list[Tensor]] = defaultdict(list)
    for history in histories:
        history.wait_for_amax()
        history.is_reduced, history.is_pending = True, False
        if history.group is not None and history.group.size() > 1:
            shared[history.group].append(history.recorded)
    for group, recorded in shared.items():
        amax = torch.cat(recorded)
        if amax.is_cpu and dist.get_backend(group) == "nccl":  # the model is parked on the CPU
            amax = amax.cuda()
        amax = largest_amax(amax, group).wait().to(recorded[0].device)
        torch._foreach_copy_(recorded, amax.split([len(own) for own in recorded]))
