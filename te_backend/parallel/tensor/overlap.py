"""The schedules, each written once for both transports.

Each is correct when its calls run one after another, as they do on the CPU, and on the GPU when all
streams share one hardware queue. For that queue's sake, a GEMM is always launched ahead of the
transfers that are to run beside it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from te_backend.ops.gemm import BoundGemm, Matrix, row_count, row_pieces
from te_backend.ops.operand import Operand, Request, Scaling
from te_backend.ops.quantized import BLOCK, blocks
from te_backend.ops.sum_parts import sum_parts
from te_backend.parallel.collectives import Pending
from te_backend.parallel.tensor.pace import Pace, run_lengths
from te_backend.parallel.tensor.ring import Piece, ahead, gather_pieces, sum_pieces
from te_backend.parallel.tensor.schedule import Schedule
from te_backend.parallel.tensor.shards import ROWWISE, ShardPiece, assembly_of, bytes_of, cast_shard
from te_backend.parallel.tensor.streams import Lanes
from te_backend.parallel.tensor.userbuffers import (
    ARRIVED,
    REST_ARRIVED,
    BufferSlot,
    Region,
    Userbuffers,
)

Sent = list[tuple[Any, Sequence[int]]]  # events, each with the peers whose puts it follows


class OverlappedAllGather:
    """An all-gather: around the ring if `matmul` comes first, and in bulk if `wait` does. In bulk
    it runs beside whatever was launched since it was made."""

    def __init__(
        self, userbuffers: Userbuffers, schedule: Schedule, shard: Tensor, request: Request
    ) -> None:
        self._userbuffers, self._schedule, self._rows = userbuffers, schedule, len(shard)
        self._assembly = assembly_of(shard, request, userbuffers.size)
        self._region = userbuffers.reserve(BufferSlot.GATHER, self._assembly.size)
        self._own = cast_shard(shard, request, userbuffers.largest)
        self._whole = self._assembly.view(self._region.memory, self._own)
        self._ready = userbuffers.streams.current().record_event()
        self._has_begun = False
        self._arrival: Any = None  # the event that `wait` has yet to wait for
        self._own_pieces = self._assembly.pieces  # those not yet copied into the whole

    def matmul(self, product: BoundGemm) -> Tensor:
        """Comes before `wait`, which may then give only the forms that a weight gradient reads."""
        userbuffers, rows, assembly = self._userbuffers, self._rows, self._assembly
        rank, size, streams = userbuffers.rank, userbuffers.size, userbuffers.streams
        pace = Pace.of(product, rows, assembly.first_bytes)
        lengths = run_lengths(size, pace, self._schedule.aggregate)
        own, *pieces = gather_pieces(rank, size, lengths)
        output = product.new_output(rows * size)

        def send(piece: Piece) -> Any:
            for distance in piece.distances:
                theirs = gather_pieces(ahead(rank, size, distance), size, lengths)
                among = next(each.ranks for each in theirs if rank in each.ranks)
                self._put(distance, assembly.first_pieces(among))
            return streams.puts.record_event()

        def multiply(piece: Piece) -> None:
            product.of(assembly.rows_of(self._whole, piece.ranks), output[piece.tokens(rows)])

        keeps_rows = self._whole.transposed is None and not assembly.has_row_scales
        if not keeps_rows:  # Nobody will read them after this product.
            self._own_pieces = [piece for piece in self._own_pieces if piece.form != ROWWISE]
        # cuBLASLt fits its tiles to a piece, and two such pieces slow each other. Block scales fix
        # the tiles' size, so their pieces leave SMs for the next to fill.
        with Lanes(streams, alternate=assembly.has_row_scales) as lanes:
            lanes.run(partial(product.of, self._own.matrix(), output[own.tokens(rows)]))
            self._open()
            sent = [send(piece) for piece in pieces]
            rest = self._put_to_all(assembly.rest) if assembly.rest else []
            if rest:  # Later, this copy would hold up the rest's signals on one hardware queue.
                self._put_own()
            for piece, event in zip(pieces, sent, strict=True):
                lanes.run(partial(multiply, piece), userbuffers.hand_over(event, piece.distances))
        if not keeps_rows:
            self._whole = self._whole._replace(rowwise=None)
        if rest:
            self._finish(rest, REST_ARRIVED)
        return output

    def wait(self) -> Operand:
        if not self._has_begun:
            self._open()
            self._finish(self._put_to_all(self._assembly.pieces), ARRIVED)
        self._put_own()
        if self._arrival is not None:
            self._userbuffers.streams.current().wait_event(self._arrival)
            self._arrival = None
        return self._whole

    def scaling(self) -> Scaling | None:
        return self._own.scaling

    def _open(self) -> None:
        assembly, self._has_begun = self._assembly, True
        self._userbuffers.open(self._ready, 1, BufferSlot.GATHER, assembly.size, *assembly.shape)
        self._put(1, assembly.common, is_common=True)

    def _put_to_all(self, pieces: Sequence[ShardPiece]) -> Sent:
        sent: Sent = []
        for distances in _last_apart(self._userbuffers.peers):
            for distance in distances:
                self._put(distance, pieces)
            sent.append((self._userbuffers.streams.puts.record_event(), distances))
        return sent

    def _finish(self, sent: Sent, phase: int) -> None:
        """On one hardware queue, the copy of this rank's share and the waits hold each other up.
        So the copy comes after all but the last wait, and runs beside the last put."""
        *earlier, last = sent
        for each in earlier:
            self._userbuffers.hand_over(*each, phase)
        self._put_own()
        self._arrival = self._userbuffers.hand_over(*last, phase)

    def _put_own(self) -> None:
        self._put(0, self._own_pieces)
        self._own_pieces = []

    def _put(self, distance: int, pieces: Sequence[ShardPiece], is_common: bool = False) -> None:
        for piece in pieces:
            source = bytes_of(self._own, piece).data_ptr() + piece.source
            runs = piece.width, piece.height, piece.source_pitch, piece.target_pitch
            target = piece.target + (0 if is_common else self._userbuffers.rank * piece.width)
            self._userbuffers.put(self._region, distance, target, source, runs)


class ReduceScatter:
    """The reduce-scatter of one matrix. The rows from each peer land in a slot of their own.

    With `in_halves`, the last peer's rows go in two halves, and the sum of the first half hides
    the transfer of the second.
    """

    def __init__(
        self,
        userbuffers: Userbuffers,
        region: Region,
        offset: int,
        partial_sum: Tensor,
        in_halves: bool = False,
    ) -> None:
        self._userbuffers, self._region, self._offset = userbuffers, region, offset
        self.partial_sum, self.order = partial_sum, userbuffers.peers[::-1]
        self._slot = partial_sum.nbytes // userbuffers.size
        self._rows = len(partial_sum) // userbuffers.size
        self._first_rows = -(-self._rows // 2) if in_halves else self._rows
        self._sent: Sent = []

    def open(self, after: Any) -> None:
        signature = BufferSlot.SUM, self._slot, *self.partial_sum.shape, self._first_rows
        self._userbuffers.open(after, self.order[0], *signature)

    def send(self, distances: Sequence[int], computed: Any) -> None:
        """The calls go through `order`."""
        puts = self._userbuffers.streams.puts
        puts.wait_event(computed)
        for distance in distances:
            self._put(distance, 0, self._first_rows if distance == self.order[-1] else self._rows)
            for group in _last_apart(self.order):
                if distance == group[-1]:
                    self._sent.append((puts.record_event(), group))

    def hand_over(self) -> Any:
        """Returns the event of the rows' arrival."""
        return [self._userbuffers.hand_over(*each) for each in self._sent][-1]

    def finish(self, output: Tensor) -> None:
        userbuffers, streams, first = self._userbuffers, self._userbuffers.streams, self._first_rows
        if first < self._rows:
            self._put(self.order[-1], first, self._rows)
        streams.current().wait_event(self.hand_over())
        self.add_up(output, slice(first))
        if first < self._rows:
            sent = streams.puts.record_event()
            streams.current().wait_event(userbuffers.hand_over(sent, self.order[-1:], REST_ARRIVED))
            self.add_up(output, slice(first, None))

    def add_up(self, output: Tensor, part: slice = slice(None)) -> None:
        userbuffers, (rows, cols) = self._userbuffers, output.shape
        received = self._region.memory[self._offset :][: self._slot * len(userbuffers.peers)]
        others = received.view(output.dtype).view(-1, rows, cols)
        own = self.partial_sum[userbuffers.rank * rows : (userbuffers.rank + 1) * rows]
        sum_parts(own[part], others[:, part], output[part])

    def _put(self, distance: int, start: int, stop: int) -> None:
        userbuffers, slot = self._userbuffers, self._slot
        skipped, size = (count * (slot // self._rows) for count in (start, stop - start))
        peer = ahead(userbuffers.rank, userbuffers.size, distance)
        source = self.partial_sum.data_ptr() + peer * slot + skipped
        target = self._offset + (distance - 1) * slot + skipped
        userbuffers.put(self._region, distance, target, source, (size, 1, size, size))


def gemm_reduce_scatter(
    userbuffers: Userbuffers, schedule: Schedule, a: Matrix, product: BoundGemm
) -> Pending:
    """This rank's tokens of the sum of every rank's `product.of(a)`."""
    output = product.new_output(row_count(a) // userbuffers.size)
    region = userbuffers.reserve(BufferSlot.SUM, output.nbytes * len(userbuffers.peers))
    if schedule.method == "pipeline":
        _reduce_scatter_in_pipeline(userbuffers, region, a, product, output, schedule.num_splits)
        return Pending(output)
    pace, partial_sum = (
        Pace.of(product, len(output), output.nbytes),
        product.new_output(row_count(a)),
    )
    scatter = ReduceScatter(userbuffers, region, 0, partial_sum, pace.transfers_end_last)
    if schedule.method == "bulk":
        product.of(a, partial_sum)
        return _reduce_scatter_in_bulk(userbuffers, scatter, output)
    lengths = run_lengths(userbuffers.size, pace, schedule.aggregate)
    _reduce_scatter_around_ring(userbuffers, scatter, a, product, lengths)
    scatter.finish(output)
    return Pending(output)


def _reduce_scatter_in_bulk(
    userbuffers: Userbuffers, scatter: ReduceScatter, output: Tensor
) -> Pending:
    ready = userbuffers.streams.current().record_event()

    def finish() -> None:
        scatter.open(ready)
        scatter.send(scatter.order, ready)
        scatter.finish(output)

    return Pending(output, finish)


def _reduce_scatter_around_ring(
    userbuffers: Userbuffers,
    scatter: ReduceScatter,
    a: Matrix,
    product: BoundGemm,
    lengths: tuple[int, ...],
) -> None:
    pieces = sum_pieces(userbuffers.rank, userbuffers.size, lengths)
    tokens = [piece.tokens(row_count(a) // userbuffers.size) for piece in pieces]

    def send(piece: Piece, computed: Any) -> None:
        if piece is pieces[0]:
            scatter.open(lanes.start)
        scatter.send(piece.distances, computed)

    steps = [
        (
            partial(product.of, rows, scatter.partial_sum[where]),
            partial(send, piece) if piece.distances else None,
        )
        for piece, rows, where in zip(pieces, row_pieces(a, tokens), tokens, strict=True)
    ]
    with Lanes(userbuffers.streams) as lanes:
        _stagger(lanes, steps)


def _reduce_scatter_in_pipeline(
    userbuffers: Userbuffers,
    region: Region,
    a: Matrix,
    product: BoundGemm,
    output: Tensor,
    splits: int,
) -> None:
    """Splits end on multiples of 128 features, so that no block of the weight's scales is cut."""
    width = -(-blocks(output.shape[1]) // splits) * BLOCK
    bytes_per_feature = len(output) * len(userbuffers.peers) * output.element_size()

    arrivals: list[Any] = []

    def send(scatter: ReduceScatter, computed: Any) -> None:
        scatter.open(lanes.start)
        scatter.send(scatter.order, computed)
        arrivals.append(scatter.hand_over())

    steps, scatters = [], []
    for start in range(0, output.shape[1], width):
        part = product.features(start, min(start + width, output.shape[1]))
        scatter = ReduceScatter(
            userbuffers, region, start * bytes_per_feature, part.new_output(row_count(a))
        )
        steps.append((partial(part.of, a, scatter.partial_sum), partial(send, scatter)))
        scatters.append(scatter)
    with Lanes(userbuffers.streams) as lanes:
        _stagger(lanes, steps)
        # The earlier splits' sums hide the last one's transfer.
        for scatter, arrival, columns in zip(
            scatters, arrivals, output.split(width, 1), strict=True
        ):
            lanes.run(partial(scatter.add_up, columns), arrival)


def _stagger(
    lanes: Lanes, steps: Sequence[tuple[Callable[[], object], Callable[[Any], None] | None]]
) -> None:
    """Sends each step's result, given the event of its GEMM, after launching the next one's."""
    send_previous = None
    for compute, send in steps:
        computed = lanes.run(compute).record_event()
        if send_previous:
            send_previous()
        send_previous = send and partial(send, computed)
    if send_previous:
        send_previous()


def _last_apart(distances: Sequence[int]) -> list[Sequence[int]]:
    """Each signal takes microseconds, so all but one of them go while the last put is under way."""
    return [group for group in (distances[:-1], distances[-1:]) if group]
