"""One GEMM for each group of rows. On Hopper that is one kernel, which finds the groups on the
device. Elsewhere, and in FP32, it is a loop over `gemm` that reads the counts back."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.ops.cast import cast_stack, sum_groups
from te_backend.ops.checks import check_tensor
from te_backend.ops.extension import (
    DTYPE_CODES,
    address,
    device_stream,
    kernels,
    runs_hopper_kernels,
    warn_of_fallback,
    why_reference,
)
from te_backend.ops.gemm import gemm
from te_backend.ops.gemm_matrix import MAP_BYTES, ROW_MULTIPLE, GemmMatrix, GroupedProduct
from te_backend.ops.groups import Groups, Part, addresses_of, windows
from te_backend.ops.operand import PLAIN
from te_backend.ops.quantized import (
    E4M3,
    Fp8Matrix,
    Granularity,
    blocks,
    empty_fp8,
    grouped_layout,
    layout_of,
    padded,
)

LOOP = (
    "grouped GEMMs run one group at a time, and read the counts back: their kernel is for Hopper, "
    "in FP8, BF16 or FP16"
)


class BoundGroupedGemm(NamedTuple):
    """Each group's rows times its `weight.T`, or with `input_grad` times its weight.

    `weights` are plain, or the form that `cast_stack` made of them: for `input_grad` the
    transposed one. `shape` is that of one weight, and `bias` has a row for each group.
    With `token_of_row`, the first operand holds ungrouped tokens, which the kernel gathers as it
    loads them. That needs `has_kernel`, and tokens that are plain or scaled in blocks.
    """

    weights: Sequence[Tensor] | Fp8Matrix
    shape: tuple[int, int]
    input_grad: bool
    groups: Groups
    dtype: torch.dtype
    bias: Tensor | None = None
    deterministic: bool = False
    token_of_row: Tensor | None = None

    def of(self, a: Tensor | Fp8Matrix) -> Tensor:
        """Spare rows give zeros."""
        rows, cols = self.groups.rows, self.shape[self.input_grad]
        data, addresses = self._check(a)
        if self.token_of_row is None and not has_kernel(a, self.groups):
            return self._loop(a, data.new_zeros(rows, cols, dtype=self.dtype))
        product, _memory = self._describe(a, data, addresses)
        output = data.new_empty(rows, padded(cols, ROW_MULTIPLE), dtype=self.dtype)
        kernels().grouped_gemm(device_stream(data), product, _describe(output))
        return output[:, :cols].contiguous() if cols % ROW_MULTIPLE else output

    def describe(self, a: Tensor | Fp8Matrix) -> tuple[GroupedProduct, object]:
        """For a kernel with an epilogue. Hold the second result until that is launched."""
        return self._describe(a, *self._check(a))

    def _describe(
        self, a: Tensor | Fp8Matrix, data: Tensor, addresses: list[int]
    ) -> tuple[GroupedProduct, object]:
        weights, maps, (rows, cols) = self.weights, None, self.shape
        if isinstance(weights, Fp8Matrix):
            b = _describe(weights)
        else:
            if (rows | cols) % ROW_MULTIPLE or any(start % 16 for start in addresses):
                stack = cast_stack(weights, PLAIN).values.view(-1, rows, cols)
                weights = F.pad(stack, (0, -cols % ROW_MULTIPLE, 0, -rows % ROW_MULTIPLE)).unbind()
                addresses = [weight.data_ptr() for weight in weights]
            a, b = _readable(data), _describe(weights[0])
            maps = data.new_empty(len(addresses) * MAP_BYTES, dtype=torch.uint8)
        bias = None if self.bias is None else _readable(self.bias)
        product = GroupedProduct(
            self.groups.table,
            _describe(a),
            b,
            _is_blockwise(a),
            self.input_grad,
            addresses,
            address(bias),
            address(self.token_of_row),
            address(maps),
        )
        return product, (a, weights, bias, maps)

    def _check(self, a: Tensor | Fp8Matrix) -> tuple[Tensor, list[int]]:
        """The first operand's memory, and the addresses of plain weights."""
        groups = self.groups
        cols, depth = self.shape[::-1] if self.input_grad else self.shape
        if self.token_of_row is None:
            data = _check_rows("the first operand", a, groups, depth, transposed=False)
        else:
            data = _check_tokens(a, self.token_of_row, groups, depth)
        check_tensor("the bias", self.bias, (groups.count, cols), data, self.dtype)
        return data, self._check_weights(a)

    def _check_weights(self, a: Tensor | Fp8Matrix) -> list[int]:
        weights, count = self.weights, self.groups.count
        if isinstance(a, Fp8Matrix) and isinstance(weights, Fp8Matrix):
            granularity = Granularity.TILE if _is_blockwise(a) else Granularity.TENSOR
            tiles, cols = count * blocks(self.shape[0]), self.shape[1]
            wanted = grouped_layout(count, tiles, cols, E4M3, granularity, self.input_grad)
            if weights.layout != wanted:
                raise ValueError("the FP8 weights were made for another shape or recipe")
            weights.addresses("the FP8 weights", a.buffer)
            return []
        if isinstance(a, Fp8Matrix) or isinstance(weights, Fp8Matrix):
            raise TypeError("cast both operands of a GEMM to FP8, or neither")
        if len(weights) != count:
            raise ValueError(f"there are {count} counts for {len(weights)} weights")
        check_tensor("the weight", weights[0], self.shape, a)
        return addresses_of("weight", weights, a)

    def _loop(self, a: Tensor | Fp8Matrix, output: Tensor) -> Tensor:
        rows, cols = self.shape
        for part in self.groups.parts():
            group = part.group
            b: Tensor | Fp8Matrix
            if isinstance(self.weights, Fp8Matrix):
                own = Part(group, 0, rows, group * blocks(rows))
                b = cut(self.weights, own, cols, self.input_grad)
            else:
                b = self.weights[group].t() if self.input_grad else self.weights[group]
            gemm(
                cut(a, part, rows if self.input_grad else cols, transposed=False),
                b,
                self.dtype,
                bias=None if self.bias is None else self.bias[group],
                out=output[part.start : part.stop],
                deterministic=self.deterministic,
            )
        return output


