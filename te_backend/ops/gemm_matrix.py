"""How the grouped GEMM's kernels take their operands."""

from collections.abc import Sequence
from typing import NamedTuple

ROW_MULTIPLE = 8  # elements; TMA takes rows in multiples of 16 bytes
MAP_BYTES = 128  # of the workspace, for each group


class GemmMatrix(NamedTuple):
    """An operand as it lies in memory: the struct of this name in csrc/kernels/api.h."""

    dtype: int
    rows: int
    cols: int
    data: int
    scales: int = 0


class GroupedProduct(NamedTuple):
    """All but the output of a GEMM over groups of rows: the struct of this name there."""

    groups: tuple[int, int, int]
    a: GemmMatrix
    b: GemmMatrix
    blockwise: bool
    input_grad: bool = False
    weights: Sequence[int] = ()
    bias: int = 0
    token_of_row: int = 0
    workspace: int = 0
