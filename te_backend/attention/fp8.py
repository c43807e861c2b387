"""Attention whose matrix products are all in FP8. It keeps no state between calls."""

from torch import Tensor

from te_backend.attention import fp8_hopper, fp8_reference
from te_backend.attention.problem import Attended, Grads, Kernel, Problem
from te_backend.ops.extension import runs_hopper_kernels

WIDEST = 128
# Over more keys, a typical weight falls below E4M3's range. The values' gradient then takes E5M2.
MOST_KEYS_FOR_E4M3 = 2**15


def objection(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    if q.is_cuda and not runs_hopper_kernels(q.get_device()):
        return "runs on Hopper only"
    if problem.scale <= 0:
        return "needs a positive softmax scale"
    if problem.kernels == ():
        return "is fused, which attention_backend rules out"
    if problem.dropout:
        return "takes no dropout"
    if problem.mask is not None or problem.bias is not None:
        return "takes no custom mask or bias"
    if problem.softcap:
        return "takes no soft cap"
    if any(width > WIDEST or width % 8 for width in (q.shape[3], v.shape[3])):
        return f"takes head dimensions up to {WIDEST} that divide by 8"
    if problem.reads_cache(q, k):
        return "would cast a whole KV cache in each step"
    return None if q.numel() and v.numel() else "needs some tokens"


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    return (fp8_hopper if q.is_cuda else fp8_reference).forward(q, k, v, problem)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
) -> Grads:
    longest = problem.all_keys or (problem.spans[1].longest if problem.spans else len(k))
    run = (fp8_hopper if q.is_cuda else fp8_reference).backward
    return run(grad, q, k, v, result, problem, e5m2_weights=longest > MOST_KEYS_FOR_E4M3)


KERNEL = Kernel(objection, forward, backward)