def grouped_weight_grad(
    grad_t: Tensor | Fp8Matrix,
    x_t: Tensor | Fp8Matrix,
    groups: Groups,
    outputs: Sequence[Tensor],
    accumulate: bool,
    deterministic: bool = False,
) -> None:
    """Writes or adds `grad.T @ x` over each group's rows to that group's output. Both operands
    come transposed: as views, or as the FP8 forms."""
    rows, cols = outputs[0].shape
    data = _check_rows("the gradient", grad_t, groups, rows, transposed=True)
    other = _check_rows("the input", x_t, groups, cols, transposed=True)
    check_tensor("the input", other, other.shape, data)
    if _is_blockwise(grad_t) != _is_blockwise(x_t) or (
        isinstance(x_t, Fp8Matrix) and x_t.layout.dtype is not E4M3
    ):
        raise ValueError("scale the gradient and the input alike, and cast the input to E4M3")
    if len(outputs) != groups.count:
        raise ValueError(f"there are {groups.count} counts for {len(outputs)} weight gradients")
    addresses = addresses_of("weight gradient", outputs, data)
    if not has_kernel(grad_t, groups):
        if not accumulate:
            torch._foreach_zero_(list(outputs))
        for part in groups.parts():
            a = cut(grad_t, part, rows, transposed=True)
            b = cut(x_t, part, cols, transposed=True)
            out = outputs[part.group]
            gemm(a, b, out.dtype, out=out, accumulate=True, deterministic=deterministic)
        return

    direct = cols % ROW_MULTIPLE == 0 and not any(start % 16 for start in addresses)
    first = outputs[0]
    # Only the direct FP32 sum is atomic, and in no fixed order. Else tied weights must take turns.
    is_atomic = direct and first.dtype == torch.float32 and not deterministic
    in_turns = accumulate and not is_atomic and _overlap(addresses, first.nbytes)
    direct = direct and not in_turns
    if not direct:
        sums = data.new_empty(groups.count, rows, padded(cols, ROW_MULTIPLE), dtype=torch.float32)
        first, addresses = sums[0], [matrix.data_ptr() for matrix in sums]
    a, b = (_readable(data), _readable(other)) if isinstance(x_t, Tensor) else (grad_t, x_t)
    maps = data.new_empty(groups.count * MAP_BYTES, dtype=torch.uint8)
    kernels().grouped_weight_grad(
        device_stream(data),
        groups.table,
        _describe(a),
        _describe(b),
        _is_blockwise(a),
        _describe(first),
        addresses,
        accumulate and direct,
        maps.data_ptr(),
    )
    if in_turns:
        for output, own in zip(outputs, sums, strict=True):
            output += own[:, :cols]
    elif not direct:
        flat = sums[:, :, :cols].contiguous().view(groups.count, -1)
        sum_groups(flat, Groups.equal(groups.count, 1, data), outputs, accumulate)


