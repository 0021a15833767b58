"""The validations of one run, and the best state among them."""

import torch

from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.core import Step, TrainState
from stepfn.errors import CheckpointError, warn
from stepfn.loop import _validation
from stepfn.loop._checkpointing import Checkpointer
from stepfn.loop._logger import Record, with_fields
from stepfn.loop._report import Report
from stepfn.loop._validation import Standing, Validation


class Validator:
    def __init__(
        self,
        settings: Validation | None,
        step: Step,
        group: RankGroup,
        checkpointer: Checkpointer,
        report: Report,
    ) -> None:
        self._settings, self._step, self._group = settings, step, group
        self._keeper, self._report = checkpointer, report
        self.standing = Standing()

    def validate(self, state: TrainState, updates: int, epoch: int) -> Record:
        assert self._settings is not None
        scores = self._measure(state)
        result = with_fields(scores, {"updates": updates, "epoch": epoch})
        self.standing = _validation.judge(self._settings, self.standing, result)
        self._report.validation(scores, result, int(state.counters.steps.max()))
        return result

    def on_plateau(self, state: TrainState) -> TrainState:
        assert self._settings is not None
        self.standing, state = _validation.on_plateau(self._settings, self.standing, state)
        return state

    def measure_best_again(self, like: TrainState) -> None:
        """After a resume the validation may be another, which only its result can show."""
        if self._settings is None or (best := self.standing.best) is None:
            return
        try:
            state = self._keeper.best(like, best["updates"])
        except (CheckpointError, torch.OutOfMemoryError) as error:
            warn(
                f"The best state, from update {best['updates']}, cannot be validated again, so its "
                f"result stands even if the validation data has changed. {error}"
            )
            return
        again = with_fields(self._measure(state), {k: best[k] for k in ("updates", "epoch")})
        self.standing = _validation.rejudged(self._settings, self.standing, again)

    def best_or(self, last: TrainState, updates: int) -> TrainState:
        """The state that `fit` returns."""
        wanted, best = self._settings and self._settings.restore_best, self.standing.best
        if not (wanted and best and best["updates"] != updates):
            return last
        try:
            return self._keeper.best(last, best["updates"])
        except CheckpointError as error:
            warn(
                f"fit() returns the last state, and not the best, from update {best['updates']}. "
                f"{error}"
            )
            return last

    def _measure(self, state: TrainState) -> Record:
        """The first rank's scores, since all ranks must conclude the same."""
        assert self._settings is not None
        scores = _validation.measure(self._settings, self._step, state)
        return self._group.gather({} if self._group.rank else scores, Purpose.VALIDATION)[0]
