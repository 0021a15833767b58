"""What became of steps: applied, or skipped and why."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _tally
from .._stack import Metrics

_MOST_UNREAD = 256

CAUSES = {
    "nonfinite": "the loss or the gradient was not finite",
    "overflow": "the gradient overflowed under the loss scale",
    "spike": "skip_spikes() found a spike",
    "dropped": "every microbatch was dropped",
    "empty": "the batch had a weight of zero",
}


def column(steps: Sequence[Metrics], name: str) -> Tensor:
    """One metric of many steps, with zero where a step lacks it."""
    if not any(name in metrics for metrics in steps):
        return torch.zeros(
            (len(steps), *steps[0]["applied"].shape), device=steps[0]["applied"].device
        )
    zero = torch.zeros_like(next(metrics[name] for metrics in steps if name in metrics))
    return torch.stack([metrics.get(name, zero) for metrics in steps])


def skips_by_cause(steps: Sequence[Metrics]) -> dict[str, Tensor]:
    """For each cause, which of the steps it has skipped. This waits for no device."""
    left, spoilt = column(steps, "skipped"), ~column(steps, "finite")
    scaled = (column(steps, "loss_scale") != 0) & column(steps, "loss").isfinite()
    signs = {
        "overflow": spoilt & scaled,
        "nonfinite": spoilt,
        "spike": column(steps, "spike") != 0,
        "dropped": column(steps, "dropped") + column(steps, "oom_dropped") > 0,
        "empty": left,
    }
    found = {}
    for cause, sign in signs.items():
        found[cause], left = left & sign, left & ~sign
    return found


class Ledger:
    """The count of updates, read from the device only when a decision may depend on it.

    For a stack of states, a step is an update if any member applied it.
    """

    def __init__(self, updates: int, max_skips: int | None) -> None:
        self.updates = updates
        self.skips: Counter[str] = Counter()
        self.streak: Counter[str] = Counter()  # the skips since the last update
        self.mid_window = False  # whether the last step was neither applied nor skipped
        self._max_skips = max_skips
        self._unread: list[Metrics] = []

    def add(self, metrics: Metrics) -> None:
        self._unread.append(metrics)

    def may_have_reached(self, updates: float) -> bool:
        """Whether it is time to `read`: for this count of updates, or for too many skips."""
        unread = len(self._unread)
        room = self._max_skips - self.streak.total() if self._max_skips else _MOST_UNREAD
        return self.updates + unread >= updates or unread >= min(room, _MOST_UNREAD)

    def read(self) -> None:
        steps, self._unread = list(map(_tally.fetched, self._unread)), []
        if not steps:
            return
        flags = torch.stack([column(steps, "applied"), column(steps, "skipped")], dim=1)
        for metrics, (applied, skipped) in zip(
            steps, flags.view(len(steps), 2, -1).any(2).tolist(), strict=True
        ):
            self.mid_window = not (applied or skipped)
            if applied:
                self.updates += 1
                self.streak.clear()
            elif skipped:
                cause = next(name for name, hit in skips_by_cause([metrics]).items() if hit.any())
                self.skips[cause] += 1
                self.streak[cause] += 1

    def too_many_skips(self) -> str | None:
        if self._max_skips is None or self.streak.total() < self._max_skips:
            return None
        return (
            f"{self.streak.total()} steps in a row were skipped, after update {self.updates}: "
            f"{self.explained(self.streak)}. To wait longer, raise max_skips."
        )

    @staticmethod
    def explained(counts: Counter[str]) -> str:
        return "; ".join(f"in {count}, {CAUSES[cause]}" for cause, count in counts.most_common())
