"""Weight gradients that a schedule computes later than autograd would, beside communication."""

from collections import deque
from collections.abc import Callable

import torch


class DelayedGrads:
    """One layer's products for `main_grad`, and whatever must follow them, in order."""

    def __init__(self) -> None:
        self.is_on = False
        self._waiting: deque[Callable[[], object]] = deque()

    def submit(self, product: Callable[[], object]) -> None:
        if self.is_on:
            self._waiting.append(product)
        else:
            product()

    def then(self, action: Callable[[], object]) -> None:
        """Runs `action` once the gradients that were submitted so far are in `main_grad`."""
        if self._waiting:
            self._waiting.append(action)
        else:
            action()

    @torch.no_grad()
    def compute(self) -> None:
        while self._waiting:
            self._waiting.popleft()()
