"""A job that is ready to run, on whichever trainer the installed Megatron has."""

from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

Loss = tuple[Tensor, Tensor, dict[str, Tensor]]  # The sum, the number of tokens, and what to log.
LossFunction = Callable[..., Loss]


class Job(NamedTuple):
    """`pretrain` is Megatron's, and lacks only `forward_step_func` and `store`."""

    pretrain: Callable[..., None]
    loss_function: LossFunction


def is_hybrid(args: Namespace) -> bool:
    return getattr(args, "hybrid_layer_pattern", None) is not None
