"""Tells the person who waits for a build how far it has come."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

REPORTS = 6

Item = TypeVar("Item")


def with_progress(task: str, files: Iterable[Item], total: int) -> Iterator[Item]:
    """Passes the files on as each is done, and logs the task and a few counts."""
    logger = terminal_logger()
    logger.info("%s, which takes minutes", task)
    for done, file in enumerate(files, 1):
        if done * REPORTS // total > (done - 1) * REPORTS // total:
            logger.info("%d of %d files are done", done, total)
        yield file


def terminal_logger() -> logging.Logger:
    """pip and uv hide a build's output, so it writes to the terminal itself, if there is one."""
    try:
        stream: TextIO = open("/dev/tty", "w")  # noqa: SIM115  (it serves until the build ends)
        stream.write("\n")  # The installer has left its own line open.
    except OSError:
        stream = sys.stdout
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("te-backend: %(message)s"))
    logger = logging.Logger("te_backend.build")  # It stands apart from setuptools' handlers.
    logger.addHandler(handler)
    return logger
