"""Picks the kernel, and gives all kernels one meaning for a query that sees no key."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.attention import cudnn, flash, tiled
from te_backend.attention.problem import Attended, Grads, Problem

KERNELS = {"cudnn": cudnn.KERNEL, "flash": flash.KERNEL, "tiled": tiled.KERNEL}  # best first
FALLBACK = "tiled"


class Choice(NamedTuple):
    kernel: str
    passed_over: tuple[str, ...] = ()  # each better kernel, with its objection


def choose(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Choice:
    objections: list[str] = []
    for name, kernel in KERNELS.items():
        if problem.kernels is None or name in (*problem.kernels, FALLBACK):
            if not (objection := kernel.objection(q, k, v, problem)):
                break
            objections.append(f"{name} {objection}")
    return Choice(name, tuple(objections))


def attend(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    """The result's state is the choice, and the kernel's own."""
    choice = choose(q, k, v, problem)
    if problem.max_logits is not None:
        tiled.raise_max_logits(q, k, problem, problem.max_logits)
    output, lse, state = KERNELS[choice.kernel].forward(q, k, v, problem)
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
    result = Attended(output, lse, state)
    grads = KERNELS[choice.kernel].backward(grad, q, k, v, result, problem)
    if blind is not None:
        grads[0].masked_fill_(blind[..., None], 0)
    return grads
