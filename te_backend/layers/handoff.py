"""Joins the two autograd nodes of a fused MLP.

With a node for each linear layer, FC2's weight is waited for only after FC1's GEMM, and its
gradient is handed over before FC1's are begun. So DDP's collectives have a GEMM to hide behind.
"""

from typing import Any

from torch import Tensor


class Handoff:
    """Carries what the nodes pass to each other, which autograd could not, since it may be in FP8.

    Autograd sees only an empty tensor that links the two, and has no gradient.
    """

    def __init__(self) -> None:
        self._held: tuple[Any, ...] = ()

    def link(self, ctx: Any, first: Tensor, *others: object) -> Tensor:
        """Ends the first node's `forward`."""
        ctx.handoff = self
        ctx.set_materialize_grads(False)
        self.give(first, *others)
        return first.new_empty(0)

    def give(self, *values: object) -> None:
        self._held = values

    def take(self) -> tuple[Any, ...]:
        """Lets go of them, so that the taker can free each as soon as it is done."""
        held, self._held = self._held, ()
        return held


def nothing_to_wait_for() -> None:
    pass
