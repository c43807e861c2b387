"""Tells a job that was refused, which takes one line to say, from a fault, whose place matters."""

import traceback
from pathlib import Path

from megatron_plugin.runtime.refusal import Refusal


def reason_of(error: BaseException) -> str | None:
    """For an error from a job's set-up. Megatron refuses with assertions and with many classes."""
    if failures := getattr(error, "failures", None):  # torch's checkpoints wrap the real error
        [(cause, _), *_] = failures.values()
        what = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
        return _one_line(f"the checkpoint cannot be loaded into this job: {what}")
    if isinstance(error, Refusal):
        return str(error)
    if not isinstance(error, Exception):
        return None
    place = traceback.extract_tb(error.__traceback__)[-1]
    code = place.line or ""
    where = f"in {Path(place.filename).name}, line {place.lineno}"
    if isinstance(error, AssertionError) and not str(error):
        return f"this job fails `{code}` {where}"
    if isinstance(error, ZeroDivisionError):
        return f"this job divides by zero at `{code}` {where}; make that size at least 1"
    kinds = (AssertionError, ImportError, OSError, ValueError)
    return _one_line(str(error)) if isinstance(error, kinds) or code.startswith("raise") else None


def _one_line(text: str) -> str:
    return " ".join(text.split())
