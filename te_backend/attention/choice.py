"""Picks the kernel, and gives all kernels one meaning for a query that sees no key."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.attention import cudnn, flash, flash4, fp8, tiled
from te_backend.attention.problem import Attended, Grads, Problem
from te_backend.ops import batch_invariance
from te_backend.ops.log import notice

KERNELS = {  # best first
    "flash4": flash4.KERNEL,
    "cudnn": cudnn.KERNEL,
    "flash": flash.KERNEL,
    "tiled": tiled.KERNEL,
}
FALLBACK = "tiled"
FP8 = "fp8"  # It runs only on request, and so is not among the others.
_BY_NAME = {**KERNELS, FP8: fp8.KERNEL}


class Choice(NamedTuple):
    kernel: str
    passed_over: tuple[str, ...] = ()  # each better kernel, with its objection


def choose(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Choice:
    if problem.fp8 and _runs_in_fp8(q, k, v, problem):
        return Choice(FP8)
    objections: list[str] = []
    for name, kernel in KERNELS.items():
        if _may_run(name, problem):
            if not (objection := kernel.objection(q, k, v, problem)):
                break
            # Elsewhere the optional kernel gains too little for its absence to be a fallback.
            if name != "flash4" or problem.softcap:
                objections.append(f"{name} {objection}")
    return Choice(name, tuple(objections))


def through_torch(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor | None:
    """The output, if cuDNN is the choice and torch's own binding of it takes the problem."""
    if problem.fp8 and _runs_in_fp8(q, k, v, problem):
        return None
    if _may_run("flash4", problem) and not flash4.objection(q, k, v, problem):
        return None
    return cudnn.through_torch(q, k, v, problem) if _may_run("cudnn", problem) else None


def _runs_in_fp8(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> bool:
    if objection := fp8.objection(q, k, v, problem):
        dtype = str(q.dtype).removeprefix("torch.")
        notice(f"some attention computes in {dtype}, because the FP8 kernel {objection}")
    return not objection


def _may_run(name: str, problem: Problem) -> bool:
    if batch_invariance.enabled:  # It alone serves training, packed sequences and decoding.
        return name in ("flash", FALLBACK)
    is_allowed = problem.kernels is None or name in (*problem.kernels, FALLBACK)
    return is_allowed and (name != "flash4" or flash4.is_installed())


def attend(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    """The result's state is the choice, and the kernel's own."""
    choice = choose(q, k, v, problem)
    if problem.max_logits is not None and choice.kernel != "cudnn":
        tiled.raise_max_logits(q, k, problem, problem.max_logits)
    output, lse, state = _BY_NAME[choice.kernel].forward(q, k, v, problem)
    if choice.kernel != FALLBACK and (blind := problem.blind_rows(q, k)) is not None:
        output, lse = output.masked_fill_(blind[..., None], 0), lse.masked_fill_(blind, -torch.inf)
    return Attended(output, lse, (choice, state))


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
) -> Grads:
    output, lse, (choice, state) = result
    blind = None if choice.kernel == FALLBACK else problem.blind_rows(q, k)
    if blind is not None:
        lse = lse.masked_fill(blind, torch.inf)  # makes every weight zero
    kernel = _BY_NAME[choice.kernel]
    # Only forward has to be batch-invariant, and cuDNN's backward is the faster.
    may_change = batch_invariance.enabled and choice.kernel == "flash" and not problem.dropout
    if may_change and not cudnn.objection(q, k, v, problem):
        kernel, state = cudnn.KERNEL, None
    grads = kernel.backward(grad, q, k, v, Attended(output, lse, state), problem)
    if blind is not None:
        grads[0].masked_fill_(blind[..., None], 0)
    return grads
