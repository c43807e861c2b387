"""The norm of each query and key head together with RoPE, in one pass each way.

The parts of QKV are views as `gather_heads` takes them. Heads that the kernels cannot hold go
through the separate ops, to the same bits; on the CPU those are the reference.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_backend.ops.checks import check_beside, check_tensor
from te_backend.ops.extension import DTYPE_CODES, address, device_stream, kernels, runs_kernels
from te_backend.ops.norm import Norm, NormInput, norm_backward, norm_forward
from te_backend.ops.operand import NOTHING, PLAIN, Operand, Request, allocate
from te_backend.ops.quantized import Granularity, blocks
from te_backend.ops.rope import (
    Rotation,
    check_heads,
    describe_heads,
    describe_rotation,
    gather_heads,
    readable_heads,
)

PartialSums = Sequence[Tensor | None]  # for a norm's weight and its bias; `sum_rows` finishes them

LANE = 8  # the features that one thread holds
HEAD_DIMS = (8, 16, 32, 64, 128, 256)  # a head is a power of two of a warp's threads
MOST_HEAD_BYTES = 512  # 128 tokens of a head must fit in every chip's shared memory


class HeadNormArguments(NamedTuple):
    """The struct `HeadNorm` in csrc/kernels/api.h."""

    weight: int
    bias: int
    weight_sums: int
    bias_sums: int
    epsilon: float
    zero_centered: bool


def qk_norm_forward(
    parts: Sequence[Tensor], norms: Sequence[Norm], rotation: Rotation | None
) -> tuple[Tensor, Tensor]:
    """Of the three parts, the queries and the keys, normalized and then rotated.

    Each is a new [sequence, batch, heads, head_dim] tensor.
    """
    _check(parts, norms, rotation)
    if _has_kernel(parts[0]) and _pairs_whole_lanes(rotation):
        query, key = _launch_forward(parts[:2], norms, rotation)
    else:
        query, key = (
            _rotated(norm_forward(_rows(part), norm, PLAIN)[0].values.view(part.shape), rotation)
            for part, norm in zip(parts[:2], norms, strict=True)
        )
    return query.flatten(2, 3), key.flatten(2, 3)


def qk_norm_backward(
    grads: Sequence[Tensor],
    parts: Sequence[Tensor],
    norms: Sequence[Norm],
    rotation: Rotation | None,
    request: Request,
) -> tuple[Operand, list[PartialSums]]:
    """From the gradients of queries, keys and values: that of the packed QKV, in Megatron's order,
    and each norm's partial sums. `parts` are the inputs of `qk_norm_forward`."""
    _check(parts, norms, rotation)
    check_heads(grads, None, grouped=True)
    _check_gradient(grads[0], parts[0])
    if request.groups or (request.scaling and request.scaling.granularity is Granularity.TILE):
        raise ValueError("the gradient of QKV has no groups of rows, and no 128 x 128 scales")
    has_kernel = _has_kernel(parts[0])
    if not (has_kernel and _pairs_whole_lanes(rotation)):
        grads = [*(_rotated(grad, rotation, inverse=True) for grad in grads[:2]), grads[2]]
        rotation = None
    if has_kernel:
        return _launch_backward(grads, parts[:2], norms, rotation, request)
    grad_parts: list[Tensor] = []
    all_sums: list[PartialSums] = []
    for grad, part, norm in zip(grads[:2], parts[:2], norms, strict=True):
        _, kept = norm_forward(_rows(part), norm, NOTHING)
        grad_part, *sums = norm_backward(_rows(grad), kept, norm)
        grad_parts.append(grad_part.view(part.shape))
        all_sums.append(sums)
    return gather_heads([*grad_parts, grads[2]], None, request, grouped=True), all_sums


