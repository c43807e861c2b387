"""Cross entropy over one shard of the vocabulary, which begins at class `first_class`."""

import torch
from torch import Tensor

from te_backend.ops.checks import check_matrix, check_tensor
from te_backend.ops.extension import DTYPE_CODES, device_stream, kernels, runs_kernels
from te_backend.ops.operand import EMPTY, Operand, Request, allocate, write_reference


def softmax_statistics(logits: Tensor, labels: Tensor, first_class: int) -> Tensor:
    """FP32 [2, tokens]: the logsumexp, and the label's logit, or -Inf if it is not in the shard."""
    rows, cols = _check(logits, labels)
    if not runs_kernels(logits):
        values = logits.float()
        picked = values.masked_fill(~_is_label(labels, first_class, cols), -torch.inf).amax(1)
        return torch.stack([values.logsumexp(1), picked])
    statistics = torch.empty(2, rows, dtype=torch.float32, device=logits.device)
    kernels().softmax_statistics(
        device_stream(logits),
        (DTYPE_CODES[logits.dtype], rows, cols),
        logits.data_ptr(),
        labels.data_ptr(),
        first_class,
        statistics.data_ptr(),
    )
    return statistics


def cross_entropy_backward(
    logits: Tensor,
    labels: Tensor,
    first_class: int,
    logsumexp: Tensor,
    grad_loss: Tensor,
    request: Request,
    may_overwrite: bool = False,
) -> Operand:
    """The logits' gradient, zero for negative labels. If allowed, its plain form takes the logits'
    place."""
    rows, cols = _check(logits, labels)
    check_tensor("the logsumexp", logsumexp, (rows,), logits, torch.float32)
    check_tensor("the loss gradient", grad_loss, (rows,), logits, torch.float32)
    if not runs_kernels(logits):
        grad = (logits - logsumexp[:, None]).exp() - _is_label(labels, first_class, cols).float()
        grad *= grad_loss.masked_fill(labels < 0, 0)[:, None]
        return write_reference(grad.to(logits.dtype), request)
    overwrites = may_overwrite and request.plain
    operand, pointers = allocate(
        logits, rows, cols, request, Operand(logits) if overwrites else EMPTY
    )
    kernels().cross_entropy_backward(
        device_stream(logits),
        (DTYPE_CODES[logits.dtype], rows, cols),
        logits.data_ptr(),
        labels.data_ptr(),
        first_class,
        logsumexp.data_ptr(),
        grad_loss.data_ptr(),
        pointers,
    )
    if overwrites:  # so that autograd refuses any later use of the logits
        torch.autograd.graph.increment_version(logits)
    return operand


def _check(logits: Tensor, labels: Tensor) -> tuple[int, int]:
    rows, cols = check_matrix("the tensor of logits", logits)
    check_tensor("the tensor of labels", labels, (rows,), logits, torch.int64)
    return rows, cols


def _is_label(labels: Tensor, first_class: int, cols: int) -> Tensor:
    return torch.arange(first_class, first_class + cols, device=labels.device) == labels[:, None]
