"""FlashAttention-4, from the optional package `flash-attn-4`. On Hopper it beats cuDNN."""

import functools
import importlib
import importlib.metadata
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from te_backend.attention.problem import (
    Attended,
    Grads,
    Kernel,
    Problem,
    capability,
    needs_tensor_cores,
    readable,
)
from te_backend.ops.log import notice

# Its public function hides the softmax's statistics from backward, and the private ones that we
# call change from one beta to the next.
RELEASES = ("4.0.0b36", "4.0.0b43")
HEAD_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))  # of queries, and of values
SHORTEST = 2048  # tokens
# The multiply-adds of a forward pass. With fewer, its time on the host outweighs its gain.
LEAST_WORK = 2**36
COMPILING = "FlashAttention-4 is compiling its kernels, which slows the first step"


@functools.cache
def is_installed() -> bool:
    try:
        release = importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return False
    if release not in RELEASES:
        notice(f"flash-attn-4 {release} is untested and is not used; install {RELEASES[-1]}")
    return release in RELEASES


def objection(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    if reason := needs_tensor_cores(q, k):
        return reason
    if capability(q.get_device()) != (9, 0):
        return "runs on Hopper only"
    if not (problem.softcap or _is_faster(q, k, v, problem)):
        return "gains nothing at this size"
    if problem.max_logits is not None and not problem.softcap:
        return "gives no largest logits"
    if problem.spans or problem.dropout or problem.mask is not None or problem.bias is not None:
        return "takes no packed sequences, dropout, mask or bias"
    if problem.is_banded and len(q) != len(k) and not (problem.bottom_right and len(q) < len(k)):
        return "takes unequal lengths only with more keys, aligned at the bottom right"
    if (q.shape[3], v.shape[3]) not in HEAD_DIMS:
        return "takes head dimensions of 64, 128, 256 and 192/128"
    if q.shape[3] != v.shape[3] and q.shape[2] != k.shape[2]:
        return "takes grouped queries only where values have the same head dimension"
    return None


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    notice(COMPILING)
    output = q.new_empty(*q.shape[:3], v.shape[3])
    with torch.cuda.device(q.device):
        _, lse, *_ = _interface()._flash_attn_fwd(
            *map(_batch_first, (q, k, v)),
            out=output.transpose(0, 1),
            return_lse=True,
            **_settings(problem),
        )
    return Attended(output, lse.permute(2, 0, 1))


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
) -> Grads:
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    with torch.cuda.device(q.device):
        _interface()._flash_attn_bwd(
            *map(_batch_first, (q, k, v, result.output, grad)),
            result.lse.permute(1, 2, 0).contiguous(),
            dq=dq.transpose(0, 1),
            dk=dk.transpose(0, 1),
            dv=dv.transpose(0, 1),
            deterministic=problem.deterministic,
            **_settings(problem),
        )
    return dq, dk, dv, None


def _is_faster(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> bool:
    (queries, batch, heads, head_dim), keys = q.shape, len(k)
    if min(queries, keys) < SHORTEST or head_dim == 256:
        return False
    visible = keys - queries // 2 if problem.right == 0 else keys
    if problem.left is not None and problem.right is not None:
        visible = min(visible, problem.left + 1 + problem.right)
    return queries * visible * batch * heads * (head_dim + v.shape[3]) >= LEAST_WORK


def _batch_first(x: Tensor) -> Tensor:
    return readable(x.detach()).transpose(0, 1)


def _settings(problem: Problem) -> dict[str, Any]:
    """It reads a window that ends at the query's own key as a causal mask."""
    return {
        "softmax_scale": problem.scale,
        "window_size_left": problem.left,
        "window_size_right": problem.right,
        "softcap": problem.softcap or 0.0,
    }


@functools.cache
def _interface() -> ModuleType:
    return importlib.import_module("flash_attn.cute.interface")


KERNEL = Kernel(objection, forward, backward)
