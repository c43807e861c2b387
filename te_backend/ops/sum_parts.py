"""The sum that ends a reduce-scatter."""

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, device_stream, kernels, runs_kernels


def sum_parts(own: Tensor, others: Tensor, output: Tensor) -> None:
    """Writes `own + others[0] + others[1] + ...`, added in that order in FP32 and rounded once.
    `others` may be some rows of taller matrices, and `output` some columns of a wider one."""
    rows, cols = check_matrix("this rank's part", own)
    if len(others):
        check_tensor("another rank's part", others[0], (rows, cols), own)
    check_beside("the sum", output, own)
    if output.shape != own.shape or (cols > 1 and output.stride(1) != 1):
        raise ValueError(f"the sum must be {rows} rows of {cols} adjacent elements")
    if not runs_kernels(own):
        total = own.to(torch.float32, copy=True)
        for part in others:
            total += part
        output.copy_(total)
        return
    parts = own.data_ptr(), others.data_ptr(), len(others), others.stride(0)
    shape = DTYPE_CODES[own.dtype], rows, cols
    kernels().sum_parts(device_stream(own), shape, *parts, output.data_ptr(), output.stride(0))
