"""How a layer's communication is laid beside its GEMMs, as data."""

from typing import Literal, NamedTuple

Method = Literal["ring_exchange", "pipeline", "bulk"]


class Schedule(NamedTuple):
    """The schedule of one all-gather or one reduce-scatter.

    Attributes:
        method: "ring_exchange" cuts the GEMM by tokens, where one rank's end and the next one's
            begin. "pipeline", which is for reduce-scatters only, cuts it by output features. "bulk"
            leaves the GEMMs whole, and moves everything beside one that does not need it, which
            only a column layer's backward has.
        num_splits: How many pieces "pipeline" makes.
        aggregate: Makes "ring_exchange" take two peers' tokens in one GEMM, or just one's. None
            leaves it to the shapes.
    """

    method: Method = "ring_exchange"
    num_splits: int = 4
    aggregate: bool | None = None


class Schedules(NamedTuple):
    """The sites of one sequence-parallel layer. None leaves a site to the plain collective.

    Attributes:
        forward: A column layer's all-gather of its input, or a row layer's reduce-scatter.
        backward_gather: A column layer's second all-gather of its input, which is always "bulk",
            or a row layer's all-gather of its output's gradient.
        backward_sum: A column layer's reduce-scatter of its input's gradient. A row layer has none.
    """

    forward: Schedule | None = None
    backward_gather: Schedule | None = None
    backward_sum: Schedule | None = None
