"""The FP8 forms of one weight, made once a step, or once for all if it is frozen."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.fp8 import untracked_writes, weight_state
from te_backend.fp8.fp8_parameter import Fp8Parameter
from te_backend.fp8.weight_audit import WeightAudit
from te_backend.fp8.weight_store import WeightStore
from te_backend.ops.cast import cast, cast_stack
from te_backend.ops.extension import is_capturing
from te_backend.ops.operand import EMPTY, Operand, Request, Scaling
from te_backend.ops.quantized import (
    E4M3,
    BorrowedFp8,
    Fp8Matrix,
    Granularity,
    blocks,
    grouped_layout,
    layout_of,
)
from te_backend.ops.transpose import transpose

# Each cast whose frozen copy a CUDA graph reads, with its weight.
FrozenCopies = dict["WeightCast", Any]
_refreshed: list[FrozenCopies] = []


@contextlib.contextmanager
def refreshed_before_replays(copies: FrozenCopies) -> Iterator[None]:
    """A graph captured inside leaves out the casts of frozen weights, and notes them in `copies`.
    The caller must `refresh` those before each replay."""
    _refreshed.append(copies)
    try:
        yield
    finally:
        _refreshed.pop()


class WeightCast:
    """A CUDA graph can change a weight without a trace. So the copy of a weight that trains is
    reused only between the training passes of a step that was announced."""

    def __init__(self, scaling: Scaling) -> None:
        self.scaling = scaling
        self._announced_at: int | None = None  # as a count of optimizer steps
        self._copy = EMPTY
        self._made_from: object = None
        self._watch = weight_state.BufferWatch()  # It counts only while there is a `_made_from`.
        self.has_learnt = False  # whether any pass has wanted the weight's gradient
        self._rests_on: object = None  # the state of a resting weight that `_copy` was made from
        self._is_written_by_graph = False
        self._audit = WeightAudit()

    def if_unchanged(self, weight: Any) -> Operand | None:
        """The copy that `of` has made in this step, if a quick look shows that it is current."""
        if self._made_from is None or self._announced_at != untracked_writes.optimizer_steps:
            return None
        members = self._members(weight)
        is_current = self._watch.sees_no_change(members) and self._may_reuse(members)
        return self._copy if is_current else None

    def of_resting(self, weight: Any, transposed: bool, trains: bool) -> Operand | None:
        """The copy of a weight that is frozen, or in inference mode, which outlasts steps."""
        members = self._members(weight)
        if not trains and isinstance(members[0], Fp8Parameter):  # A copy would double its memory.
            return None
        states = weight_state.resting_states(members, self.has_learnt)
        # Under saved-tensor hooks, backward has aliases of autograd's that forward did not find.
        was_checked = transposed and states == self._rests_on
        if states is None or not (was_checked or weight_state.have_no_aliases(members)):
            self._rests_on = None
            return None
        if self._is_written_by_graph:
            return None
        has_transposed = self._copy.transposed is not None
        is_current = states == self._rests_on and (has_transposed or not transposed)
        if is_capturing(members[0].device):  # A replay would skip this check.
            # Whatever has just written it may be part of this graph, whose replays leave no trace.
            self._is_written_by_graph = self._rests_on not in (None, states)
            can_refresh = self._announced_at is not None and not isinstance(weight, Fp8Parameter)
            if not (_refreshed and can_refresh and is_current):
                return None
            _refreshed[-1][self] = weight
            return self._copy
        if not (is_current and self._audit.allows_reuse(members, trains, self._copy.rowwise)):
            self._recast(weight, transposed or has_transposed)
            self._audit.note_pass()
            self._audit.note_cast(members, is_frozen=True)
            self._rests_on = states
        return self._copy

    def afresh(self, weight: Any, transposed: bool) -> Operand:
        return self._cast(weight, Request.one_layout(self.scaling, transposed), EMPTY)

    def of(self, weight: Any, transposed: bool = False) -> Operand:
        if self._announced_at == untracked_writes.optimizer_steps and self._keep_current(weight):
            return self._copy
        return self.afresh(weight, transposed)

    def _keep_current(self, weight: Any) -> bool:
        """Casts the copy again if the weight has changed. False if a change might not show."""
        members = self._members(weight)
        if (source := self._source(weight)) is None:
            return False
        if source != self._made_from or not self._may_reuse(members):
            if not all(map(weight_state.can_follow_aliases, members)):
                return False
            self._recast(weight, transposed=True)
            self._audit.note_pass()
            self._audit.note_cast(members)
            self._made_from = source
        self._watch = weight_state.BufferWatch(members)
        return True

    def _may_reuse(self, members: Sequence[Tensor]) -> bool:
        """Asked once torch shows no change."""
        is_refreshed = bool(_refreshed) and is_capturing(members[0].device)
        return is_refreshed or self._audit.allows_reuse(members)

    def _recast(self, weight: Any, transposed: bool) -> None:
        """In place, since a captured graph may hold these addresses."""
        request = Request(rowwise=True, transposed=transposed, scaling=self.scaling)
        with torch.inference_mode(mode=False), torch.no_grad():
            self._copy = self._cast(weight, request, self._copy)
        weight_state.seal(self._members(weight))
        self._made_from = self._rests_on = None

    def refresh(self, weight: Any, trains: bool) -> None:
        """Brings the reused copy up to date, ahead of a graph that reads it."""
        # The graph reads a copy even of experts that are stored in FP8.
        trains |= isinstance(self._members(weight)[0], Fp8Parameter)
        if self._announced_at is None or self.of_resting(weight, transposed=False, trains=trains):
            return
        if not self._keep_current(weight):
            self._recast(weight, transposed=True)

    def begin_step(self, microbatches: int | None) -> None:
        self._announced_at = untracked_writes.optimizer_steps
        self._audit.begin_step(microbatches)
        self.invalidate()

    def invalidate(self) -> None:
        self._made_from = None

    def move(self, device: torch.device) -> None:
        self.invalidate()
        if self._copy.rowwise is not None and self._copy.rowwise.buffer.device != device:
            self.release()

    def release(self) -> None:
        """Frees the copies. No captured graph may hold them."""
        self.invalidate()
        self._copy, self._rests_on = EMPTY, None
        self._audit.release()

    def _members(self, weight: Any) -> Sequence[Tensor]:
        return (weight,)

    def _source(self, weight: Any) -> object:
        """What changes when the weight does. None if nothing would."""
        states = [*map(weight_state.state_within_step, self._members(weight))]
        return None if None in states else (states, untracked_writes.optimizer_steps)

    def _cast(self, weight: Any, request: Request, into: Operand) -> Operand:
        return cast(weight.contiguous(), request, into)


class StackCast(WeightCast):
    """For a sequence of weights, one for each group, whose forms are those of `cast_stack`."""

    def _members(self, weight: Sequence[Tensor]) -> Sequence[Tensor]:
        return weight

    def _cast(self, weight: Sequence[Tensor], request: Request, into: Operand) -> Operand:
        stores = [one.store for one in weight if isinstance(one, Fp8Parameter)]
        if len(stores) < len(weight):
            plain = [
                one.clone() if isinstance(one, Fp8Parameter) else one.contiguous() for one in weight
            ]
            return cast_stack(plain, request, into)
        return Operand(
            rowwise=_stack(stores, into.rowwise, transposed=False) if request.rowwise else None,
            transposed=(
                _stack(stores, into.transposed, transposed=True) if request.transposed else None
            ),
        )


class Fp8ParameterCast(WeightCast):
    """For a weight that is stored in FP8. The forward GEMM reads its bytes where they lie, unless
    they need padding. The transpose is copied when first needed, so inference has none."""

    def __init__(self, replaced: WeightCast) -> None:
        super().__init__(replaced.scaling)
        self._forms: dict[bool, Operand] = {}  # both by whether they are transposed
        self._current: set[bool] = set()
        self._state: object = None  # of the weight, when the current forms were made
        self._has_copy = False  # whether one of those is more than a view of the bytes

    def of(self, weight: Tensor, transposed: bool = False) -> Operand:
        if not isinstance(weight, Fp8Parameter):  # autocast has converted it, or it was replaced
            return super().of(weight, transposed)
        if not _is_whole(weight):
            return self.afresh(weight, transposed)
        state = weight_state.state_within_step(weight)
        is_same = state is not None and state == self._state
        if not is_same or (self._has_copy and not self._may_reuse((weight,))):
            self._current, self._state, self._has_copy = set(), state, False
        if not self._has_copy:
            self._audit.note_pass()
        return self._current_form(weight, transposed)

    def _current_form(self, weight: Fp8Parameter, transposed: bool) -> Operand:
        if transposed not in self._current:
            # Written in place, since a captured graph may hold these addresses.
            with torch.inference_mode(mode=False):
                form = _form(weight.store, transposed, self._forms.get(transposed, EMPTY))
            self._forms[transposed] = form
            self._current.add(transposed)
            is_kept_copy = self._state is not None and not isinstance(form.rowwise, BorrowedFp8)
            if is_kept_copy and not self._has_copy:
                self._has_copy = True
                self._audit.note_cast((weight,))
        return self._forms[transposed]

    def refresh(self, weight: Tensor, trains: bool) -> None:
        if not isinstance(weight, Fp8Parameter):
            super().refresh(weight, trains)
        elif self._forms and _is_whole(weight):
            self.of(weight, next(iter(self._forms)))
            for transposed in self._forms:
                self._current_form(weight, transposed)

    def invalidate(self) -> None:
        super().invalidate()
        self._state = None  # so that the graph of a whole iteration holds the copying

    def move(self, device: torch.device) -> None:
        super().move(device)
        if any(_matrix_in(form).buffer.device != device for form in self._forms.values()):
            self.release()

    def release(self) -> None:
        super().release()
        self._forms.clear()

    def _cast(self, weight: Tensor, request: Request, into: Operand) -> Operand:
        if not isinstance(weight, Fp8Parameter):
            return super()._cast(weight, request, into)
        if not _is_whole(weight):
            return super()._cast(weight.clone(), request, into)
        store, (_, rowwise, transposed, *_) = weight.store, into
        if request.rowwise:
            rowwise = _form(store, False, Operand(rowwise=rowwise)).rowwise
        if request.transposed:
            transposed = _form(store, True, Operand(transposed=transposed)).transposed
        return Operand(rowwise=rowwise, transposed=transposed)


def _is_whole(weight: Fp8Parameter) -> bool:
    return weight.shape == weight.store.bytes.shape and weight.is_contiguous()


def _stack(stores: Sequence[WeightStore], old: Fp8Matrix | None, *, transposed: bool) -> Fp8Matrix:
    source = torch.stack([store.bytes for store in stores])
    count, rows, cols = source.shape
    granularity = stores[0].granularity
    layout = grouped_layout(count, count * blocks(rows), cols, E4M3, granularity, transposed)
    matrix = old or Fp8Matrix(source.new_zeros(layout.size), layout)
    data = matrix.data.view(torch.uint8)
    (data.t() if transposed else data).unflatten(0, (count, -1))[:, :rows, :cols].copy_(source)
    _write_scales(torch.cat([store.scale_inv for store in stores]), matrix, transposed)
    return matrix


def _write_scales(scale_inv: Tensor, matrix: Fp8Matrix, transposed: bool) -> None:
    """The scales of a weight's tiles are transposed along with it."""
    layout = matrix.layout
    if transposed and layout.granularity is Granularity.TILE:
        scale_inv = scale_inv.t()[: blocks(layout.rows)]
        scale_inv = F.pad(scale_inv, (0, layout.scales_shape[1] - scale_inv.shape[1]), value=1)
    matrix.scale_inv.copy_(scale_inv)


