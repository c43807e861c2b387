"""cuDNN's fused attention, the fastest on Hopper."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from te_backend.attention.cudnn_graphs import Form, Layout, graph_for
from te_backend.attention.packing import Spans
from te_backend.attention.problem import (
    Attended,
    Grads,
    Kernel,
    Problem,
    is_readable,
    needs_tensor_cores,
    readable,
)

HIDDEN = -60_000.0  # a bias that hides a key; with -inf, a wholly hidden tile would give NaN


def through_torch(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor | None:
    """The output, if torch's own binding takes the problem. It costs the host half as much."""
    if not (is_plain(q, k, problem) and q.is_cuda) or _policy(q, k, problem):
        return None
    if problem.kernels is not None and "cudnn" not in problem.kernels:
        return None
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    dropout, causal = problem.dropout, problem.right == 0
    question = cuda.SDPAParams(q, k, v, None, dropout, causal, q.shape[1] != k.shape[1])
    if not cuda.can_use_cudnn_attention(question):
        return None
    return torch._scaled_dot_product_cudnn_attention(
        q, k, v, None, torch.is_grad_enabled(), dropout, causal, scale=problem.scale
    )[0].permute(2, 0, 1, 3)


def is_plain(q: Tensor, k: Tensor, problem: Problem) -> bool:
    """Whether torch's `scaled_dot_product_attention` says the same without a mask."""
    return (
        problem.spans is problem.mask is problem.bias is problem.left is None
        and problem.right in (None, 0)
        and not _at_bottom_right(q, k, problem)
    )


def objection(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    if reason := needs_tensor_cores(q, k) or _policy(q, k, problem):
        return reason
    if problem.spans and (problem.mask is not None or problem.bias is not None):
        return "takes no mask or bias for packed sequences"
    if problem.spans and (q.shape[3] % 16 or v.shape[3] % 16):
        return "needs room for every sequence at the longest length, unless widths divide by 16"
    if problem.bias is not None and problem.bias.dtype != q.dtype:
        return f"would round the bias to {q.dtype}"
    layout = _layout(q, k, v, problem)
    if layout.bias and layout.bias_grad and layout.bias[:2] != (1, q.shape[2]):
        return (
            "learns a bias only for each head, with the same padding and mask for the whole batch"
        )
    graphs = (graph_for(layout, back) for back in (False, True)[: 1 + problem.differentiated])
    return next((graph for graph in graphs if isinstance(graph, str)), None)


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    length, batch, heads, _ = q.shape
    shape = (length, batch, heads, v.shape[3])
    if problem.spans:
        output, lse = q.new_zeros(shape), q.new_full(shape[:3], -torch.inf, dtype=torch.float32)
    else:
        output = q.new_empty(shape)
        lse = q.new_empty(batch, heads, length, dtype=torch.float32).permute(2, 0, 1)
    random = torch.randint(2**62, (1,), device=q.device) if problem.dropout else None
    _run(False, q, k, v, problem, random, output=output, lse=lse)
    return Attended(output, lse, random)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
) -> Grads:
    dq, dk, dv = (
        _zeros_like(q, k, v) if problem.spans else (x.new_empty(x.shape) for x in (q, k, v))
    )
    tensors = {
        "output": readable(result.output.contiguous()),
        "grad": readable(grad.contiguous()),
        "lse": (result.lse if problem.spans else result.lse.permute(1, 2, 0)).contiguous(),
    }
    dbias, bias = None, problem.bias
    if bias is not None and bias.requires_grad:
        tensors["dbias"] = dbias = q.new_zeros(1, q.shape[2], len(q), len(k))
    _run(True, q, k, v, problem, result.state, dq=dq, dk=dk, dv=dv, **tensors)
    return dq, dk, dv, None if dbias is None or bias is None else dbias.sum_to_size(bias.shape)


def _zeros_like(*tensors: Tensor) -> list[Tensor]:
    """In one launch, since short sequences leave the GPU waiting for the host."""
    sizes = [x.numel() for x in tensors]
    parts = tensors[0].new_zeros(sum(sizes)).split_with_sizes(sizes)
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def _policy(q: Tensor, k: Tensor, problem: Problem) -> str | None:
    if problem.deterministic:
        return "is not deterministic in linear memory"
    if not problem.differentiated and len(q) < len(k):
        return "would plan anew for each length of a growing cache"
    return None