def head_norm_backward(
    grad: Tensor, saved: NormInput, norm: Norm
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`norm_backward` of [sequence, batch, heads, head_dim], summed as by `qk_norm_backward`."""
    if not _has_kernel(grad):
        return norm_backward(grad.contiguous().view(saved.x.shape), saved, norm)
    grad, x = grad.unsqueeze(2), saved.x.view(grad.shape).unsqueeze(2)
    _check([x], [norm], None)
    _check_gradient(grad, x)
    grad_input, ((weight_sums, bias_sums),) = _launch_backward([grad], [x], [norm], None, PLAIN)
    return grad_input.values.view(saved.x.shape), weight_sums, bias_sums


def _launch_forward(
    parts: Sequence[Tensor], norms: Sequence[Norm], rotation: Rotation | None
) -> list[Tensor]:
    queries = parts[0]
    sequence, batch, groups, per_group, head_dim = queries.shape
    parts, norms = [_aligned_heads(part) for part in parts], [_aligned_norm(n) for n in norms]
    outputs = [part.new_empty(*part.shape) for part in parts]
    kernels().qk_norm_forward(
        device_stream(queries),
        (DTYPE_CODES[queries.dtype], sequence * batch, groups * (per_group + 2) * head_dim),
        [describe_heads(part) for part in parts],
        (batch, groups, per_group, head_dim, True),
        [_describe(norm, (None, None)) for norm in norms],
        describe_rotation(rotation, inverse=False),
        [output.data_ptr() for output in outputs],
    )
    return outputs


def _launch_backward(
    grads: Sequence[Tensor],
    parts: Sequence[Tensor],
    norms: Sequence[Norm],
    rotation: Rotation | None,
    request: Request,
) -> tuple[Operand, list[PartialSums]]:
    """Of queries, keys and values, or of queries alone."""
    queries = parts[0]
    sequence, batch, groups, per_group, head_dim = queries.shape
    rows, cols = sequence * batch, groups * (per_group + len(grads) - 1) * head_dim
    grads, parts = ([_aligned_heads(x) for x in tensors] for tensors in (grads, parts))
    norms = [_aligned_norm(norm) for norm in norms]
    sums: list[PartialSums] = []
    for part, norm in zip(parts, norms, strict=True):
        of_weight = part.new_empty(
            blocks(rows) * groups * part.shape[3], head_dim, dtype=torch.float32
        )
        sums.append((of_weight, None if norm.bias is None else torch.empty_like(of_weight)))
    operand, pointers = allocate(queries, rows, cols, request)
    kernels().qk_norm_backward(
        device_stream(queries),
        (DTYPE_CODES[queries.dtype], rows, cols),
        [describe_heads(grad) for grad in grads] * (3 // len(grads)),
        [describe_heads(part) for part in parts] * (2 // len(parts)),
        (batch, groups, per_group, head_dim, len(grads) == 3),
        list(map(_describe, norms, sums)) * (2 // len(norms)),
        describe_rotation(rotation, inverse=True),
        pointers,
    )
    return operand, sums


def _has_kernel(heads: Tensor) -> bool:
    head_dim = heads.shape[-1]
    fits = head_dim in HEAD_DIMS and head_dim * heads.itemsize <= MOST_HEAD_BYTES
    return fits and runs_kernels(heads)


def _pairs_whole_lanes(rotation: Rotation | None) -> bool:
    if rotation is None:
        return True
    angles, multiple = rotation.angles, LANE if rotation.interleaved else 2 * LANE
    return angles.shape[-1] % multiple == 0 and angles.data_ptr() % 16 == 0


def _aligned_heads(part: Tensor) -> Tensor:
    part = readable_heads(part)
    start, per_token, per_group, per_head = describe_heads(part)
    if start % 16 or (per_token | per_group | per_head) % LANE:
        return part.clone(memory_format=torch.contiguous_format)
    return part


def _aligned_norm(norm: Norm) -> Norm:
    if (norm.weight.data_ptr() | address(norm.bias)) % 16 == 0:
        return norm
    bias = None if norm.bias is None else norm.bias.clone()
    return norm._replace(weight=norm.weight.clone(), bias=bias)


def _describe(norm: Norm, sums: PartialSums) -> HeadNormArguments:
    return HeadNormArguments(
        weight=norm.weight.data_ptr(),
        bias=address(norm.bias),
        weight_sums=address(sums[0]),
        bias_sums=address(sums[1]),
        epsilon=norm.eps,
        zero_centered=norm.zero_centered,
    )


def _rows(part: Tensor) -> Tensor:
    """A row for each head."""
    joined = part if part.is_contiguous() else gather_heads([part], None, PLAIN).values
    return joined.contiguous().view(-1, part.shape[-1])


def _rotated(part: Tensor, rotation: Rotation | None, inverse: bool = False) -> Tensor:
    if rotation is None:
        return part
    return gather_heads([part], rotation, PLAIN, inverse=inverse).values.view(part.shape)


def _check(parts: Sequence[Tensor], norms: Sequence[Norm], rotation: Rotation | None) -> None:
    check_heads(parts, rotation, grouped=False)
    if len(norms) != len(parts[:2]):
        raise ValueError("pass one norm for the queries, and one for the keys")
    queries = parts[0]
    for norm in norms:
        check_tensor("the norm's weight", norm.weight, (queries.shape[-1],), queries)
        check_tensor("the norm's bias", norm.bias, (queries.shape[-1],), queries)


def _check_gradient(grad: Tensor, part: Tensor) -> None:
    check_beside("the gradient", grad, part)
    if grad.shape != part.shape:
        raise ValueError(
            f"a gradient of shape {tuple(grad.shape)} does not go with heads of shape "
            f"{tuple(part.shape)}"
        )
