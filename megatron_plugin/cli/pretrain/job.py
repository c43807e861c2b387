"""A job that is ready to run, on whichever trainer the installed Megatron has."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

Loss = tuple[Tensor, Tensor, dict[str, Tensor]]  # The sum, the number of tokens, and what to log.
LossFunction = Callable[..., Loss]


class Job(NamedTuple):
    """`pretrain` is Megatron's, and lacks only `forward_step_func` and `store`."""

    pretrain: Callable[..., None]
    loss_function: LossFunction


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    """Megatron has this setting but no flag for it, and fills its config from flags by name."""
    if "--fp8-dot-product-attention" not in parser._option_string_actions:
        text = "Compute attention in FP8 wherever the linear layers do."
        parser.add_argument("--fp8-dot-product-attention", action="store_true", help=text)
    return parser


def is_hybrid(args: Namespace) -> bool:
    return getattr(args, "hybrid_layer_pattern", None) is not None
