"""Putting off SIGTERM and Ctrl-C until the work in hand is safe."""

import os
import signal
import threading
from typing import Any


class Interrupts:
    """Puts off SIGTERM and Ctrl-C until a `with` block ends, so that a loop can save first.

    In the block, a signal only makes this object true. When the block ends, it raises
    `SystemExit(143)` or `KeyboardInterrupt`. A second Ctrl-C raises at once. Outside the main
    thread this does nothing.

    Examples:
        >>> with loop.Interrupts() as interrupted:
        ...     bool(interrupted)
        False
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._before: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self._received is not None

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._before[number] = signal.signal(number, self.receive)
            _active.append(self)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.restore()
        received, self._received = self._received, None
        if kind is None and received is not None:
            raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)

    def restore(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())
        if self in _active:
            _active.remove(self)

    def receive(self, number: int, _: object = None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = self._received or number
        # The signal may have reached a DataLoader's workers too, and torch would answer their
        # deaths by raising in the middle of the step or the save.
        child = getattr(signal, "SIGCHLD", None)
        if (
            self._before
            and child
            and child not in self._before
            and callable(signal.getsignal(child))
        ):
            self._before[child] = signal.signal(child, lambda *_: None)


_active: list[Interrupts] = []


def _restore_in_child() -> None:
    """A forked process must stay one that can be terminated."""
    while _active:
        _active[-1].restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
