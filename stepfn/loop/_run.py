"""One call of `fit`."""

import math
import signal
import time
from collections import Counter
from contextlib import nullcontext, suppress
from typing import Any

from .. import _sections
from .._batch import Microbatches
from .._errors import CheckpointError, SkipError, warn
from .._peers import known_to_all
from .._slots import LR_SCALE, PENDING
from .._split import count_examples
from .._stack import Batch, Metrics, Step
from .._state import TrainState
from ..combinators._all_reduce import peers_in
from . import _hooks, _validation
from ._checkpoints import Checkpoints
from ._data import for_step
from ._feed import Feed
from ._history import History
from ._keeper import Keeper, own_copy
from ._last_step import LastStep
from ._options import Options
from ._outcomes import Ledger
from ._report import Report
from ._signals import Interrupts
from ._team import Team
from ._validation import Standing


class Run:
    def __init__(self, step: Step, state: TrainState, data: Any, options: Options) -> None:
        self.step, self.options, self.validation = step, options, options.validation
        # The ranks of a model axis work on the same batch.
        cut = (state._skeleton.unsharded or state._skeleton).layout.cut
        self.team = Team.of_all() if cut else Team(peers_in(step))
        self.replicas: int = cut.mesh.size() if cut else 1
        self.interrupts = Interrupts()
        budget = math.inf if options.max_seconds is None else options.max_seconds
        self.deadline = time.monotonic() + budget
        self.stopped: str | None = None
        self.metrics: Metrics = {}
        self.unsaved_skip = options.save_first_skip
        self.common_error: Exception | None = None

        checkpoints = None
        if options.checkpoint_dir is not None:
            checkpoints = Checkpoints(
                options.checkpoint_dir, keep=options.keep, background=options.background
            )
            checkpoints._team = self.team
        self.keeper = Keeper(checkpoints, bool(self.validation and self.validation.restore_best))
        state, positions = self.keeper.resume(state) or (self._own(state), [])
        if self.validation and self.validation.lr_patience and LR_SCALE not in state._extras:
            state = state.with_lr_scale(1.0)
        self.state, self.steps = state, int(state.counters.steps.max())

        self.feed, self.standing = Feed(data, self.team, self.steps), Standing()
        self.ledger = Ledger(int(state.counters.updates.max()), options.max_skips)
        if positions:
            self.feed.epoch = positions[0]["data"]["epoch"]
            self.standing = _validation.resumed(self.validation, positions[0]["validation"])
            self.ledger.updates = positions[0]["updates"]
            self.keeper.saved = self._moment()
        self.positions, self.stepped_up_to = [position["data"] for position in positions], 0
        self.first_update = self.ledger.updates
        self.report = Report(step, state, options, self.feed, self.ledger.updates, bool(positions))
        self.due = self._next_due()

    def _own(self, state: TrainState) -> TrainState:
        return own_copy(state) if getattr(self.step, "donate", False) else state

    def complete(self) -> tuple[TrainState, History]:
        try:
            with self.interrupts, self.report, self.team.reporting_failure():
                self._train()
                if self.stopped != "signal":
                    self._conclude()
        except BaseException as error:
            with suppress(Exception):
                self.keeper.wait()
            self.ledger.read()
            self.stopped = self.stopped if self.stopped == "signal" else "error"
            vars(error).update(state=self.state, history=self._history())
            raise
        finally:
            self.feed.close()
        return self.state, self._history()

    def _train(self) -> None:
        if self._reached_limit():
            return
        self.keeper.prepare()
        if self.positions:
            self.feed.resume(self.positions)
            self.stepped_up_to = self.feed.asked
        try:
            self._catch_up()
            while not self._is_over():
                with self.report.timer or nullcontext():
                    stepped = self._step_on_next_batch()
                if stepped:
                    self._after_step()
                elif not self.stopped:
                    self._end_epoch()
        except Exception as error:
            # A signal may have ended the workers of any loader.
            if self.interrupts and not isinstance(error, CheckpointError):
                self.stopped = "signal"
            else:
                self._save_what_can_be(error)
                raise
        self._save()
        self.keeper.wait()

    def _catch_up(self) -> None:
        """Make up for a validation that an error or a signal cut short."""
        validation, updates = self.validation, self.ledger.updates
        if self.positions and validation and updates and self.standing.at != updates:
            every, new_epoch = validation.every, self.feed.fresh and self.feed.epoch > 0
            if updates % every == 0 if every else new_epoch:
                self._validate()

    def _save_what_can_be(self, error: Exception) -> None:
        """Several ranks can save only after an error that they raise together."""
        possible = self.team.size == 1 or error is self.common_error
        if possible and not isinstance(error, CheckpointError) and not self.state._claim.spent:
            with suppress(CheckpointError):
                self._save()

    def _fail_together(self, error: Exception) -> None:
        self.common_error = error
        raise known_to_all(error)

    def _is_over(self) -> bool:
        if self.team.size == 1:  # Several ranks agree on this along with each batch.
            self._hear(*self._wishes())
        return self._reached_limit()

    def _reached_limit(self) -> bool:
        options, patience = self.options, self.validation.patience if self.validation else None
        for reason, reached, limit in (
            ("max_updates", self.ledger.updates, options.max_updates),
            ("max_epochs", self.feed.epoch, options.max_epochs),
            ("patience", self.standing.stale, patience),
        ):
            if limit is not None and reached >= limit:
                self.stopped = self.stopped or reason
        return self.stopped is not None

    def _wishes(self) -> tuple[bool, bool]:
        return bool(self.interrupts), time.monotonic() >= self.deadline

    def _hear(self, signalled: int, late: int) -> None:
        if signalled:
            self.stopped = "signal"
            if not self.interrupts:  # It came to another rank.
                self.interrupts._receive(signal.SIGTERM)
        elif late:
            self.stopped = self.stopped or "max_seconds"

    # Steps

    def _step_on_next_batch(self) -> bool:
        fresh, failed = self.feed.fresh, False
        try:
            parts = self._take(self.options.window)
        except Exception:
            if not self.interrupts:  # which may have ended the loader's workers
                raise
            parts, failed = [], True
        examples = sum(map(_count_examples, parts))
        batches, examples, failures, *wishes = self.team.add(
            len(parts), examples, failed, *self._wishes()
        )
        if failures or (batches and self.team.size > 1):
            self._hear(*wishes)
        if failures or not batches:
            if fresh and not failures:
                self._fail_together(self.feed.why_empty())
            self.report.no_step()
            return False
        windowed = self.options.window > 1
        self._step(
            Microbatches(parts) if windowed else parts[0] if parts else None,
            examples // self.replicas,
        )
        return True

    def _take(self, count: int) -> list[Batch]:
        with _sections.section("load"):
            return [for_step(batch, self.state._device) for batch in self.feed.take(count)]

    def _step(self, batch: Batch, examples: int) -> None:
        state, self.spares = self.state, self.options.redraws
        given = state._under(redraw=self._redraw) if self.spares else state
        self.last_step = LastStep.of(state, batch)
        new, self.metrics = self.step(given, batch)
        self.state = new._with(plan=state._plan) if self.options.redraws else new
        self.steps, self.stepped_up_to = self.steps + 1, self.feed.asked
        self.ledger.add(self.metrics)
        self.report.step(self.state, self.metrics, examples)

    def _redraw(self) -> list[Batch]:
        self.spares -= 1
        return self._take(1) if self.spares >= 0 else []

    # What follows a count of updates, and an epoch

    def _after_step(self) -> None:
        if not (self.unsaved_skip or self.ledger.may_have_reached(self.due)):
            return
        self.ledger.read()
        if self.unsaved_skip and self.ledger.streak.keys() - {"overflow", "empty"}:
            self.last_step.save(self.state, self.unsaved_skip, self.team)
            self.unsaved_skip = None
        if (problem := self.ledger.too_many_skips()) is not None:
            self._fail_together(
                SkipError(problem + self.last_step.explained(self.step, self.state))
            )
        if (updates := self.ledger.updates) < self.due:
            return
        self._call_hooks(updates, self.metrics)
        if self.validation and self.validation.every and updates % self.validation.every == 0:
            self._validate()
        if updates % self.options.checkpoint_every == 0:
            self._save()
        self.due = self._next_due()

    def _next_due(self) -> float:
        """The next count of updates at which something happens."""
        options, updates = self.options, self.ledger.updates
        periods = [hook.when for hook in options.hooks] + [
            self.validation and self.validation.every
        ]
        periods += [options.checkpoint_dir is not None and options.checkpoint_every]
        counts = [(updates // n + 1) * n for n in periods if n and isinstance(n, int)]
        return min([*counts, math.inf if options.max_updates is None else options.max_updates])

    def _end_epoch(self) -> None:
        while PENDING in self.state._extras and self.state._extras[PENDING]["calls"].any():
            if self._reached_limit():
                return
            self._step(None, 0)  # to close the short last window of `accumulate_calls`
            self._after_step()
        self.feed.next_epoch()
        self.stepped_up_to = 0
        self.report.end_epoch()
        self._call_hooks("epoch", self.metrics)
        if self.validation and not self.validation.every:
            self.ledger.read()
            if self.standing.at != self.ledger.updates:
                self._validate()

    def _call_hooks(self, event: int | str, metrics: dict[str, Any]) -> None:
        if hooks := [hook for hook in self.options.hooks if hook.is_due(event)]:
            wishes = [_hooks.call(hook, self.state, metrics) for hook in hooks]
            if self.team.add(any(wishes))[0]:
                self.stopped = self.stopped or "hook"

    def _validate(self, last: bool = False) -> None:
        assert self.validation is not None
        result = _validation.measure(self.validation, self.step, self.state)
        result = {**result, "updates": self.ledger.updates, "epoch": self.feed.epoch}
        if self.validation._is_function:  # All ranks must conclude the same.
            result = self.team.gather(result)[0]
        self.standing = _validation.judge(self.validation, self.standing, result)
        self.report.validation(result, self.steps)
        self._call_hooks("validation", result)
        if last:
            return
        self.standing, self.state = _validation.on_plateau(
            self.validation, self.standing, self.state
        )
        if self.standing.stale == 0:
            self._save(best=True)

    # The end

    def _save(self, best: bool = False) -> None:
        def position() -> dict[str, Any]:
            return {
                "updates": self.ledger.updates,
                "data": self.feed.position(),
                "validation": self.standing._asdict(),
            }

        self.ledger.read()
        self.feed.put_back(self.stepped_up_to)
        self.keeper.save(self.state, position, self._moment(), best)

    def _moment(self) -> object:
        return self.steps, self.feed.epoch, self.standing

    def _conclude(self) -> None:
        """This comes after the last checkpoint, so that a run that goes on is as if unbroken."""
        skips: Counter[str] = self.ledger.skips
        if skips and self.ledger.updates == self.first_update:
            warn(f"fit() applied no update. Of the steps, {self.ledger.explained(skips)}.")
        if self.validation is None:
            return
        if self.standing.at != self.ledger.updates or not self.report.has_validated:
            self._validate(last=True)
        best = self.standing.best
        if self.validation.restore_best and best and best["updates"] != self.ledger.updates:
            self.state = self.keeper.best(self.state, best["updates"])

    def _history(self) -> History:
        return self.report.history(self.standing.best, self.ledger, self.stopped or "error")


def _count_examples(batch: Batch) -> int:
    parts = batch.parts if isinstance(batch, Microbatches) else [batch]
    return sum(map(count_examples, parts))
