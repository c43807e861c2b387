"""`a @ b.T` in FP8, BF16 or FP16 through cuBLASLt, summed in FP32."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import FLOATS, check_beside, check_tensor
from te_backend.ops.extension import DTYPE_CODES, HOPPER, address, queue, why_reference
from te_backend.ops.gemm_plan import Plan
from te_backend.ops.quantized import E4M3, E5M2, Fp8Layout, Fp8Matrix, Granularity

type Matrix = Tensor | Fp8Matrix

# Fast accumulation drops low bits at every step, so its error grows with the length of the sum.
LONGEST_FAST_SUM = 16384


class PlainLayout(NamedTuple):
    rows: int
    cols: int
    dtype: torch.dtype
    by_row: bool  # else it is the transpose of a contiguous matrix


type Layout = PlainLayout | Fp8Layout


def gemm(
    a: Matrix,
    b: Matrix,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    add_to: Tensor | None = None,
    fast_accumulation: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """`a @ b.T + bias` as `dtype`, or that product added in place to `add_to`.

    Plain operands may be transposed views. `fast_accumulation` is a permission, for per-tensor FP8
    only. `deterministic` keeps cuBLASLt's first algorithm in place of the fastest measured one.
    """
    a_layout: Layout
    b_layout: Layout
    if isinstance(a, Fp8Matrix) and isinstance(b, Fp8Matrix):
        (data, a_layout), b_layout = a, b.layout
        operands = a.addresses("the first operand", data) + b.addresses("the second operand", data)
    elif isinstance(a, Tensor) and isinstance(b, Tensor):
        check_beside("the second operand", b, a)
        (a, a_layout), (b, b_layout) = _readable(a), _readable(b)
        data, operands = a, (a.data_ptr(), 0, b.data_ptr(), 0)
    else:
        raise TypeError("cast both operands of a GEMM to FP8, or neither")
    m, n = a_layout.rows, b_layout.rows
    check_tensor("the bias", bias, (n,), data, dtype)
    check_tensor("the accumulated gradient", add_to, (m, n), data, dtype)

    bias_address, total_address = address(bias), address(add_to)
    aligned = (bias_address | total_address) % 16 == 0
    sums = (bias is not None, add_to is not None)
    plan, direct = _plan(
        data.get_device(), a_layout, b_layout, dtype, *sums, aligned, fast_accumulation
    )
    if plan is None:
        return _reference(a, b, dtype, bias, add_to)
    if direct:
        output = torch.empty(m, n, dtype=dtype, device=data.device) if add_to is None else add_to
        plan.run(queue(data), (*operands, bias_address), output, deterministic)
        return output
    product = torch.empty(plan.output_shape, dtype=torch.float32, device=data.device)
    plan.run(queue(data), (*operands, 0), product, deterministic)
    return _finish(product[:m, :n], dtype, bias, add_to)


@functools.lru_cache(maxsize=8192)
def _plan(
    device: int,
    a: Layout,
    b: Layout,
    dtype: torch.dtype,
    has_bias: bool,
    accumulate: bool,
    aligned: bool,
    fast: bool,
) -> tuple[Plan | None, bool]:
    """Checks a kind of call once. Returns its plan, or None for the reference path, and whether
    cuBLASLt can write the result itself; if not, it writes a padded FP32 product."""
    _check(a, b, dtype)
    if why_reference(device) or not (
        a.rows and b.rows and a.cols and _has_kernel(device, a, dtype)
    ):
        return None, False
    first, second = _describe(a), _describe(b)
    exact = (first[1], second[1]) == (a.rows, b.rows)
    direct = exact and aligned and not (has_bias and dtype == torch.float32)
    k = a.padded_shape[1] if isinstance(a, Fp8Layout) else a.cols
    fast = fast and first[4] is Granularity.TENSOR and k <= LONGEST_FAST_SUM
    output = DTYPE_CODES[dtype if direct else torch.float32]
    return Plan(first, second, k, output, fast, accumulate and direct), direct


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


def _has_kernel(device: int, a: Layout, dtype: torch.dtype) -> bool:
    if isinstance(a, Fp8Layout):
        per_tensor = a.granularity is Granularity.TENSOR
        return per_tensor or torch.cuda.get_device_capability(device) == HOPPER
    # FP32 is left to torch, which knows whether the user allows TF32.
    return a.dtype != torch.float32 and dtype in (a.dtype, torch.float32)


def _describe(layout: Layout) -> tuple[int, int, int, bool, Granularity]:
    """The fields of a GemmOperand."""
    code = DTYPE_CODES[layout.dtype]
    if isinstance(layout, Fp8Layout):
        return code, *layout.padded_shape, True, layout.granularity
    stride = layout.cols if layout.by_row else layout.rows
    return code, layout.rows, stride, layout.by_row, Granularity.TENSOR


def _readable(matrix: Tensor) -> tuple[Tensor, PlainLayout]:
    """The matrix itself if cuBLASLt can read it, and a copy otherwise."""
    rows, cols = matrix.shape
    by_row = matrix.is_contiguous()
    if matrix.data_ptr() % 16 or not (by_row or matrix.stride() == (1, rows)):
        matrix, by_row = matrix.clone(memory_format=torch.contiguous_format), True
    return matrix, PlainLayout(rows, cols, matrix.dtype, by_row)


def _reference(
    a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None, add_to: Tensor | None
) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.is_cuda and a.dtype != torch.float32:
        return _finish(torch.mm(a, b.t(), out_dtype=torch.float32), dtype, bias, add_to)
    left, right = (x.dequantize() if isinstance(x, Fp8Matrix) else x.float() for x in (a, b))
    with torch.autocast(left.device.type, enabled=False):
        return _finish(left @ right.t(), dtype, bias, add_to)


def _finish(
    product: Tensor, dtype: torch.dtype, bias: Tensor | None, add_to: Tensor | None
) -> Tensor:
    """Adds to an FP32 product and then rounds once, as cuBLASLt's epilogue does."""
    if bias is not None:
        product += bias
    return product.to(dtype).contiguous() if add_to is None else add_to.add_(product)
