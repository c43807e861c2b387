"""The sum that ends a reduce-scatter."""

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, device_stream, kernels, runs_kernels


def sum_parts(own: Tensor, others: Tensor, output: Tensor) -> None:
    """Writes `own + others[0] + others[1] + ...`, added in that order in FP32 and rounded once.
    `output` may be some columns of a wider matrix."""
    rows, cols = check_matrix("this rank's part", own)
    check_tensor("the other ranks' parts", others, (len(others), rows, cols), own)
    check_beside("the sum", output, own)
    if output.shape != own.shape or (cols > 1 and output.stride(1) != 1):
        raise ValueError(f"the sum must be {rows} rows of {cols} adjacent elements")
    if not runs_kernels(own):
        total = own.to(torch.float32, copy=True)
        for part in others:
            total += part
        output.copy_(total)
        return
    addresses = own.data_ptr(), others.data_ptr(), len(others), output.data_ptr()
    kernels().sum_parts(
        device_stream(own), (DTYPE_CODES[own.dtype], rows, cols), *addresses, output.stride(0)
    )
