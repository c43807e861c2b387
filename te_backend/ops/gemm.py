"""`a @ b.T` in FP8, BF16, FP16 or FP32 through cuBLASLt, summed in FP32."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops import batch_invariance
from te_backend.ops.checks import FLOATS, check_beside, check_tensor
from te_backend.ops.extension import (
    DTYPE_CODES,
    cublas_has_block_scales,
    device_stream,
    runs_hopper_kernels,
    warn_of_fallback,
    why_reference,
)
from te_backend.ops.gemm_plan import GemmData, Plan
from te_backend.ops.invariant_plan import FEATURE_MULTIPLE, InvariantPlan, lacks_features
from te_backend.ops.memory import new_matrix
from te_backend.ops.one_group_plan import OneGroupPlan
from te_backend.ops.quantized import (
    E4M3,
    E5M2,
    Fp8Layout,
    Fp8Matrix,
    Fp8Rows,
    Granularity,
    fp8_rows,
    layout_of,
)

Matrix = Tensor | Fp8Matrix | Fp8Rows

# Fast accumulation drops low bits at every step, so its error grows with the length of the sum.
LONGEST_FAST_SUM = 16384
# Up to here, an FP32 GEMM that does not split K loses no more than a launch takes: under 5 us on an
# H200, for 16 to 8,192 rows and 8 to 4,096 features. It loses up to 12 us at 128, and 290 at 4,096.
LONGEST_UNDIVIDED_SUM = 64
EMULATION = (
    "blockwise FP8 GEMMs are emulated in BF16, which is slower than training without FP8: "
    "cuBLASLt has them only on Hopper"
)


class PlainLayout(NamedTuple):
    rows: int
    cols: int
    dtype: torch.dtype
    by_row: bool  # else it is a transposed view
    stride: int


Layout = PlainLayout | Fp8Layout


class BoundGemm(NamedTuple):
    """A GEMM that lacks only its first operand, so that a schedule can run it in pieces."""

    b: Matrix
    dtype: torch.dtype
    bias: Tensor | None
    fast_accumulation: bool
    deterministic: bool

    @property
    def device(self) -> torch.device:
        return self.b.device if isinstance(self.b, Tensor) else self.b.buffer.device

    def of(self, a: Matrix, out: Tensor | None = None) -> Tensor:
        b, dtype, bias, fast, deterministic = self
        return gemm(
            a, b, dtype, bias=bias, out=out, fast_accumulation=fast, deterministic=deterministic
        )

    def new_output(self, rows: int) -> Tensor:
        return torch.empty(rows, row_count(self.b), dtype=self.dtype, device=self.device)

    def features(self, start: int, stop: int) -> "BoundGemm":
        bias = None if self.bias is None else self.bias[start:stop]
        return self._replace(b=rows_of(self.b, start, stop), bias=bias)


def row_count(matrix: Matrix) -> int:
    return len(matrix) if isinstance(matrix, Tensor) else matrix.layout.rows


def rows_of(matrix: Matrix, start: int, stop: int) -> Matrix:
    assert not isinstance(matrix, Fp8Rows)
    return matrix[start:stop] if isinstance(matrix, Tensor) else fp8_rows(matrix, start, stop)


def row_pieces(matrix: Matrix, pieces: list[slice]) -> list[Matrix]:
    """`rows_of` for each piece. Block scales are copied once for all pieces of one length."""
    if not isinstance(matrix, Fp8Matrix) or matrix.layout.granularity is not Granularity.ROW_BLOCK:
        return [rows_of(matrix, piece.start, piece.stop) for piece in pieces]
    whole = matrix.layout
    regrouped: dict[int, Tensor] = {}

    def cut(start: int, length: int) -> Matrix:
        if length % 16 or start % length or whole.rows % length:
            return fp8_rows(matrix, start, start + length)
        if length not in regrouped:
            scales = matrix.scale_inv.unflatten(1, (-1, length))
            regrouped[length] = scales.transpose(0, 1).contiguous()
        layout = layout_of(length, whole.cols, whole.dtype, whole.granularity)
        return Fp8Rows(matrix, start, layout, regrouped[length][start // length])

    return [cut(piece.start, piece.stop - piece.start) for piece in pieces]


def gemm(
    a: Matrix,
    b: Matrix,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    fast_accumulation: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """`a @ b.T + bias` as `dtype`, written to `out` if given, or with `accumulate` added to it.

    Plain operands may be transposed views. `fast_accumulation` is a permission, for per-tensor FP8
    only. `deterministic` keeps cuBLASLt's first algorithm in place of the fastest measured one.
    """
    a_layout: Layout
    b_layout: Layout
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        data, a_layout, b_layout = a.buffer, a.layout, b.layout
        a_data, a_scales = a.addresses("the first operand", data)
        b_data, b_scales = b.addresses("the second operand", data)
    elif isinstance(a, Tensor) and isinstance(b, Tensor):
        check_beside("the second operand", b, a)
        if a.dtype == torch.float32:  # as in torch: one algorithm, and TF32 if that is allowed
            deterministic = True
            fast_accumulation = torch.backends.cuda.matmul.fp32_precision == "tf32"
        (a, a_layout), (b, b_layout) = _readable(a), _readable(b)
        data, a_data, b_data = a, a.data_ptr(), b.data_ptr()
        a_scales = b_scales = 0
    else:
        raise TypeError("cast both operands of a GEMM to FP8, or neither")
    m, n = a_layout.rows, b_layout.rows
    has_bias, bias_address = bias is not None, 0
    if bias is not None:
        check_tensor("the bias", bias, (n,), data, dtype)
        bias_address = bias.data_ptr()
    if out is None:
        out, accumulate = new_matrix(data, m, n, dtype), False
    else:
        name = "the accumulated gradient" if accumulate else "the output"
        check_tensor(name, out, (m, n), data, dtype)

    out_address = out.data_ptr()
    aligned = (bias_address | out_address) % 16 == 0
    plan, direct = _plan(
        data.get_device(),
        a_layout,
        b_layout,
        dtype,
        has_bias,
        accumulate,
        aligned,
        fast_accumulation,
    )
    if plan is None:
        if not (m and n and a_layout.cols and _takes_plans(data.get_device())):
            return _finish(_reference(a, b), bias, out, accumulate)
        a, b = _dequantized(a), _dequantized(b)
        if _sums_rows_alike(a_layout) and lacks_features(n):
            wider = torch.nn.functional.pad(b, (0, 0, 0, -n % FEATURE_MULTIPLE)).contiguous()
            return _finish(gemm(a, wider, torch.float32)[:, :n], bias, out, accumulate)
        return gemm(
            a, b, dtype, bias=bias, out=out, accumulate=accumulate, deterministic=deterministic
        )
    addresses = GemmData(a_data, a_scales, b_data, b_scales, bias_address, out_address)
    if direct:
        plan.run(device_stream(data), addresses, out, deterministic)
        return out
    product = torch.empty(plan.output_shape, dtype=torch.float32, device=data.device)
    addresses = addresses._replace(bias=0, output=product.data_ptr())
    plan.run(device_stream(data), addresses, product, deterministic)
    return _finish(product[:m, :n], bias, out, accumulate)


@functools.lru_cache(maxsize=2048)
def _plan(
    device: int,
    a: Layout,
    b: Layout,
    dtype: torch.dtype,
    has_bias: bool,
    accumulate: bool,
    aligned: bool,
    fast: bool,
) -> tuple[Plan | OneGroupPlan | None, bool]:
    """Checks a kind of call once. Returns its plan, or None if no kernel can take these
    operands, and whether it can write the result itself; if not, it writes a padded FP32 product.
    """
    _check(a, b, dtype)
    if not (a.rows and b.rows and a.cols and _has_kernel(device, a)):
        return None, False
    if _sums_rows_alike(a) and isinstance(a, PlainLayout) and lacks_features(b.rows):
        return None, False
    if isinstance(a, Fp8Layout) and isinstance(b, Fp8Layout) and _cublas_lacks(a):
        if not OneGroupPlan.takes(a, b):
            raise ValueError(
                "before cuBLAS 12.9, a blockwise GEMM needs its first operand in 1 x 128 blocks "
                "and its second in E4M3; swap them, or install torch for CUDA 12.9 or newer"
            )
        own = OneGroupPlan(a, b, has_bias, accumulate, aligned)
        return own, own.is_direct
    first, second = _describe(a), _describe(b)
    if first[4] is Granularity.TENSOR:  # cuBLASLt takes any number of these rows
        first = (first[0], a.rows, *first[2:])
    exact = (first[1], second[1]) == (a.rows, b.rows)
    direct = exact and aligned and not (has_bias and dtype == torch.float32)
    if isinstance(a, Fp8Layout):
        k = a.padded_shape[1]
        fast = fast and a.granularity is Granularity.TENSOR and k <= LONGEST_FAST_SUM
    else:
        k, direct = a.cols, direct and dtype in (a.dtype, torch.float32)
    output = DTYPE_CODES[dtype if direct else torch.float32]
    kind = InvariantPlan if _sums_rows_alike(a) and first[3] and k > 1 else Plan
    return kind(first, second, k, output, fast=fast, accumulate=accumulate and direct), direct


batch_invariance.on_change.append(_plan.cache_clear)


def _sums_rows_alike(a: Layout) -> bool:
    """Whether a row's result must not depend on the number of rows. An FP32 result shows the order
    of its sum, so Megatron's chunked MLP would differ from the whole one. That is prevented where
    it costs next to nothing; only `batch_invariance` promises it for every shape."""
    if batch_invariance.enabled:
        return True
    is_fp32 = isinstance(a, PlainLayout) and a.dtype == torch.float32 and a.by_row
    return is_fp32 and a.cols <= LONGEST_UNDIVIDED_SUM


def _check(a: Layout, b: Layout, dtype: torch.dtype) -> None:
    if a.cols != b.cols:
        raise ValueError(
            f"cannot multiply [{a.rows}, {a.cols}] by the transpose of [{b.rows}, {b.cols}]"
        )
    if dtype not in FLOATS or (isinstance(a, PlainLayout) and a.dtype not in FLOATS):
        raise TypeError(
            f"a GEMM cannot make {dtype} of {a.dtype}; use bfloat16, float16 or float32"
        )
    if isinstance(a, Fp8Layout) and isinstance(b, Fp8Layout):
        if (a.dtype, b.dtype) not in ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)):
            raise TypeError("an FP8 GEMM needs one operand in E4M3, and the other in E4M3 or E5M2")
        if (a.granularity, b.granularity) not in ((0, 0), (1, 1), (1, 2), (2, 1)):
            raise ValueError("scale both operands per tensor, or one of them in 1 x 128 blocks")


def _takes_plans(device: int) -> bool:
    """Even without our kernels, since on these chips torch's own GEMM may lose terms."""
    if device < 0:
        return False
    return not why_reference(device) or torch.cuda.get_device_capability(device)[0] in (10, 11)


