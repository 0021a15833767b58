"""What is remembered of a shortcut between its trials."""

import math
from collections.abc import Callable, Hashable, Iterable

from stepfn.trial.compare import Verdict

_MOST_RETRIES, _MOST_NEWS = 4, 16


class Schedule:
    """When a shortcut is tried: at once, and then after each of these many steps."""

    def __init__(self, waits: Iterable[int] = (16, 256, 4096, 65536)) -> None:
        self._waits = list(waits)
        self._last, self.wait = 0, 0.0
        self._retries = 0
        self._seen: set[Hashable] = set()

    def is_due(self, step: int, signs: Iterable[Hashable] = ()) -> bool:
        """A sign that no trial has seen brings one on, the first few times."""
        is_new = len(self._seen) < _MOST_NEWS and not self._seen.issuperset(signs)
        return is_new or abs(step - self._last) >= self.wait

    def note(self, step: int, verdict: Verdict, signs: Iterable[Hashable] = ()) -> None:
        """First steps are often degenerate, so that such a trial is soon repeated."""
        self._seen.update(signs)
        if self.wait and abs(step - self._last) < self.wait:  # It was brought on.
            return
        self._last = step
        if verdict.degenerate and self._retries < (_MOST_RETRIES if verdict.obstacle else 2):
            self.wait, self._retries = 2**self._retries, self._retries + 1
        else:
            self.wait = self._waits.pop(0) if self._waits else math.inf


class Shortcut:
    """One that is given up for good if a trial refuses it, on all ranks."""

    def __init__(self, name: str, tell: Callable[[str], None]) -> None:
        self.name, self._tell = name, tell
        self.refusal: str | None = None
        self._is_news = False

    def refuse(self, reason: str) -> None:
        self.refusal, self._is_news = reason, True
        self._tell(reason)

    def offer(self) -> object:
        """What the other ranks should hear, if anything."""
        is_news, self._is_news = self._is_news, False
        return self.refusal if is_news else None

    def hear(self, rank: int, offer: object) -> None:
        if self.refusal is None:
            self.refusal = f"{offer}, on rank {rank}"
            self._tell(self.refusal)
