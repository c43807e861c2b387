"""The switch that makes a token's forward results independent of the rest of its batch.

It holds for the whole process, as Megatron's does. Our own kernels sum in one order anyway, so it
only reaches the libraries: cuBLASLt, the attention kernels, and the collectives.
"""

from collections.abc import Callable

enabled = False
on_change: list[Callable[[], None]] = []  # Each drops the plans that some module has kept.


def set_enabled(value: bool) -> None:
    global enabled
    enabled = value
    for forget in on_change:
        forget()
