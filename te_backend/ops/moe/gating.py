"""The gradients of a router's linear layer, which makes FP32 logits of BF16 tokens and weights.

An FP32 number is the exact sum of three BF16 ones. With the logits' gradient split so, both GEMMs
run in BF16 and lose nothing, and neither the tokens nor their gradient is ever stored in FP32.
"""

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_matrix
from te_backend.ops.extension import device_stream, kernels, runs_kernels
from te_backend.ops.gemm import gemm
from te_backend.ops.memory import new_matrix

PIECES = 3


def split_floats(values: Tensor) -> Tensor:
    """From FP32 [rows, cols] to BF16 [rows, 3 * cols]: the smallest pieces, then the larger ones.
    An infinity leaves NaN in the smaller pieces."""
    rows, cols = check_matrix("the values to split", values)
    check_beside("the values to split", values, values, torch.float32)
    if not runs_kernels(values):
        pieces: list[Tensor] = []
        for _ in range(PIECES):
            leading = (values.view(torch.int32) & -0x10000).view(torch.float32)
            pieces, values = [leading.bfloat16(), *pieces], values - leading
        return torch.cat(pieces, dim=1)
    output = new_matrix(values, rows, PIECES * cols, torch.bfloat16)
    kernels().split_floats(device_stream(values), values.data_ptr(), rows, cols, output.data_ptr())
    return output


def gating_input_grad(pieces: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight` in BF16, where `pieces` is `split_floats(grad)`."""
    return gemm(pieces, torch.cat([weight] * PIECES).t(), torch.bfloat16, deterministic=True)


def gating_weight_grad(pieces: Tensor, tokens: Tensor) -> Tensor:
    """`grad.T @ tokens` in BF16. Like the other, it is summed in FP32 and in a fixed order."""
    products = gemm(pieces.t(), tokens.t(), torch.float32, deterministic=True)
    return products.view(PIECES, -1, tokens.shape[1]).sum(0).bfloat16()