def _at_bottom_right(q: Tensor, k: Tensor, problem: Problem) -> bool:
    return problem.bottom_right and problem.is_banded and not problem.is_square(q, k)


def _needs_copy(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[bool, bool, bool]:
    """For packed sequences, cuDNN adds up the queries' gradient at the queries' own offsets,
    whatever it is told. So the two must lie alike."""
    unlike_grad = bool(problem.spans) and problem.differentiated and not q.is_contiguous()
    return unlike_grad or not is_readable(q), not is_readable(k), not is_readable(v)


def _run(
    back: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    random: Tensor | None,
    **given: Tensor,
) -> None:
    layout = _layout(q, k, v, problem)
    graph = graph_for(layout, back)
    if isinstance(graph, str):
        raise RuntimeError(f"cuDNN ran this attention forward, but in backward {graph}")
    tensors: dict[Any, Tensor] = given
    for name, x, copy in zip("qkv", (q, k, v), _needs_copy(q, k, v, problem), strict=True):
        tensors[name] = x.clone(memory_format=torch.contiguous_format) if copy else x
    if problem.spans:
        count = layout.inputs[0].shape[0]
        for key in graph.offsets:
            tensors[key] = _offsets(problem.spans[key.of_keys], count, key.stride)
        tensors["q_lengths"], tensors["k_lengths"] = (_lengths(s, count) for s in problem.spans)
    if layout.bias:
        bias = q.new_empty(layout.bias)
        bias[:] = 0 if problem.bias is None else problem.bias.clamp(min=HIDDEN)
        tensors["bias"] = bias if problem.mask is None else bias.masked_fill_(problem.mask, HIDDEN)
    if random is not None:
        tensors |= {"seed": random, "offset": torch.zeros_like(random)}
    graph.run(tensors)


def _layout(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Layout:
    queries, keys = problem.spans or (None, None)
    copy_q, copy_k, copy_v = _needs_copy(q, k, v, problem)
    added = [x.shape for x in (problem.mask, problem.bias) if x is not None]
    return Layout(
        q.get_device(),
        q.dtype,
        (_form(q, copy_q, queries), _form(k, copy_k, keys), _form(v, copy_v, keys)),
        (_bucket(q.shape[0], 128), _bucket(k.shape[0], 128)) if problem.spans else None,
        (problem.left, problem.right, _at_bottom_right(q, k, problem)),
        problem.scale,
        problem.dropout,
        tuple(torch.broadcast_shapes(*added, (len(q), len(k)))) if added else None,
        problem.bias is not None and problem.bias.requires_grad,
    )


def _form(x: Tensor, copied: bool, spans: Spans | None) -> Form:
    packed = None if spans is None else (spans.longest, spans.count)
    return _form_of(x.shape, None if copied else x.stride(), packed)


@functools.lru_cache(maxsize=256)
def _form_of(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, packed: tuple[int, int] | None
) -> Form:
    length, batch, heads, width = shape
    token, row, head = strides[:3] if strides else (batch * heads * width, heads * width, width)
    if packed:
        length, batch = _bucket(packed[0], 128), _bucket(packed[1], 8)
        row = length * token
    return Form((batch, heads, length, width), (row, head, token, 1))


def _bucket(size: int, least: int) -> int:
    """A graph takes long to build, so one serves all packed batches of about its size."""
    return max(1 << (size - 1).bit_length(), least)


def _offsets(spans: Spans, count: int, stride: int) -> Tensor:
    def make() -> Tensor:
        return F.pad(spans.starts, (0, count + 1 - spans.count), value=spans.tokens) * stride

    return spans.memoize(("offsets", count, stride), make)


def _lengths(spans: Spans, count: int) -> Tensor:
    missing = count - spans.count
    return spans.memoize(("lengths", count), lambda: F.pad(spans.lengths.int(), (0, missing)))


KERNEL = Kernel(objection, forward, backward)