def _has_kernel(device: int, a: Layout) -> bool:
    if isinstance(a, PlainLayout):
        return _takes_plans(device)
    if why_reference(device):
        return False
    if a.granularity is Granularity.TENSOR or runs_hopper_kernels(device):
        return True
    warn_of_fallback(EMULATION)
    return False


def _cublas_lacks(a: Fp8Layout) -> bool:
    return a.granularity is not Granularity.TENSOR and not cublas_has_block_scales()


def _dequantized(matrix: Matrix) -> Tensor:
    """Block scales are powers of two, so BF16 holds those values exactly."""
    if isinstance(matrix, Tensor):
        return matrix
    values = matrix.dequantize()
    return values if matrix.layout.granularity is Granularity.TENSOR else values.bfloat16()


def _describe(layout: Layout) -> tuple[int, int, int, bool, Granularity]:
    """The fields of a GemmOperand."""
    code = DTYPE_CODES[layout.dtype]
    if isinstance(layout, Fp8Layout):
        return code, *layout.padded_shape, True, layout.granularity
    return code, layout.rows, layout.stride, layout.by_row, Granularity.TENSOR


def _readable(matrix: Tensor) -> tuple[Tensor, PlainLayout]:
    """The matrix itself if cuBLASLt can read it, and a copy otherwise."""
    rows, cols = matrix.shape
    if matrix.data_ptr() % 16 == 0:
        if matrix.is_contiguous():
            return matrix, PlainLayout(rows, cols, matrix.dtype, by_row=True, stride=cols)
        down, across = matrix.stride()
        if down == 1 and across >= rows:
            return matrix, PlainLayout(rows, cols, matrix.dtype, by_row=False, stride=across)
    return _readable(matrix.clone(memory_format=torch.contiguous_format))


def _reference(a: Matrix, b: Matrix) -> Tensor:
    """The product in FP32."""
    if batch_invariance.enabled:  # The order of a sum in FP64 all but never shows in FP32.
        left, right = (x if isinstance(x, Tensor) else x.dequantize() for x in (a, b))
        return (left.double() @ right.double().t()).float()
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b.t(), out_dtype=torch.float32)
    left, right = (x.float() if isinstance(x, Tensor) else x.dequantize() for x in (a, b))
    if not torch.is_autocast_enabled(left.device.type):  # The context costs a small GEMM's time.
        return left @ right.t()
    with torch.autocast(left.device.type, enabled=False):
        return left @ right.t()


def _finish(product: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> Tensor:
    """Adds to an FP32 product and then rounds once, as cuBLASLt's epilogue does."""
    if bias is not None:
        product += bias
    return out.add_(product) if accumulate else out.copy_(product)
