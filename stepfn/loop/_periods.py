"""The counts of updates at which `fit` has something to do."""

import math

from stepfn.loop._hooks import Hooks
from stepfn.loop._options import Options


class Periods:
    """A period is due when the count reaches a multiple of it, or jumps over one."""

    def __init__(self, options: Options, hooks: Hooks, updates: int) -> None:
        self._periods = {when for when in hooks.events if isinstance(when, int)}
        if options.validation and options.validation.every:
            self._periods.add(int(options.validation.every))
        if options.checkpoint_dir is not None:
            self._periods.add(int(options.checkpoint_every))
        self._end = math.inf if options.max_updates is None else options.max_updates
        self.finish(updates)

    def due(self, updates: int) -> set[int]:
        return {n for n in self._periods if updates // n > self.done // n}

    def finish(self, updates: int) -> None:
        """All that was due up to this count is done."""
        self.done = updates
        self.next = min([self._end, *((updates // n + 1) * n for n in self._periods)])
