"""Hands parameter gradients over: straight into Megatron's `main_grad`, or to autograd.

The first way is a shortcut, taken only where nobody could tell. Autograd is then given true zeros,
so that a gradient from elsewhere, such as a penalty in the loss, still counts.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from te_backend.layers.unmodified import STOCK_PACKAGES, is_from
from te_backend.ops.cast import sum_rows
from te_backend.ops.extension import device_stream

_capturing_for_ddp = False  # a global, since backward runs on autograd's threads
# By a parameter's id, since its attributes are saved with it. A group keeps its parameters alive.
_bucket_groups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# By a parameter's id, the hooks of its `AccumulateGrad` node. An entry lasts as long as the node,
# which keeps the parameter alive.
_node_pre_hooks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_node_post_hooks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# torch numbers all hooks. By a parameter's id, how far it had got when the node had no foreign one.
_unhooked_at: dict[int, int] = {}


@contextlib.contextmanager
def capturing_for_ddp() -> Iterator[None]:
    """For a CUDA graph that is captured with `torch.autograd.grad`, but stands for `backward`."""
    global _capturing_for_ddp
    _capturing_for_ddp = True
    try:
        yield
    finally:
        _capturing_for_ddp = False


def main_grads_of(parameters: Sequence[Any], accumulate: bool) -> list[Tensor] | None:
    """In a backward pass: where to add these gradients, or None if autograd is to get them all."""
    # FSDP lends its buffers only briefly.
    if not accumulate or hasattr(parameters[0], "__fsdp_param__"):
        return None
    main_grads: list[Any] = [getattr(parameter, "main_grad", None) for parameter in parameters]
    if _pass_fills_every_grad() and _can_bypass_autograd(parameters, main_grads):
        return main_grads
    for parameter, main_grad in zip(parameters, main_grads, strict=True):
        if main_grad is not None and not _is_under_ddp(parameter):
            _move_once_accumulated(parameter)
    return None


def main_grad_of(parameter: Tensor, accumulate: bool) -> Tensor | None:
    main_grads = main_grads_of([parameter], accumulate)
    return main_grads[0] if main_grads else None


def placeholder_grad(parameter: Tensor) -> Tensor | None:
    """What autograd gets once the true gradient is in `main_grad`.

    Megatron's DDP needs a tensor to reduce, and only for a tensor does autograd make its hook wait
    for a side stream. Both kinds of zeros take no memory and no kernel. Sparse ones suit any DDP,
    but cost the host more.
    """
    if _capturing_for_ddp or not _is_under_ddp(parameter):
        return None
    buckets = _bucket_groups.get(id(parameter))
    if buckets is not None and not (buckets.is_last_microbatch or _is_on_side_stream(parameter)):
        return None
    if getattr(parameter, "ddp_skips_zero_tensors", False) and not getattr(
        parameter, "zero_out_wgrad", False
    ):
        return torch._efficientzerotensor(
            parameter.shape, dtype=parameter.dtype, device=parameter.device
        )
    return torch.zeros_like(parameter, layout=torch.sparse_coo)


def placeholder_grads(parameters: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """For the experts of one layer. They are many, so they get none until DDP is to reduce."""
    if is_reducing(_bucket_groups.get(id(parameters[0]))):
        return tuple(map(placeholder_grad, parameters))
    return (None,) * len(parameters)


def note_bucket_group(parameter: Tensor, buckets: Any) -> None:
    """Promises that DDP's hook does without a gradient, unless `is_reducing(buckets)`."""
    _bucket_groups[id(parameter)] = buckets


def is_reducing(buckets: Any) -> bool:
    """Whether the hooks of this bucket group of Megatron's may start a reduction in this pass."""
    return buckets is None or (
        buckets.is_last_microbatch and buckets.ddp_config.overlap_grad_reduce
    )


def vector_grad(
    parameter: Tensor | None, partial_sums: Tensor | None, accumulate: bool
) -> Tensor | None:
    """The gradient of a bias or of a norm's weight, from a kernel's partial sums."""
    if parameter is None or partial_sums is None or not parameter.requires_grad:
        return None
    main_grad = main_grad_of(parameter, accumulate)
    if main_grad is None:
        return sum_rows(partial_sums, torch.empty_like(parameter), accumulate=False)
    sum_rows(partial_sums, main_grad, accumulate=True)
    return placeholder_grad(parameter)


def _pass_fills_every_grad() -> bool:
    """False under `torch.autograd.grad`, `backward(inputs=...)` and `create_graph=True`."""
    is_whole = _capturing_for_ddp or torch.autograd._is_checkpoint_valid()
    return is_whole and not torch.is_grad_enabled()


def _can_bypass_autograd(parameters: Sequence[Any], main_grads: Sequence[Tensor | None]) -> bool:
    hook_count = RemovableHandle.next_id
    for parameter, main_grad in zip(parameters, main_grads, strict=True):
        if main_grad is None or parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return False
        if _unhooked_at.get(id(parameter)) != hook_count and parameter.requires_grad:
            if _has_foreign_node_hooks(parameter):
                return False
            _unhooked_at[id(parameter)] = hook_count
    return True


def _has_foreign_node_hooks(parameter: Tensor) -> bool:
    """A node's hooks of one kind share a dictionary, which only a hook's handle gives away."""
    key = id(parameter)
    before: Any = _node_pre_hooks.get(key)
    after: Any = _node_post_hooks.get(key)
    if before is None or after is None:
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        with node.register_prehook(lambda _: None) as handle:
            before = _node_pre_hooks[key] = handle.hooks_dict_ref()
        with node.register_hook(lambda *_: None) as handle:
            after = _node_post_hooks[key] = handle.hooks_dict_ref()
    # Stock hooks, DDP's above all, know that a gradient may be a placeholder.
    return bool(before) or not all(is_from(hook, STOCK_PACKAGES) for hook in after.values())


def _is_on_side_stream(parameter: Tensor) -> bool:
    return parameter.is_cuda and device_stream(parameter)[1] != 0


def _is_under_ddp(parameter: Tensor) -> bool:
    """Megatron's DDP adds whatever reaches `.grad` to `main_grad`."""
    return hasattr(parameter, "grad_added_to_main_grad")


def _move_once_accumulated(parameter: Any) -> None:
    """Does that part of DDP's work, after the parameter's own hooks have run."""

    def move(*_: Any) -> None:
        handle.remove()
        if parameter.grad is not None:
            parameter.main_grad.add_(parameter.grad)
            parameter.grad = None

    handle = torch.autograd.graph.get_gradient_edge(parameter).node.register_hook(move)
