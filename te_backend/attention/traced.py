"""Attention as torch.compile sees it: torch's own operator."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn.attention import SDPBackend, sdpa_kernel

from te_backend.attention.cudnn import DenseGrad, is_plain
from te_backend.attention.problem import Problem
from te_backend.ops import batch_invariance

TORCH_KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def is_traceable(q: Tensor, k: Tensor, problem: Problem) -> bool:
    """torch's fused kernels keep their order only under its own flag."""
    if problem.fp8 or batch_invariance.enabled or not is_plain(q, k, problem._replace(mask=None)):
        return False
    return not problem.deterministic or (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def attend(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    """Tracing cannot ask the kernels, so torch picks from a list."""
    names = [name for name in TORCH_KERNELS if problem.kernels is None or name in problem.kernels]
    # cuDNN would plan anew for each value of a dynamic size.
    changes = not all(has_static_value(size) for size in (*q.shape[:2], k.shape[0]))
    # Such heads are all that `cudnn_faults` knows of unpacked, and tracing cannot ask it.
    is_at_risk = v.shape[3] > q.shape[3]
    skipped = "cudnn" if problem.deterministic or changes or is_at_risk else None
    backends = [TORCH_KERNELS[name] for name in names if name != skipped]
    backends += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    causal, hidden, visible, blind = problem.right == 0, problem.mask, None, None
    if hidden is not None:
        hidden = hidden.expand(-1, -1, len(q), len(k))
        if causal:
            hidden = hidden | hidden.new_ones(len(q), len(k)).triu(1)
        blind = hidden.all(-1, keepdim=True)  # Some of torch's kernels would give these NaN.
        causal, visible = False, ~hidden | blind
        # The memory-efficient kernel, which takes a mask, takes no groups.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    query, key, value = ((x if x.is_cuda else x.float()).permute(1, 2, 0, 3) for x in (q, k, v))
    with sdpa_kernel(backends, set_priority=True):
        output = F.scaled_dot_product_attention(
            query,
            key,
            value,
            visible,
            problem.dropout,
            causal,
            scale=problem.scale,
            enable_gqa=q.shape[2] != k.shape[2],
        )
    if blind is not None:
        output = output.masked_fill(blind, 0)
    return DenseGrad.apply(output.permute(2, 0, 1, 3)).to(q.dtype)
