"""Calls functions at the two ends of a model's backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parallel.distributed import _find_tensors

AtEnd = Callable[[], None]


def around_backward(outputs: object, begin: Callable[[], AtEnd | None]) -> None:
    """Calls `begin` once in every backward pass that reaches one of the tensors in `outputs`, and
    what it returns when that pass is over."""
    tasks: set[int] = set()

    def hook(_: Tensor) -> None:
        if (task := torch._C._current_graph_task_id()) not in tasks:
            tasks.add(task)
            if end := begin():
                torch.autograd.Variable._execution_engine.queue_callback(end)

    for output in _find_tensors(outputs):
        if output.grad_fn:
            output.register_hook(hook)
