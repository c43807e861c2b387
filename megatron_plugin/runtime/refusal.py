"""How a job that cannot run is told so: all its problems in one message, without a traceback."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import TracebackType

_collected: ContextVar[list[str] | None] = ContextVar("collected_problems", default=None)


class Refusal(ValueError):
    """Its arguments are the problems. Each names a setting, and the cure."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return self.args[0]
        return "\n  - ".join([f"this job has {len(self.args)} problems:", *self.args])


def unsupported(what: str) -> str:
    return f"te-backend does not support {what}"


def refuse(problems: Iterable[str]) -> None:
    """Raises if there are any, unless `together` is collecting them."""
    collected, found = _collected.get(), list(problems)
    if collected is not None:
        collected += found
    elif found:
        raise Refusal(*dict.fromkeys(found))


@contextlib.contextmanager
def together() -> Iterator[list[str]]:
    """Collects the problems that are refused inside, and raises them at its end.

    Code that runs on after a problem may fail because of it, so such an error is only the cause.
    """
    if (outer := _collected.get()) is not None:
        yield outer
        return
    problems: list[str] = []
    token, cause = _collected.set(problems), None
    try:
        yield problems
    except Refusal as refusal:
        problems += refusal.args
    except Exception as error:
        if not problems:
            raise
        cause = error
    finally:
        _collected.reset(token)
    if problems:
        raise Refusal(*dict.fromkeys(problems)) from cause


@contextlib.contextmanager
def going_on() -> Iterator[None]:
    """Within `together`, a refusal ends only this block."""
    try:
        yield
    except Refusal as refusal:
        refuse(refusal.args)


@functools.cache
def hide_tracebacks() -> None:
    """A refusal that nobody catches ends the program with its message alone."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, Refusal):
            sys.stderr.write(f"error: {error}\n")
        else:
            previous(kind, error, trace)

    sys.excepthook = hook
