"""Calls functions at the two ends of a model's backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def around_backward(
    outputs: object, *, after: Callable[[], None], before: Callable[[], None] | None = None
) -> None:
    """Each is called once in every backward pass that reaches one of the tensors in `outputs`."""
    tasks: set[int] = set()

    def begin(_: Tensor) -> None:
        if (task := torch._C._current_graph_task_id()) not in tasks:
            tasks.add(task)
            if before:
                before()
            torch.autograd.Variable._execution_engine.queue_callback(after)

    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.grad_fn:
            output.register_hook(begin)
