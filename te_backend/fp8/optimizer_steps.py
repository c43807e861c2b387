"""Counts the steps of all torch optimizers, which Megatron's are built on. They change weights
through `.data`, unseen by torch's version counter."""

import functools

from torch.optim.optimizer import register_optimizer_step_post_hook

count = 0


@functools.cache
def start_counting() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(*_: object) -> None:
    global count
    count += 1