def _matrix_in(form: Operand) -> Fp8Matrix:
    matrix = form.rowwise or form.transposed
    assert matrix is not None
    return matrix


def _borrowed(store: WeightStore) -> BorrowedFp8 | None:
    """The store's bytes as kernels read them, unless they need padding."""
    source, (rows, cols) = store.bytes, store.bytes.shape
    layout = layout_of(rows, cols, E4M3, store.granularity)
    if source.shape != layout.padded_shape or source.data_ptr() % 16:
        return None
    return BorrowedFp8.of(source.view(-1), store.scale_inv, layout)


def _form(store: WeightStore, transposed: bool, old: Operand) -> Operand:
    source = store.bytes.t() if transposed else store.bytes
    rows, cols = source.shape
    layout = layout_of(rows, cols, E4M3, store.granularity)
    in_place = _borrowed(store)
    if in_place and not transposed:
        return Operand(rowwise=in_place)
    matrix = old.rowwise or old.transposed
    if matrix is None or isinstance(matrix, BorrowedFp8) or matrix.layout != layout:
        matrix = Fp8Matrix(source.new_zeros(layout.size), layout)
    if in_place and store.granularity is Granularity.TENSOR:
        return Operand(transposed=transpose(in_place, into=matrix))
    matrix.data.view(torch.uint8)[:rows, :cols].copy_(source)
    _write_scales(store.scale_inv, matrix, transposed)
    return Operand(transposed=matrix) if transposed else Operand(rowwise=matrix)
