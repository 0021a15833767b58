"""What it takes to replay the last step, if it was a skip."""

from pathlib import Path
from typing import NamedTuple

from stepfn.checkpoint import writer
from stepfn.combinators.steps.vmap import Vmap
from stepfn.comm.group import RankGroup
from stepfn.core import Batch, Step, TrainState
from stepfn.core.layer import find
from stepfn.debug.explain import explain
from stepfn.errors import CheckpointError, warn


class SkipReplay(NamedTuple):
    """A skip leaves the trained tensors as they were, so they need not be kept from a donation."""

    rest: TrainState
    batch: Batch
    before: TrainState | None = None  # for a step that makes several updates

    @classmethod
    def of(cls, state: TrainState, batch: Batch) -> "SkipReplay":
        return cls(state.without_trained(), batch)

    @classmethod
    def whole(cls, state: TrainState, batch: Batch) -> "SkipReplay":
        return cls.of(state, batch)._replace(before=state)

    def _given(self, after: TrainState) -> TrainState:
        if self.before is None or self.before.claim.spent:
            moving = "scaler", "rng", "carry", "counters"
            return after.evolve(**{name: getattr(self.rest, name) for name in moving})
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
