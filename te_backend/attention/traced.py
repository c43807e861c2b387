"""Plain attention as torch.compile sees it: torch's own operator."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from te_backend.attention.problem import Problem

TORCH_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def is_traceable(problem: Problem) -> bool:
    """torch's fused kernels keep their order only under its own flag."""
    return not problem.deterministic or (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def attend(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    """Tracing cannot ask the kernels, so torch picks from a list."""
    names = TORCH_KERNELS if problem.kernels is None else problem.kernels
    backends = [TORCH_KERNELS[n] for n in names if not (problem.deterministic and n == "cudnn")]
    backends.append(SDPBackend.EFFICIENT_ATTENTION)
    query, key, value = ((x if x.is_cuda else x.float()).permute(1, 2, 0, 3) for x in (q, k, v))
    causal, grouped = problem.right == 0, q.shape[2] != k.shape[2]
    with sdpa_kernel([*backends, SDPBackend.MATH], set_priority=True):
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            None,
            problem.dropout,
            causal,
            scale=problem.scale,
            enable_gqa=grouped,
        )
    return output.permute(2, 0, 1, 3).to(q.dtype)
