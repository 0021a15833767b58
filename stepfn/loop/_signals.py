"""Putting off the signals that end a process until the work in hand is safe."""

import os
import signal
import threading
from functools import partial
from typing import Any

from stepfn.core.interrupts import stop_waiting


class Interrupts:
    """Puts off Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 until a `with` block ends, to save first.

    In the block, a signal only makes this object true. When the block ends, it raises
    `KeyboardInterrupt`, or `SystemExit` with 128 plus the signal's number. A second Ctrl-C raises
    at once. A handler of yours for SIGHUP or SIGUSR1 stays. Outside the main thread this does
    nothing.

    Examples:
        >>> with loop.Interrupts() as interrupted:
        ...     bool(interrupted)
        False
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._before: dict[int, Any] = {}
        self._death: Exception | None = None
        self.insists = False  # after a second Ctrl-C

    def __bool__(self) -> bool:
        return self._received is not None

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._before[number] = signal.signal(number, self.receive)
            for name in ("SIGHUP", "SIGUSR1"):  # from a closed terminal, and from Slurm
                other = getattr(signal, name, 0)
                if other and signal.getsignal(other) == signal.SIG_DFL:
                    self._before[other] = signal.signal(other, self.receive)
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
            self.insists = True
            stop_waiting()
            raise KeyboardInterrupt
        self._received = self._received or number
        self.watch_children()  # The signal may have reached a DataLoader's workers too.

    def watch_children(self) -> None:
        """torch answers a worker's death by raising anywhere, even in a step or a save."""
        child = getattr(signal, "SIGCHLD", 0)
        handler = signal.getsignal(child) if child and self in _active else None
        if callable(handler) and getattr(handler, "func", None) != self._note_death:
            self._before[child] = signal.signal(child, partial(self._note_death, handler))

    def _note_death(self, handler: Any, *arguments: object) -> None:
        try:
            handler(*arguments)
        except Exception as error:
            self._death = self._death or error

    def raise_for_dead_child(self) -> None:
        if self._death is not None:
            raise self._death


_active: list[Interrupts] = []


def _restore_in_child() -> None:
    """A forked process must stay one that can be terminated."""
    while _active:
        _active[-1].restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
