"""FP8 attention in plain torch. It rounds wherever the Hopper kernels do, and sums in FP32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from te_backend.attention.problem import Attended, Grads, Problem
from te_backend.attention.tiled import by_group, by_token, score_tiles, weights_of
from te_backend.ops.quantized import E4M3, E5M2

TILE = 128  # keys whose weights share a scale in forward
WEIGHT_SCALES = {E4M3: 2.0**8, E5M2: 2.0**15}
# A score's gradient is at most half the product of two norms, and half of that fits E5M2.
SCORE_GRAD_SCALE = 0.5


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Attended:
    queries, keys, values = (_rounded(x, _scale(x)) for x in by_group(k, problem, [q], [k, v]))
    output = queries.new_zeros(*queries.shape[:-1], v.shape[3])
    lse = queries.new_full((*queries.shape[:-1], 1), -torch.inf)
    with torch.autocast(q.device.type, enabled=False):
        for rows, cols, scores in score_tiles(q, k, queries, keys, problem):
            lse[..., rows, :] = scores.logsumexp(-1, keepdim=True)
            before = cols.start % TILE
            margins = (before, -cols.stop % TILE)
            tiles = F.pad(scores, margins, value=-torch.inf).unflatten(-1, (-1, TILE))
            tops = tiles.amax(-1, keepdim=True)
            weights = _rounded(weights_of(tiles, tops), WEIGHT_SCALES[E4M3])
            weights *= weights_of(tops, lse[..., rows, :, None])
            weights = weights.flatten(-2)[..., before : before + scores.shape[-1]]
            output[..., rows, :] = weights @ values[..., cols, :]
    return Attended(by_token(output, q), by_token(lse, lse).squeeze(3))


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Attended,
    problem: Problem,
    *,
    e5m2_weights: bool,
) -> Grads:
    by_query = [q, grad, result.output, result.lse.unsqueeze(3)]
    queries, grads, output, lse, keys, values = by_group(k, problem, by_query, [k, v])
    queries, keys = (_rounded(x, _scale(x)) for x in (queries, keys))
    of_grads, of_values = _scale(grads), _scale(values, *[output] * problem.is_partial)
    grads, values = _rounded(grads * of_grads, 1.0), _rounded(values * of_values, 1.0)
    offsets = (grads * (output * of_values)).sum(-1, keepdim=True)
    dtype = E5M2 if e5m2_weights else E4M3
    dq, dk, dv = (torch.zeros_like(x) for x in (queries, keys, values))
    with torch.autocast(q.device.type, enabled=False):
        for rows, cols, scores in score_tiles(q, k, queries, keys, problem):
            weights, own_grads = weights_of(scores, lse[..., rows, :]), grads[..., rows, :]
            dweights = own_grads @ values[..., cols, :].mT
            dscores = _rounded(weights * (dweights - offsets[..., rows, :]), SCORE_GRAD_SCALE, E5M2)
            weights = _rounded(weights, WEIGHT_SCALES[dtype], dtype)
            dv[..., cols, :] += (weights.mT @ own_grads).sum(2, keepdim=True)
            dk[..., cols, :] += (dscores.mT @ queries[..., rows, :]).sum(2, keepdim=True)
            dq[..., rows, :] = dscores @ keys[..., cols, :]
    dq, dk = (x * problem.scale / of_values / of_grads for x in (dq, dk))
    return by_token(dq, q), by_token(dk, k), by_token(dv / of_grads, v), None


def _scale(*tensors: Tensor) -> Tensor:
    """For each group, the largest power of two at which the norm of every row fits E4M3."""
    norms = torch.stack([x.double().norm(dim=4).amax((2, 3)) for x in tensors]).amax(0)
    scale = (torch.finfo(E4M3).max / norms).log2().floor().clamp(max=126).exp2()
    scale = scale.masked_fill(norms == 0, 1).masked_fill(~norms.isfinite(), torch.nan)
    return scale.float()[..., None, None, None]


def _rounded(x: Tensor, scale: Tensor | float, dtype: torch.dtype = E4M3) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x * scale).clamp_(-largest, largest).to(dtype).float().div_(scale)
