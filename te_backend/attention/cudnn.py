"""cuDNN's fused attention."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from te_backend.attention.buckets import (
    SHORTEST,
    Staging,
    bucket,
    compact,
    has_exact_plan,
    whole_sequences,
)
from te_backend.attention.cudnn_faults import known_fault
from te_backend.attention.cudnn_graphs import COMPILING, Form, Layout, graph_for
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
from te_backend.ops.log import notice

HIDDEN = -60_000.0  # a bias that hides a key; with -inf, a wholly hidden tile would give NaN


class DenseGrad(torch.autograd.Function):
    """Makes the gradient of torch's cuDNN attention contiguous. torch keeps a backward plan for
    the strides of the first gradient that it sees, and would read every later one with those."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.contiguous() if torch.compiler.is_compiling() else readable(grad.contiguous())


def through_torch(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor | None:
    """The output, if torch's own binding takes the problem. It costs the host half as much."""
    if not (is_plain(q, k, problem) and q.is_cuda) or _policy(q, k, problem):
        return None
    if needs_tensor_cores(q, k) or known_fault(q, v, packed=False) or not has_exact_plan(q, k):
        return None
    if not all(map(is_readable, (q, k, v))):
        return None
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    dropout, causal = problem.dropout, problem.right == 0
    question = cuda.SDPAParams(q, k, v, None, dropout, causal, q.shape[1] != k.shape[1])
    if not cuda.can_use_cudnn_attention(question):
        return None
    notice(COMPILING)
    output = torch._scaled_dot_product_cudnn_attention(
        q, k, v, None, torch.is_grad_enabled(), dropout, causal, scale=problem.scale
    )[0].permute(2, 0, 1, 3)
    return DenseGrad.apply(output) if output.requires_grad else output


def is_plain(q: Tensor, k: Tensor, problem: Problem) -> bool:
    """Whether torch's `scaled_dot_product_attention` says the same without a mask."""
    return (
        problem.spans is problem.mask is problem.bias is problem.left is None
        and problem.softcap is problem.max_logits is None
        and problem.right in (None, 0)
        and not _at_bottom_right(q, k, problem)
    )


def objection(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> str | None:
    if reason := needs_tensor_cores(q, k) or _policy(q, k, problem):
        return reason
    if fault := known_fault(q, v, packed=bool(problem.spans)):
        return fault
    if problem.softcap and not (
        problem.spans is problem.mask is problem.bias is None and has_exact_plan(q, k)
    ):
        return "takes a soft cap only for fixed lengths, without packing, mask or bias"
    if problem.spans and (problem.mask is not None or problem.bias is not None):
        return "takes no mask or bias for packed sequences"
    if problem.spans and (q.shape[3] % 16 or v.shape[3] % 16):
        return "takes packed sequences only with head dimensions that are multiples of 16"
    if problem.bias is not None and problem.bias.dtype != q.dtype:
        return f"would round the bias to {q.dtype}"
    layout = _layout(q, k, v, problem, _staging(q, k, v, problem))
    if layout.bias and layout.bias_grad and layout.bias[:2] != (1, q.shape[2]):
        return (
            "learns a bias only for each head, with the same padding and mask for the whole batch"
        )
    graphs = (graph_for(layout, back) for back in (False, True)[: 1 + problem.differentiated])
    return next((graph for graph in graphs if isinstance(graph, str)), None)


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    staging = _staging(q, k, v, problem)
    layout = _layout(q, k, v, problem, staging)
    length, batch, heads, _ = shape = (*staging.size(q), q.shape[2], v.shape[3])
    if problem.spans:  # cuDNN does not write between the sequences.
        output, lse = q.new_zeros(shape), q.new_full(shape[:3], -torch.inf, dtype=torch.float32)
    elif layout.tokens:
        output, lse = q.new_empty(shape), q.new_empty(shape[:3], dtype=torch.float32)
    else:
        output = q.new_empty(shape)
        lse = q.new_empty(batch, heads, length, dtype=torch.float32).permute(2, 0, 1)
    random = torch.randint(2**62, (1,), device=q.device) if problem.dropout else None
    tensors = _inputs(q, k, v, problem, staging, layout, random) | {"output": output, "lse": lse}
    if problem.max_logits is not None:
        tensors["top"] = torch.full_like(lse.zero_(), -torch.inf)
    _run(layout, tensors, _spans(q, k, problem, staging), backward=False)
    if problem.max_logits is not None:
        problem.max_logits.clamp_(min=staging.undo(tensors["top"], q).amax((0, 1)))
        lse.log_().add_(tensors["top"])
    if not staging.keeps(q):  # A view would hold on to the padding until backward.
        output = compact(staging.undo(output, q))
    return Attended(output, staging.undo(lse, q), random)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, problem: Problem
) -> Grads:
    staging = _staging(q, k, v, problem)
    layout = _layout(q, k, v, problem, staging)
    tensors = _inputs(q, k, v, problem, staging, layout, result.state)
    inputs, lse = [tensors[name] for name in "qkv"], staging.apply(result.lse)
    lse = (lse if layout.tokens else lse.permute(1, 2, 0)).contiguous()
    dq, dk, dv = _zeros_like(*inputs) if layout.tokens else (x.new_empty(x.shape) for x in inputs)
    tensors |= {
        "dq": dq,
        "dk": dk,
        "dv": dv,
        "output": readable(staging.apply(result.output).contiguous()),
        "grad": readable(staging.apply(grad).contiguous()),
        "lse": lse.clone() if lse.data_ptr() % 16 else lse,  # A ring's piece can start anywhere.
    }
    if layout.bias and layout.bias_grad:
        tensors["dbias"] = q.new_zeros(layout.bias)
    _run(layout, tensors, _spans(q, k, problem, staging), backward=True)
    dbias = None
    if problem.bias is not None and layout.bias_grad:
        dbias = tensors["dbias"][..., : len(q), : len(k)].sum_to_size(problem.bias.shape)
    return staging.undo(dq, q), staging.undo(dk, k), staging.undo(dv, v), dbias


def _zeros_like(*tensors: Tensor) -> list[Tensor]:
    """In one launch, since short sequences leave the GPU waiting for the host."""
    sizes = [x.numel() for x in tensors]
    parts = tensors[0].new_zeros(sum(sizes)).split_with_sizes(sizes)
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def _policy(q: Tensor, k: Tensor, problem: Problem) -> str | None:
    if problem.deterministic:
        return "is not deterministic in linear memory"
    if problem.reads_cache(q, k):
        return "would copy a growing cache in each step"
    return None


def _at_bottom_right(q: Tensor, k: Tensor, problem: Problem) -> bool:
    return problem.bottom_right and problem.is_banded and not problem.is_square(q, k)


def _staging(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Staging:
    if problem.spans or has_exact_plan(q, k):
        return Staging.AS_GIVEN
    can_pack = problem.mask is problem.bias is None and q.shape[3] % 16 == v.shape[3] % 16 == 0
    return Staging.PACKED if can_pack and not known_fault(q, v, packed=True) else Staging.PADDED


def _spans(q: Tensor, k: Tensor, problem: Problem, staging: Staging) -> tuple[Spans, Spans] | None:
    if staging is Staging.AS_GIVEN:
        return problem.spans
    queries = whole_sequences(q)
    return queries, queries if len(q) == len(k) else whole_sequences(k)


def _needs_copy(x: Tensor, problem: Problem, staging: Staging) -> bool:
    """Packed backward places partial gradients in its workspace by the inputs' offsets, whatever it
    is told, but sizes it by the gradients' strides. A view of QKV can have it write past the end.
    """
    if not staging.keeps(x) or not is_readable(x):
        return True
    is_packed = bool(problem.spans) or staging is Staging.PACKED
    return is_packed and problem.differentiated and not x.is_contiguous()


def _inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    staging: Staging,
    layout: Layout,
    random: Tensor | None,
) -> dict[Any, Tensor]:
    """What both directions read, apart from the lengths."""
    tensors: dict[Any, Tensor] = {}
    for name, x in zip("qkv", (q, k, v), strict=True):
        is_compacted = staging.keeps(x) and _needs_copy(x, problem, staging)
        tensors[name] = compact(x) if is_compacted else staging.apply(x)
    if layout.bias:
        tensors["bias"] = q.new_zeros(layout.bias)
        bias = tensors["bias"][: q.shape[1], :, : len(q), : len(k)]
        if problem.bias is not None:
            bias.copy_(problem.bias.clamp(min=HIDDEN))
        if problem.mask is not None:
            bias.masked_fill_(problem.mask, HIDDEN)
    if random is not None:
        tensors |= {"seed": random, "offset": torch.zeros_like(random)}
    return tensors


def _run(
    layout: Layout, tensors: dict[Any, Tensor], spans: tuple[Spans, Spans] | None, *, backward: bool
) -> None:
    graph = graph_for(layout, backward)
    if isinstance(graph, str):
        raise RuntimeError(f"cuDNN ran this attention forward, but in backward {graph}")
    if spans:
        count = layout.inputs[0].shape[0]
        for key in graph.offsets:
            tensors[key] = _offsets(spans[key.of_keys], count, key.stride)
        tensors["q_lengths"], tensors["k_lengths"] = (_lengths(side, count) for side in spans)
    graph.run(tensors)


def _layout(q: Tensor, k: Tensor, v: Tensor, problem: Problem, staging: Staging) -> Layout:
    queries, keys = problem.spans or (None, None)
    copy_q, copy_k, copy_v = (_needs_copy(x, problem, staging) for x in (q, k, v))
    (q_length, batch), (k_length, _) = staging.size(q), staging.size(k)
    is_packed, bias = bool(problem.spans) or staging is Staging.PACKED, None
    if added := [x.shape for x in (problem.mask, problem.bias) if x is not None]:
        rows, heads = (max(shape[side] for shape in added) for side in (0, 1))
        bias = (batch if rows > 1 else 1, heads, q_length, k_length)
    return Layout(
        device=q.get_device(),
        dtype=q.dtype,
        inputs=(
            _form(q, copy_q, queries, staging),
            _form(k, copy_k, keys, staging),
            _form(v, copy_v, keys, staging),
        ),
        tokens=(bucket(q_length, SHORTEST), bucket(k_length, SHORTEST)) if is_packed else None,
        has_lengths=is_packed or staging is Staging.PADDED,
        band=(problem.left, problem.right, _at_bottom_right(q, k, problem)),
        scale=problem.scale,
        dropout=problem.dropout,
        bias=bias,
        bias_grad=problem.bias is not None and problem.bias.requires_grad,
        softcap=problem.softcap,
        has_top=problem.max_logits is not None,
    )


def _form(x: Tensor, copied: bool, spans: Spans | None, staging: Staging) -> Form:
    shape, packed = x.shape, None if spans is None else (spans.longest, spans.count)
    if staging is not Staging.AS_GIVEN:
        packed = (shape[0], shape[1]) if staging is Staging.PACKED else None
        shape = torch.Size((*staging.size(x), *shape[2:]))
    return _form_of(shape, None if copied else x.stride(), packed)


@functools.lru_cache(maxsize=256)
def _form_of(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, packed: tuple[int, int] | None
) -> Form:
    length, batch, heads, head_dim = shape
    token, row, head = (
        strides[:3] if strides else (batch * heads * head_dim, heads * head_dim, head_dim)
    )
    if packed:
        length, batch = bucket(packed[0], SHORTEST), bucket(packed[1], 8)
        row = length * token
    return Form((batch, heads, length, head_dim), (row, head, token, 1))


def _offsets(spans: Spans, count: int, stride: int) -> Tensor:
    def bounds() -> Tensor:
        return F.pad(spans.starts, (0, count + 1 - spans.count), value=spans.tokens)

    return spans.memoize(
        ("offsets", count, stride), lambda: spans.memoize(("bounds", count), bounds) * stride
    )


def _lengths(spans: Spans, count: int) -> Tensor:
    missing = count - spans.count
    return spans.memoize(("lengths", count), lambda: F.pad(spans.lengths.int(), (0, missing)))


KERNEL = Kernel(objection, forward, backward)