def cut(matrix: Tensor | Fp8Matrix, part: Part, width: int, transposed: bool) -> Tensor | Fp8Matrix:
    """One group's share of an operand. An FP8 one is copied."""
    count = part.stop - part.start
    if isinstance(matrix, Tensor):
        return matrix.narrow(int(transposed), part.start, count)
    shape = (width, count) if transposed else (count, width)
    layout = layout_of(*shape, matrix.layout.dtype, matrix.layout.granularity)
    own = empty_fp8(layout, matrix.buffer.device)
    for source, target in zip(*windows(matrix, own, part, transposed), strict=True):
        target.copy_(source)
    return own


def _check_rows(
    name: str, matrix: Tensor | Fp8Matrix, groups: Groups, width: int, transposed: bool
) -> Tensor:
    """The operand's memory."""
    if isinstance(matrix, Tensor):
        matrix = matrix.t() if transposed else matrix
        check_tensor(name, matrix, (groups.rows, width), matrix)
        groups.check(len(matrix), matrix)
        return matrix
    dtype, granularity = matrix.layout.dtype, matrix.layout.granularity
    wanted = grouped_layout(groups.count, groups.tiles, width, dtype, granularity, transposed)
    if matrix.layout != wanted or granularity is Granularity.TILE:
        raise ValueError(f"{name} was not cast for these groups and {width} features")
    matrix.addresses(name, matrix.buffer)
    groups.check(groups.rows, matrix.buffer)
    return matrix.buffer


def _check_tokens(
    tokens: Tensor | Fp8Matrix, token_of_row: Tensor, groups: Groups, width: int
) -> Tensor:
    """Their memory."""
    if isinstance(tokens, Tensor):
        data, count = tokens, len(tokens)
        check_tensor("the tokens", tokens, (count, width), tokens)
    else:
        data, count = tokens.buffer, tokens.layout.rows
        if tokens.layout != layout_of(count, width, tokens.layout.dtype, Granularity.ROW_BLOCK):
            raise ValueError(f"the tokens were not cast in 1 x 128 blocks of {width} features")
        tokens.addresses("the tokens", data)
    groups.check(groups.rows, data)
    check_tensor("the routing", token_of_row, (groups.rows,), data, torch.int32)
    if not (count and has_kernel(tokens, groups)):
        raise ValueError("only the Hopper kernel gathers rows, from at least one token")
    return data


def has_kernel(operand: Tensor | Fp8Matrix, groups: Groups) -> bool:
    data = operand if isinstance(operand, Tensor) else operand.buffer
    device = data.get_device()
    if groups.rows == 0 or why_reference(device):
        return False
    if data.dtype != torch.float32 and runs_hopper_kernels(device):
        return True
    warn_of_fallback(LOOP)
    return False


def _overlap(starts: Sequence[int], size: int) -> bool:
    return any(second - first < size for first, second in itertools.pairwise(sorted(starts)))


def _is_blockwise(matrix: Tensor | Fp8Matrix) -> bool:
    return isinstance(matrix, Fp8Matrix) and matrix.layout.granularity is not Granularity.TENSOR


def _readable(matrix: Tensor) -> Tensor:
    missing = -matrix.shape[1] % ROW_MULTIPLE
    return F.pad(matrix, (0, missing)) if missing or matrix.data_ptr() % 16 else matrix


def _describe(matrix: Tensor | Fp8Matrix) -> GemmMatrix:
    if isinstance(matrix, Tensor):
        rows, cols = matrix.shape
        return GemmMatrix(DTYPE_CODES[matrix.dtype], rows, cols, data=matrix.data_ptr())
    layout, start = matrix.layout, matrix.buffer.data_ptr()
    rows, cols = layout.padded_shape
    scales = start + layout.scales_offset
    return GemmMatrix(DTYPE_CODES[layout.dtype], rows, cols, data=start, scales=scales)
