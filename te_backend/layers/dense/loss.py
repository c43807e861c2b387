"""Cross entropy over a vocabulary that is split over ranks, alone or with the output layer."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_backend.layers.core import LinearCall, LinearCore
from te_backend.layers.differentiation import DirectFunction, Grads, first_order_only
from te_backend.layers.gradients import main_grad_of
from te_backend.layers.shapes import as_rows, check_input
from te_backend.ops import batch_invariance
from te_backend.ops.cast import cast
from te_backend.ops.cross_entropy import cross_entropy_backward, softmax_statistics
from te_backend.ops.operand import EMPTY, PLAIN
from te_backend.parallel.collectives import gather_rows


def cross_entropy(logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The FP32 loss of each token: zero for a negative label, Inf for one past the vocabulary."""
    _check_labels(logits, labels)
    return _CrossEntropy.apply(logits, labels, group)


def linear_cross_entropy(
    core: LinearCore,
    training: bool,
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    group: dist.ProcessGroup | None,
    chunk_tokens: int | None,
) -> Tensor:
    """`cross_entropy(x @ weight.T, labels)`. The gradient of `x` covers this rank's classes only.

    With `chunk_tokens`, only that many tokens' logits exist at a time; backward makes them anew.
    """
    check_input(x, weight)
    _check_labels(x, labels)
    call = core.make_call(core, weight, None, training)
    return _LinearCrossEntropy.apply(call, chunk_tokens, labels, group, x, weight)


def _check_labels(x: Tensor, labels: Tensor) -> None:
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"the labels have shape {tuple(labels.shape)}; "
            f"pass one for each token, in shape {tuple(x.shape[:-1])}"
        )


def _first_class(classes: int, group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank() * classes


def _loss(
    statistics: Tensor, labels: Tensor, group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """The loss and the logsumexp over all ranks' classes."""
    logsumexp, picked = statistics
    if group is not None and group.size() > 1:
        shards = gather_rows(statistics[None], group)
        logsumexp, picked = shards[:, 0].logsumexp(0), shards[:, 1].amax(0)
        if batch_invariance.enabled:  # torch orders a reduction by the tensor's shape.
            logsumexp = functools.reduce(torch.logaddexp, shards[:, 0])
    return (logsumexp - picked).view(labels.shape).masked_fill(labels < 0, 0), logsumexp


class _CrossEntropy(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None
    ) -> Tensor:
        rows, flat_labels = as_rows(logits), labels.contiguous().view(-1)
        ctx.first_class = _first_class(rows.shape[1], group)
        statistics = softmax_statistics(rows, flat_labels, ctx.first_class)
        loss, logsumexp = _loss(statistics, labels, group)
        ctx.save_for_backward(rows, flat_labels, logsumexp)
        return loss

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_loss: Tensor) -> Grads:
        logits, labels, logsumexp = ctx.saved_tensors
        weights = grad_loss.contiguous().view(-1)
        grad = cross_entropy_backward(logits, labels, ctx.first_class, logsumexp, weights, PLAIN)
        return grad.values.view(*grad_loss.shape, logits.shape[1]), None, None


class _LinearCrossEntropy(DirectFunction):
    @staticmethod
    def forward(
        ctx: Any,
        call: LinearCall,
        chunk_tokens: int | None,
        labels: Tensor,
        group: dist.ProcessGroup | None,
        x: Tensor,
        weight: Tensor,
    ) -> Tensor:
        rows, flat_labels = as_rows(x), labels.contiguous().view(-1)
        ctx.call, ctx.shape, ctx.size = call, x.shape, chunk_tokens or max(len(rows), 1)
        ctx.first_class = _first_class(len(weight), group)
        statistics, kept_logits = [], None
        for chunk, chunk_labels in zip(
            rows.split(ctx.size), flat_labels.split(ctx.size), strict=True
        ):
            logits = call.forward(cast(chunk, call.input_request()))
            statistics.append(softmax_statistics(logits, chunk_labels, ctx.first_class))
            kept_logits = None if chunk_tokens else logits
            del logits
        loss, logsumexp = _loss(torch.cat(statistics, dim=1), labels, group)
        ctx.save_for_backward(kept_logits, weight, rows, flat_labels, logsumexp)
        return loss

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_loss: Tensor) -> Grads:
        call = ctx.call
        kept_logits, _, *by_token = ctx.saved_tensors
        by_token.append(grad_loss.contiguous().view(-1))
        in_main_grad = main_grad_of(call.weight, call.accumulate_main_grad) is not None
        # Nobody else has seen these logits, but another backward pass would need them.
        runs_again = torch._C._autograd._get_current_graph_task_keep_graph()
        may_overwrite = kept_logits is None or not runs_again
        grad_inputs = []
        grad_weight: Tensor | None = None
        for x, labels, logsumexp, weights in zip(
            *(tensor.split(ctx.size) for tensor in by_token), strict=True
        ):
            logits = kept_logits
            if logits is None:
                logits = call.forward(cast(x, call.input_request()))
            request = call.grad_request()
            grad = cross_entropy_backward(
                logits, labels, ctx.first_class, logsumexp, weights, request, may_overwrite
            )
            del logits
            rebuilt = cast(x, call.rebuild_request()) if call.needs_weight_grad else EMPTY
            grad_input, part, _ = call.backward(grad, rebuilt)
            grad_inputs.append(grad_input)
            del grad
            if grad_weight is not None and not in_main_grad:
                part = grad_weight.float().add_(part)
            grad_weight = part
        grad_input = grad_inputs[0] if len(grad_inputs) == 1 else torch.cat(grad_inputs)
        return None, None, None, None, grad_input.view(ctx.shape), grad_weight
