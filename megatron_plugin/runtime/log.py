"""The few lines that rank 0 logs about what is active, and what fell back."""

import functools
import logging
import os
import sys

import torch.distributed as dist

logger = logging.getLogger("te_backend")


class _StdoutHandler(logging.Handler):
    """Looks `sys.stdout` up for each line, since launchers and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stdout.write(f"te-backend: {record.getMessage()}\n")
        sys.stdout.flush()


# A program that has set this logger up keeps its own handlers and level.
if not logger.handlers:
    logger.addHandler(_StdoutHandler())
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@functools.cache
def notice(text: str) -> None:
    """Logs each text once, on rank 0."""
    if (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)) == 0:
        logger.info(text)
