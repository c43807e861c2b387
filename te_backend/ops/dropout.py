"""Bias, dropout and the residual add in one pass, with a mask that is made anew and never kept."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, device_stream, kernels, runs_kernels
from te_backend.ops.operand import Operand, Request, allocate, write_reference

LEVELS = 2**16  # of an element's random number; the probability is rounded to so many steps
LOW_WORD = 2**32 - 1


class Dropout(NamedTuple):
    """`seed` is one INT64 on the device, so that each replay of a CUDA graph has its own."""

    probability: float
    seed: Tensor

    @staticmethod
    def draw(probability: float, device: torch.device) -> "Dropout":
        """From the device's current generator, which recompute and RNG trackers look after."""
        return Dropout(probability, torch.randint(2**62, (1,), device=device))


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout, request: Request
) -> Operand:
    """`residual + dropout(x + bias)`, rounded once. Of a gradient alone, it is its backward."""
    rows, cols = check_matrix("the dropout's input", x)
    check_tensor("the bias", bias, (cols,), x)
    check_tensor("the residual", residual, (rows, cols), x)
    check_tensor("the dropout's seed", dropout.seed, (1,), x, torch.int64)
    if not 0 <= dropout.probability <= 1:
        raise ValueError(f"the dropout probability is {dropout.probability}; give one from 0 to 1")
    threshold = round(dropout.probability * LEVELS)
    scale = LEVELS / (LEVELS - threshold) if threshold < LEVELS else 0.0
    if not runs_kernels(x):
        factors = (random_numbers(rows, cols, dropout.seed) >= threshold).float() * scale
        result = (x.float() if bias is None else x.float() + bias) * factors
        result = result if residual is None else result + residual
        return write_reference(result.to(x.dtype), request)
    operand, pointers = allocate(x, rows, cols, request)
    kernels().bias_dropout_add(
        device_stream(x),
        (DTYPE_CODES[x.dtype], rows, cols),
        x.data_ptr(),
        address(bias),
        address(residual),
        (dropout.seed.data_ptr(), threshold, scale),
        pointers,
    )
    return operand


def random_numbers(rows: int, cols: int, seed: Tensor) -> Tensor:
    """The kernel's, each below `LEVELS`: Philox4x32-10 of the counter (col // 8, row, 0, 0)."""
    x, y = torch.broadcast_tensors(
        torch.arange((cols + 7) // 8, device=seed.device),
        torch.arange(rows, device=seed.device)[:, None],
    )
    z = w = torch.zeros_like(x)
    for step in range(10):
        first, second = 0xD2511F53 * x, 0xCD9E8D57 * z  # They may wrap, which changes no bit.
        x = ((second >> 32) ^ y ^ (seed + step * 0x9E3779B9)) & LOW_WORD
        z = ((first >> 32) ^ w ^ ((seed >> 32) + step * 0xBB67AE85)) & LOW_WORD
        y, w = second & LOW_WORD, first & LOW_WORD
    halves = [half for word in (x, y, z, w) for half in (word % LEVELS, word // LEVELS)]
    return torch.stack(halves, dim=2).flatten(1)[:, :cols]
