"""Named parts of a step. The core only marks them; a `loop.Timer` brings the clock."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from stepfn.compat import torch_private

Section = AbstractContextManager[object]

TIMER: ContextVar[Callable[[str], Section] | None] = ContextVar("timer", default=None)


def timed() -> bool:
    return TIMER.get() is not None


def section(name: str) -> Section:
    if torch_private.is_compiling() or (timer := TIMER.get()) is None:
        return nullcontext()
    return timer(name)
