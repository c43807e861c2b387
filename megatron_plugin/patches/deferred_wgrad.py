"""`defer_embedding_wgrad_compute`: the output layer's weight gradient waits for the flush."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.distributed import ProcessGroup

from megatron_plugin.patches.wgrad import LINEAR, add_weight_grad
from megatron_plugin.runtime.patching import Feature, Original, Patch, replace_with, wrap
from te_backend.parallel.collectives import Pending, gather_together

if TYPE_CHECKING:
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup

_HELD = "_held_reductions"  # A weight has this list while its gradient is incomplete.


class _Product(NamedTuple):
    """Takes the place of the gradient alone in Megatron's buffer."""

    x: Tensor
    grad: Tensor
    weight: Any


def _linear_backward(
    original: Original, ctx: Any, grad_output: Tensor
) -> tuple[Tensor | None, ...]:
    if (buffer := ctx.grad_output_buffer) is None:
        return original(ctx, grad_output)
    waiting, (x, weight) = len(buffer), ctx.saved_tensors
    grads = original(ctx, grad_output)
    if len(buffer) > waiting:
        buffer[-1] = _Product(x.detach(), buffer[-1], weight)
        vars(weight).setdefault(_HELD, [])
    return grads


def _start_grad_sync(
    original: Original, buckets: "_ParamAndGradBucketGroup", *args: object, **kwargs: object
) -> None:
    if weights := [weight for weight in buckets.params if _HELD in vars(weight)]:
        vars(weights[0])[_HELD].append(partial(original, buckets, *args, **kwargs))
    else:
        original(buckets, *args, **kwargs)


def _start_gather(x: Tensor, group: ProcessGroup | None) -> Pending:
    if group is None:
        return Pending(x)
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    return Pending(whole, gather_together([whole], [x.contiguous()], group))


def drain_embedding_wgrad_compute(
    config: TransformerConfig,
    embedding_activation_buffer: list[Tensor],
    grad_output_buffer: list[_Product],
    weight: Tensor | None,
    tp_group: ProcessGroup,
) -> None:
    """Megatron's inputs and `weight` go unused, since under MTP they are not the right ones."""
    embedding_activation_buffer.clear()
    products, group = grad_output_buffer, tp_group if config.sequence_parallel else None
    reductions = [start for each in products for start in vars(each.weight).pop(_HELD, ())]
    upcoming = _start_gather(products[0].x, group) if products else None
    while upcoming is not None:
        x, (_, grad, owner) = upcoming.wait(), products.pop(0)
        upcoming = _start_gather(products[0].x, group) if products else None  # beside this GEMM
        is_lent = hasattr(owner, "__fsdp_param__")
        add_weight_grad(x, grad, owner.get_main_grad() if is_lent else owner.main_grad)
    for start in reductions:
        start()


FEATURE = Feature(
    "defer_embedding_wgrad_compute",
    [
        Patch(
            "core.utils:drain_embedding_wgrad_compute",
            replace_with(drain_embedding_wgrad_compute),
            "it imports Apex, and fails on a single microbatch",
            everywhere=True,
        ),
        Patch(
            f"{LINEAR}.backward",
            wrap(_linear_backward),
            "under MTP, its drain would pair inputs with the wrong gradients and weight",
        ),
        Patch(
            "core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup.start_grad_sync",
            wrap(_start_grad_sync),
            "the deferred gradient would miss the reduction over data-parallel ranks",
        ),
    ],
    is_configured=lambda config: getattr(config, "defer_embedding_wgrad_compute", False),
)
