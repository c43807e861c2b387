"""Tells whether autograd is running a backward pass, and puts work off until its end."""

from collections.abc import Callable

import torch

_backward_id = torch._C._current_graph_task_id  # -1 outside a backward pass
_queued: set[Callable[[], None]] = set()
_queued_in = -1


def is_in_backward() -> bool:
    return _backward_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> bool:
    """It runs once, however often a pass asks. True for the first request within a pass."""
    global _queued_in
    if (task := _backward_id()) == -1:
        return False
    if task != _queued_in:
        _queued_in = task
        _queued.clear()
    if callback in _queued:
        return False
    _queued.add(callback)
    torch.autograd.Variable._execution_engine.queue_callback(callback)
    return True
