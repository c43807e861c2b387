"""Hands parameter gradients over: into Megatron's `main_grad`, or to autograd."""

import torch
from torch import Tensor

from te_backend.ops.cast import sum_rows


def main_grad_of(parameter: Tensor, accumulate: bool) -> Tensor | None:
    """Where to add the gradient, or None if autograd is to get it."""
    # FSDP lends its buffers only briefly.
    if not accumulate or hasattr(parameter, "__fsdp_param__"):
        return None
    return getattr(parameter, "main_grad", None)


def is_awaited(parameter: Tensor) -> bool:
    """Whether autograd must still visit it, once its gradient is in `main_grad`. Whoever keeps
    that buffer may say that it waits for no such visit."""
    return bool(
        getattr(parameter, "grad_is_awaited", True)
        or parameter._backward_hooks
        or parameter._post_accumulate_grad_hooks
    )


def placeholder_grad(parameter: Tensor, blank: Tensor | None = None) -> Tensor | None:
    """What autograd gets once the true gradient is in `main_grad`.

    Megatron's DDP needs some gradient to count the parameter as ready. It reads the values only
    where the parameter has other uses, and says so with `zero_out_wgrad`. So parameters
    of one shape can share a `blank`.
    """
    if not hasattr(parameter, "grad_added_to_main_grad"):
        return None
    parameter.grad_added_to_main_grad = True
    if getattr(parameter, "zero_out_wgrad", False):
        return _zeros(parameter)
    return torch.empty_like(parameter) if blank is None else blank.detach()


def vector_grad(
    parameter: Tensor | None, partial_sums: Tensor | None, accumulate: bool
) -> Tensor | None:
    """The gradient of a bias or of a norm's weight, from a kernel's partial sums."""
    if parameter is None or partial_sums is None or not parameter.requires_grad:
        return None
    main_grad = main_grad_of(parameter, accumulate)
    if main_grad is None:
        return sum_rows(partial_sums, torch.empty_like(parameter), accumulate=False)
    sum_rows(partial_sums, main_grad, accumulate=True)
    return vector_placeholder(parameter)


def vector_placeholder(parameter: Tensor) -> Tensor | None:
    """True zeros, which DDP goes on to add: a regularizer may give this one a gradient too."""
    is_needed = hasattr(parameter, "grad_added_to_main_grad") and is_awaited(parameter)
    return _zeros(parameter) if is_needed else None


def _zeros(parameter: Tensor) -> Tensor:
    """Sparse, so that no kernel runs to make or to add them."""
    return torch.zeros_like(parameter, layout=torch.sparse_coo)
