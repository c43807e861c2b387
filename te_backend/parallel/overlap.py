"""The schedules, each written once for both transports.

Each is correct when its calls run one after another, as they do on the CPU, and on the GPU when all
streams share one hardware queue. For that queue's sake, a GEMM is always launched ahead of the
transfers that are to run beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from te_backend.ops.gemm import Matrix, Product, row_count, rows_of
from te_backend.ops.operand import Operand, Request
from te_backend.ops.quantized import BLOCK, blocks
from te_backend.ops.sum_parts import sum_parts
from te_backend.parallel.collectives import Pending
from te_backend.parallel.exchange import Exchange, Purpose, Region
from te_backend.parallel.schedule import Schedule
from te_backend.parallel.shards import Piece, assembly_of, bytes_of, cast_shard
from te_backend.parallel.streams import Lanes


class Gather:
    """An all-gather: around the ring if `times` comes first, and in bulk if `wait` does. In bulk it
    runs beside whatever was launched since it was made."""

    def __init__(
        self, exchange: Exchange, schedule: Schedule, shard: Tensor, request: Request
    ) -> None:
        self._exchange, self._schedule, self._rows = exchange, schedule, len(shard)
        self._assembly = assembly_of(shard, request, exchange.size)
        self._region = exchange.reserve(Purpose.GATHER, self._assembly.size)
        self._own = cast_shard(shard, request, exchange.largest)
        self._whole = self._assembly.view(self._region.memory, self._own)
        self._ready = exchange.streams.current().record_event()
        self._has_arrived = False

    def times(self, product: Product) -> Tensor:
        exchange, rows, whole = self._exchange, self._rows, self._whole.matrix()
        if self._has_arrived:
            return product.of(whole)
        output = product.new_output(rows * exchange.size)
        with Lanes(exchange.streams) as lanes:
            own = output[exchange.rank * rows : (exchange.rank + 1) * rows]
            lanes.run(partial(product.of, self._own.matrix(), own))
            self._open()
            for distances, tokens in _ring(exchange, rows, self._schedule.aggregate):
                for distance in distances:  # a shard from so far ahead goes as far back
                    self._send(exchange.size - distance)
                    exchange.hand_over([exchange.size - distance])
                arrival = exchange.streams.transfers.record_event()
                lanes.run(partial(_multiply, product, whole, output, tokens), arrival)
            self._send(0)
        self._has_arrived = True
        return output

    def wait(self) -> Operand:
        exchange = self._exchange
        if not self._has_arrived:
            exchange.streams.transfers.wait_event(self._ready)
            self._open()
            for distance in (*exchange.peers, 0):
                self._send(distance)
            exchange.hand_over(exchange.peers)
            exchange.streams.current().wait_stream(exchange.streams.transfers)
            self._has_arrived = True
        return self._whole

    def _open(self) -> None:
        self._exchange.open(Purpose.GATHER, self._assembly.size, *self._assembly.shape)
        for piece in self._assembly.common:
            self._put(piece, 0, piece.target)

    def _send(self, distance: int) -> None:
        for piece in self._assembly.pieces:
            self._put(piece, distance, piece.target + self._exchange.rank * piece.width)

    def _put(self, piece: Piece, distance: int, target: int) -> None:
        source = bytes_of(self._own, piece).data_ptr() + piece.source
        runs = piece.width, piece.height, piece.source_pitch, piece.target_pitch
        self._exchange.put(self._region, distance, target, source, runs)


class Scatter:
    """The reduce-scatter of one matrix. The rows from each peer land in a slot of their own."""

    def __init__(
        self, exchange: Exchange, region: Region, offset: int, partial_sum: Tensor
    ) -> None:
        self._exchange, self._region, self._offset = exchange, region, offset
        self.partial_sum = partial_sum
        self._slot = partial_sum.nbytes // exchange.size

    def open(self) -> None:
        self._exchange.open(Purpose.SUM, self._slot, *self.partial_sum.shape)

    def send(self, distances: Sequence[int]) -> None:
        self.put(distances)
        self._exchange.hand_over(distances)

    def put(self, distances: Sequence[int]) -> None:
        exchange, slot = self._exchange, self._slot
        for distance in distances:
            source = self.partial_sum.data_ptr() + (exchange.rank + distance) % exchange.size * slot
            target = self._offset + (distance - 1) * slot
            exchange.put(self._region, distance, target, source, (slot, 1, slot, slot))

    def add_up(self, output: Tensor) -> None:
        exchange, (rows, cols) = self._exchange, output.shape
        received = self._region.memory[self._offset :][: self._slot * len(exchange.peers)]
        own = self.partial_sum[exchange.rank * rows : (exchange.rank + 1) * rows]
        sum_parts(own, received.view(output.dtype).view(-1, rows, cols), output)


def product_and_sum(exchange: Exchange, schedule: Schedule, a: Matrix, product: Product) -> Pending:
    """This rank's tokens of the sum of every rank's `product.of(a)`."""
    output = product.new_output(row_count(a) // exchange.size)
    region = exchange.reserve(Purpose.SUM, output.nbytes * len(exchange.peers))
    if schedule.method == "bulk":
        return _sum_in_bulk(exchange, region, product.of(a), output)
    if schedule.method == "pipeline":
        _sum_in_pipeline(exchange, region, a, product, output, schedule.num_splits)
    else:
        _sum_around_ring(exchange, region, a, product, output, schedule.aggregate)
    return Pending(output)


def _sum_in_bulk(
    exchange: Exchange, region: Region, partial_sum: Tensor, output: Tensor
) -> Pending:
    scatter, streams = Scatter(exchange, region, 0, partial_sum), exchange.streams
    ready = streams.current().record_event()

    def finish() -> None:
        streams.transfers.wait_event(ready)
        scatter.open()
        scatter.send(exchange.peers)
        streams.current().wait_stream(streams.transfers)
        scatter.add_up(output)

    return Pending(output, finish)


def _sum_around_ring(
    exchange: Exchange, region: Region, a: Matrix, product: Product, output: Tensor, aggregate: bool
) -> None:
    """This rank's own tokens come last, and hide the last transfer."""
    rows = len(output)
    scatter = Scatter(exchange, region, 0, product.new_output(rows * exchange.size))
    multiply = partial(_multiply, product, a, scatter.partial_sum)

    def send(distances: range, computed: Any) -> None:
        if distances[0] == 1:
            scatter.open()
        exchange.streams.transfers.wait_event(computed)
        scatter.send(distances)

    steps = [
        (partial(multiply, tokens), partial(send, distances))
        for distances, tokens in _ring(exchange, rows, aggregate)
    ]
    own = slice(exchange.rank * rows, (exchange.rank + 1) * rows)
    _stagger(exchange, [*steps, (partial(multiply, own), None)])
    scatter.add_up(output)


