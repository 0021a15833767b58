"""What became of steps: applied, or skipped and why."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from stepfn.checkpoint import writer
from stepfn.combinators.steps.vmap import Vmap
from stepfn.comm.group import RankGroup
from stepfn.compat import devices
from stepfn.core import Batch, Metrics, Step, TrainState
from stepfn.core.layer import find
from stepfn.core.state import without_trained
from stepfn.debug import explain
from stepfn.errors import CheckpointError, warn
from stepfn.metrics.merge import fetched
from stepfn.metrics.steps import innermost, of_part, prefixes
from stepfn.tensors import ops

_MOST_UNREAD = 256

CAUSES = {
    "nonfinite": "the loss or the gradient was not finite",
    "overflow": "the gradient overflowed under the loss scale",
    "spike": "skip_spikes() found a spike",
    "predicate": "the predicate of skip_if() was true",
    "dropped": "every microbatch was dropped",
    "empty": "the batch had a weight of zero",
    "repeat": "some of the updates of repeat() were skipped",
}


class Columns(dict[str, Tensor]):
    """Each metric of many steps, stacked when it is first read, with zero where a step lacks it."""

    def __init__(self, steps: Sequence[Metrics], prefix: str = "") -> None:
        """With the prefix of a part, its own metrics, for those steps in which it has any."""
        found = [of_part(metrics, prefix) for metrics in steps] if prefix else steps
        self.steps = [metrics for metrics in found if "applied" in metrics]

    def __missing__(self, name: str) -> Tensor:
        steps = self.steps
        if not (found := [metrics[name] for metrics in steps if name in metrics]):
            applied = steps[0]["applied"]
            return torch.zeros((len(steps), *applied.shape), device=applied.device)
        if len(found) < len(steps):
            zero = torch.zeros_like(found[0])
            found = [metrics.get(name, zero) for metrics in steps]
        return self.setdefault(name, torch.stack(found))


def skips_by_cause(steps: Columns) -> dict[str, Tensor]:
    """For each cause, which of the steps it has skipped. This waits for no device."""
    left, spoilt = steps["skipped"], ~steps["finite"]
    scaled = (steps["loss_scale"] != 0) & steps["loss"].isfinite()
    signs = {
        "overflow": spoilt & scaled,
        "nonfinite": spoilt,
        "spike": steps["spike"] != 0,
        "predicate": steps["weight"] != 0,
        "dropped": steps["dropped"] + steps["oom_dropped"] > 0,
        "empty": left,
    }
    found = {}
    for cause, sign in signs.items():
        found[cause], left = left & sign, left & ~sign
    return found


class UpdateCounter:
    """The count of updates, read from the device only when a decision may depend on it.

    It is `counters.updates`: for a stack of states, the largest.
    """

    def __init__(self, state: TrainState, max_skips: int | None) -> None:
        self.skips: Counter[str] = Counter()
        # For each part of the step by its prefix, the skips since its last update.
        self._streaks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._applied_nonfinite = self._has_warned = False
        self._max_skips = max_skips
        self._unread: list[Metrics] = []
        self._state = without_trained(state)
        self._reads_freely = ops.readable(state.counters.updates)
        self.updates, self._steps = self._count(), self._state._rng_offset()
        self._longest = 0  # of the streaks

    @property
    def streak(self) -> tuple[str, Counter[str]]:
        """The longest, with its part's prefix."""
        return max(self._streaks.items(), key=lambda x: x[1].total(), default=("", Counter()))

    def causes_in_a_row(self) -> set[str]:
        return {cause for streak in self._streaks.values() for cause in streak}

    def add(self, state: TrainState, metrics: Metrics) -> None:
        self._state = without_trained(state)
        self._unread.append(metrics)

    def may_have_reached(self, updates: float) -> bool:
        """Whether it is time to `read`: for this count of updates, or for too many skips."""
        unread = len(self._unread)
        room = self._max_skips - self._longest if self._max_skips else _MOST_UNREAD
        if unread >= min(room, _MOST_UNREAD):
            return True
        # A wrap may step several times in one call, and each step draws.
        possible = self.updates + max(unread, self._state._rng_offset() - self._steps) >= updates
        return possible and (not self._reads_freely or self._count() >= updates)

    def read(self) -> None:
        steps, self._unread = fetched(self._unread), []
        if not steps:
            return
        before, self.updates, self._steps = self.updates, self._count(), self._state._rng_offset()
        parts = innermost(prefixes({name: None for metrics in steps for name in metrics}))
        shown = [self._read_part(prefix, Columns(steps, prefix)) for prefix in parts]
        if self.updates > before and not any(shown):
            self._streaks.clear()  # A wrap made updates that its metrics do not show.
        self._longest = self.streak[1].total()

    def _read_part(self, prefix: str, steps: Columns) -> bool:
        """Whether any of the steps was applied."""
        applied, skipped, finite = (steps[x] for x in ("applied", "skipped", "finite"))
        partly = applied & (steps["skipped_repeats"] > 0)
        flags = torch.stack([applied, skipped, applied & finite.logical_not(), partly], dim=1)
        rows = flags.view(len(flags), 4, -1).any(2).tolist()
        for metrics, (was_applied, was_skipped, nonfinite, partly) in zip(
            steps.steps, rows, strict=True
        ):
            self._applied_nonfinite |= nonfinite and "finite" in metrics
            if partly:
                self.skips[prefix + "repeat"] += 1
            if was_applied:
                self._streaks[prefix].clear()
            elif was_skipped:
                cause = next(
                    name for name, hit in skips_by_cause(Columns([metrics])).items() if hit.any()
                )
                self.skips[prefix + cause] += 1
                self._streaks[prefix][cause] += 1
        return any(row[0] for row in rows)

    def _count(self) -> int:
        counter = devices.fetch(self._state.counters.updates)
        return int(counter.max() if counter.ndim else counter)

    def warn_of_nonfinite(self) -> None:
        if self._applied_nonfinite and not self._has_warned:
            self._has_warned = True
            warn(
                f"By update {self.updates}, fit() has applied an update whose loss or gradient "
                "was NaN or infinite. To skip such updates, use skip_nonfinite(step)."
            )

    def too_many_skips(self) -> str | None:
        prefix, streak = self.streak
        if self._max_skips is None or streak.total() < self._max_skips:
            return None
        part = f" of the part {prefix[:-1]!r}" if prefix else ""
        return (
            f"{streak.total()} steps{part} in a row were skipped, after update {self.updates}: "
            f"{self.explained(streak)}. To wait longer, raise max_skips."
        )

    @staticmethod
    def explained(counts: Counter[str]) -> str:
        causes = [(*key.rpartition("/")[::2], count) for key, count in counts.most_common()]
        return "; ".join(
            f"in {count}{part and f' of {part}'}, {CAUSES[cause]}" for part, cause, count in causes
        )


class SkipReplay(NamedTuple):
    """The last step. A skip leaves the trained tensors as they were, so they need not be kept."""

    rest: TrainState
    batch: Batch
    before: TrainState | None  # for a step that makes several updates

    def _given(self, after: TrainState) -> TrainState:
        if self.before is None or self.before._trained.spent:
            moving = "scaler", "rng", "carry", "counters"
            return after._evolve(**{name: getattr(self.rest, name) for name in moving})
        return self.before

    def explained(self, step: Step, after: TrainState) -> str:
        if find(step, Vmap):
            return ""
        try:
            return f"\nThe last of them: {explain(step, self._given(after), self.batch)}"
        except Exception as error:  # which must not hide the skips
            return f"\nThe last of them could not be replayed: {error}"

    def save(self, after: TrainState, path: Path, group: RankGroup) -> None:
        try:
            snapshot = writer.snapshot(self._given(after), {"batch": self.batch}, group, copy=False)
            writer.write(snapshot, path, group, {})
        except CheckpointError as error:
            warn(f"The first skipped step could not be saved. {error}")
