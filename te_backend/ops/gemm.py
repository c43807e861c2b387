"""`a @ b.T` in FP8, BF16 or FP16 through cuBLASLt, summed in FP32."""

import functools

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_float, check_tensor
from te_backend.ops.extension import (
    DTYPE_CODES,
    HOPPER,
    address,
    is_capturing,
    queue,
    runs_kernels,
)
from te_backend.ops.gemm_plan import Layout, plan_for
from te_backend.ops.operand import check_fp8
from te_backend.ops.quantized import E4M3, E5M2, Fp8Matrix, Granularity

type Matrix = Tensor | Fp8Matrix

# Fast accumulation drops low bits at every step, so its error grows with the length of the sum.
LONGEST_FAST_SUM = 16384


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
    data, (m, n, k) = _check(a, b)
    check_tensor("the bias", bias, (n,), data, dtype)
    check_tensor("the accumulated gradient", add_to, (m, n), data, dtype)
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"a GEMM writes float32, float16 or bfloat16, not {dtype}")
    if not (n and runs_kernels(data) and _has_kernel(a, data, dtype)):
        return _reference(a, b, dtype, bias, add_to)

    (a_data, a_scales, a_layout), (b_data, b_scales, b_layout) = _operand(a), _operand(b)
    rows, cols = a_data.shape[0], b_data.shape[0]
    exact = (rows, cols) == (m, n)
    in_place = add_to is not None and exact and add_to.data_ptr() % 16 == 0
    in_epilogue = bias is None or (exact and dtype != torch.float32 and bias.data_ptr() % 16 == 0)
    if add_to is not None and in_place:
        output = add_to
    else:
        # What is still to be added is added before rounding, as the epilogue would.
        late_sum = add_to is not None or not in_epilogue
        output_dtype = torch.float32 if late_sum else dtype
        output = torch.empty(rows, cols, dtype=output_dtype, device=data.device)

    fused_bias = bias if in_epilogue and output.dtype == dtype else None
    addresses = (a_data.data_ptr(), a_scales, b_data.data_ptr(), b_scales, address(fused_bias))
    fast = fast_accumulation and a_layout[4] is Granularity.TENSOR and k <= LONGEST_FAST_SUM
    problem = (a_layout, b_layout, a_data.shape[1], DTYPE_CODES[output.dtype], fast)
    where = queue(data)
    plan = plan_for(where[0], problem, in_place, (*addresses, output.data_ptr()))
    fixed = deterministic or torch.are_deterministic_algorithms_enabled()
    if not fixed and plan.wants_tuning() and not is_capturing(data):
        plan.tune(where, addresses, torch.zeros_like(output) if in_place else output)
    plan.run(where, addresses, output, fixed)

    if not exact:
        output = output[:m, :n]
    if bias is not fused_bias:
        output = output + bias
    if add_to is not None:
        return add_to if in_place else add_to.add_(output)
    return output if exact and in_epilogue else output.to(dtype).contiguous()


def _check(a: Matrix, b: Matrix) -> tuple[Tensor, tuple[int, int, int]]:
    if isinstance(a, Fp8Matrix) and isinstance(b, Fp8Matrix):
        data = a.data
        if (data.dtype, b.data.dtype) not in ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)):
            raise TypeError("an FP8 GEMM needs one operand in E4M3, and the other in E4M3 or E5M2")
        if (a.granularity, b.granularity) not in ((0, 0), (1, 1), (1, 2), (2, 1)):
            raise ValueError("scale both operands per tensor, or one of them in 1 x 128 blocks")
        check_fp8("the GEMM's first operand", a, data, data.dtype)
        check_fp8("the GEMM's second operand", b, data, b.data.dtype)
        (m, k), (n, b_cols) = (a.rows, a.cols), (b.rows, b.cols)
    elif isinstance(a, Tensor) and isinstance(b, Tensor):
        data = a
        check_float("the GEMM's first operand", a)
        check_beside("the GEMM's second operand", b, a)
        (m, k), (n, b_cols) = a.shape, b.shape
    else:
        raise TypeError("cast both operands of a GEMM to FP8, or neither")
    if k != b_cols:
        raise ValueError(f"cannot multiply [{m}, {k}] by the transpose of [{n}, {b_cols}]")
    return data, (m, n, k)


def _has_kernel(a: Matrix, data: Tensor, dtype: torch.dtype) -> bool:
    if isinstance(a, Fp8Matrix):
        return a.granularity is Granularity.TENSOR or _has_block_scaling(data.get_device())
    # FP32 is left to torch, which knows whether the user allows TF32.
    return a.dtype != torch.float32 and dtype in (a.dtype, torch.float32)


@functools.cache
def _has_block_scaling(device: int) -> bool:
    return torch.cuda.get_device_capability(device) == HOPPER


def _operand(matrix: Matrix) -> tuple[Tensor, int, Layout]:
    """The tensor that cuBLASLt reads, the address of its scales, and its layout."""
    if isinstance(matrix, Fp8Matrix):
        data = matrix.data
        layout = (DTYPE_CODES[data.dtype], *data.shape, True, matrix.granularity)
        return data, matrix.scale_inv.data_ptr(), layout  # type: ignore[return-value]
    rows, cols = matrix.shape
    by_row = matrix.is_contiguous()
    if matrix.data_ptr() % 16 or not (by_row or matrix.stride() == (1, rows)):
        matrix, by_row = matrix.clone(memory_format=torch.contiguous_format), True
    stride = cols if by_row else rows
    return matrix, 0, (DTYPE_CODES[matrix.dtype], rows, stride, by_row, Granularity.TENSOR)


def _reference(
    a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None, add_to: Tensor | None
) -> Tensor:
    left, right = (x.dequantize() if isinstance(x, Fp8Matrix) else x.float() for x in (a, b))
    with torch.autocast(left.device.type, enabled=False):
        product = left @ right.t()
    if bias is not None:
        product += bias
    return product.to(dtype) if add_to is None else add_to.add_(product)