def _sum_in_pipeline(
    exchange: Exchange, region: Region, a: Matrix, product: Product, output: Tensor, splits: int
) -> None:
    """Splits end on multiples of 128 features, so that no block of the weight's scales is cut."""
    width = -(-blocks(output.shape[1]) // splits) * BLOCK
    bytes_per_feature = len(output) * len(exchange.peers) * output.element_size()

    def send(scatter: Scatter, computed: Any) -> None:
        scatter.open()
        exchange.streams.transfers.wait_event(computed)
        scatter.send(exchange.peers)

    steps, scatters = [], []
    for start in range(0, output.shape[1], width):
        part = product.features(start, min(start + width, output.shape[1]))
        scatter = Scatter(
            exchange, region, start * bytes_per_feature, part.new_output(row_count(a))
        )
        steps.append((partial(part.of, a, scatter.partial_sum), partial(send, scatter)))
        scatters.append(scatter)
    _stagger(exchange, steps)
    for scatter, columns in zip(scatters, output.split(width, dim=1), strict=True):
        scatter.add_up(columns)


def _stagger(
    exchange: Exchange, steps: Sequence[tuple[Callable[[], object], Callable[[Any], None] | None]]
) -> None:
    """Sends each step's result, given the event of its GEMM, after launching the next one's."""
    unsent = None
    with Lanes(exchange.streams) as lanes:
        for compute, send in steps:
            lane = lanes.run(compute)
            if unsent:
                unsent[0](unsent[1].record_event())
            unsent = (send, lane) if send else None
        if unsent:
            unsent[0](unsent[1].record_event())


def _ring(exchange: Exchange, rows: int, aggregate: bool) -> Iterator[tuple[range, slice]]:
    """The peers by distance, in the runs that one GEMM takes, each with its tokens."""
    wrap = exchange.size - exchange.rank  # the distance to rank 0, where the tokens start again
    for first, last in ((1, wrap), (wrap, exchange.size)):
        for start in range(first, last, 1 + aggregate):
            distances = range(start, min(start + 1 + aggregate, last))
            member = (exchange.rank + start) % exchange.size
            yield distances, slice(member * rows, (member + len(distances)) * rows)


def _multiply(product: Product, a: Matrix, output: Tensor, tokens: slice) -> None:
    product.of(rows_of(a, tokens.start, tokens.stop), output[tokens])
