"""What a backend has compiled, and where it has fallen back."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from stepfn.errors import BackendError, warn

Kind = Literal["graph", "recompilation", "break", "fallback", "staged"]


class Event(NamedTuple):
    kind: Kind
    what: str


LISTENERS: list[Callable[[Event], object]] = []


class CompileLog:
    def __init__(self, strict: bool) -> None:
        self.name = "eager"  # the one that the backend is registered under
        self.strict = strict
        self.events: list[Event] = []
        self.has_warned = self._has_mismatched = False

    def note(self, kind: Kind, what: str) -> None:
        """Keep something for `compile_report`."""
        event = Event(kind, what)
        if kind not in ("fallback", "staged") or event not in self.events:
            self.events.append(event)
        for listener in LISTENERS:
            listener(event)

    def warn_once(self, message: str) -> None:
        self.note("fallback", message)
        if not self.has_warned:
            self.has_warned = True
            warn(message)

    def mismatch(self, problem: str) -> None:
        """A graph has failed its trial. That is told even after another warning."""
        if self.strict:
            raise BackendError(f"{problem}. With backend='auto' it runs without that graph.")
        self.has_warned, self._has_mismatched = self._has_mismatched, True
        self.warn_once(f"{problem}. It runs without that graph, which costs speed.")

    def fall_back(self, problem: str, instead: str) -> None:
        """Raise if the backend was asked for by name, and otherwise warn, once."""
        if self.strict:
            raise BackendError(f"{problem}. With backend='auto', {instead}.")
        self.warn_once(f"{problem}, so {instead}.")
