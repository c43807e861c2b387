"""Output that only observes training must not end it. A rank says once that such output failed."""

import contextlib

from megatron_plugin.runtime.log import logger
from te_backend.debug.probe import rank_and_count


class FailureNotice:
    """`output` completes "cannot write"."""

    def __init__(self, output: str) -> None:
        self._output, self._is_given = output, False

    def __call__(self, error: Exception) -> None:
        if self._is_given:
            return
        self._is_given = True
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        say(
            f"warning: rank {rank_and_count()[0]} cannot write {self._output}: {reason}. "
            "Training goes on, and writing resumes when it can"
        )


def say(text: str) -> None:
    """On any rank. Standard output may lie on the disk that is full."""
    with contextlib.suppress(OSError):
        logger.warning(text)
