"""Why a run stops, and how the ranks come to agree on a signal."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.errors import ArgumentError, CheckpointError
from stepfn.loop._hooks import Hooks
from stepfn.loop._options import Options
from stepfn.loop._signals import Interrupts


class Stop:
    """The first reason stands, unless a signal follows."""

    def __init__(self, options: Options, group: RankGroup, hooks: Hooks) -> None:
        self._group, self.interrupts = group, Interrupts()
        self._limits = {
            "max_updates": options.max_updates,
            "max_epochs": options.max_epochs,
            "patience": options.validation.patience if options.validation else None,
        }
        self.reason: str | None = None
        timed = any(group.gather(options.max_seconds is not None, Purpose.START))
        if not (timed or hooks.events) and all(limit is None for limit in self._limits.values()):
            raise ArgumentError(
                "Nothing would stop fit(). Give max_updates, max_epochs or max_seconds."
            )

    def because(self, reason: str) -> None:
        self.reason = self.reason or reason

    def check(self, updates: int, epochs: int, stale: int) -> bool:
        """Whether the run is over, by these counts or for an earlier reason."""
        for (name, limit), count in zip(
            self._limits.items(), (updates, epochs, stale), strict=True
        ):
            if limit is not None and count >= limit:
                self.because(name)
        return self.reason is not None

    def signalled(self) -> bool:
        """Whether this rank has had a signal."""
        return bool(self.interrupts)

    def hear(self, signalled: int, late: int = 0) -> None:
        """Take in how many ranks have had a signal, and how many are out of time."""
        if signalled:
            self.reason = "signal"
            if not self.interrupts:  # It came to another rank.
                self.interrupts.receive(signal.SIGTERM)
        elif late:
            self.because("max_seconds")

    @contextmanager
    def excusing_errors(self) -> Iterator[None]:
        """A signal may have ended the workers of any loader, so an error after it is expected."""
        try:
            yield
        except Exception as error:
            if not self.interrupts or isinstance(error, CheckpointError):
                raise
            self.reason = "signal"
