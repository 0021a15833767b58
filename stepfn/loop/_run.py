"""One call of `fit`."""

import math
import signal
import time
from collections import Counter
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from .. import _sections
from .._batch import Microbatches
from .._errors import BatchError, SkipError, warn
from .._slots import LR_SCALE, PENDING
from .._split import count_examples
from .._stack import Batch, Metrics, Step
from .._state import TrainState
from ..combinators._all_reduce import peers_in
from . import _hooks, _validation
from ._checkpoints import Checkpoints
from ._data import to_device
from ._feed import Feed
from ._files import PathLike
from ._history import History
from ._hooks import Every
from ._keeper import Keeper, own_copy
from ._logger import Sink
from ._outcomes import Ledger
from ._report import Report
from ._signals import Interrupts
from ._team import Team
from ._validation import Standing, Validation


class Options(NamedTuple):
    max_updates: int | None
    max_epochs: int | None
    max_seconds: float | None
    window: int
    validation: Validation | None
    hooks: tuple[Every, ...]
    checkpoint_dir: PathLike | None
    checkpoint_every: int
    keep: int | None
    background: bool
    sinks: tuple[Sink, ...]
    log_every: int
    progress: bool
    timing: bool
    max_skips: int | None
    redraws: int


class Run:
    def __init__(self, step: Step, state: TrainState, data: Any, options: Options) -> None:
        self.step, self.options, self.validation = step, options, options.validation
        self.team, self.interrupts = Team(peers_in(step)), Interrupts()
        budget = math.inf if options.max_seconds is None else options.max_seconds
        self.deadline = time.monotonic() + budget
        self.stopped: str | None = None
        self.metrics: Metrics = {}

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
            self.feed.resume([position["data"] for position in positions])
            self.standing = Standing(**positions[0]["validation"])
            self.ledger.updates = positions[0]["updates"]
        self.first_update = self.ledger.updates
        self.report = Report(step, state, options, self.feed, self.ledger.updates, bool(positions))
        self.due = self._next_due()

    def _own(self, state: TrainState) -> TrainState:
        return own_copy(state) if getattr(self.step, "donate", False) else state

    def complete(self) -> tuple[TrainState, History]:
        try:
            with self.interrupts, self.report:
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
        return self.state, self._history()

    def _train(self) -> None:
        try:
            while not self._is_over():
                with self.report.timer or nullcontext():
                    stepped = self._step_on_next_batch()
                if stepped:
                    self._after_step()
                elif not self.stopped:
                    self._end_epoch()
        except (SkipError, Exhausted) as error:
            self._save()
            raise (error.__cause__ or error) from None
        self._save()
        self.keeper.wait()

    def _is_over(self) -> bool:
        options, patience = self.options, self.validation.patience if self.validation else None
        if self.team.size == 1:  # Several ranks agree on this along with each batch.
            self._hear(*self._wishes())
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
        with self.team.reporting_failure():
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
            if failures:
                self.feed.put_back(0 if failed else self.options.window)
            elif fresh:
                raise Exhausted from self.feed.why_empty()
            self.report.no_step()
            return False
        windowed = self.options.window > 1
        self._step(Microbatches(parts) if windowed else parts[0] if parts else None, examples)
        return True

    def _take(self, count: int) -> list[Batch]:
        with _sections.section("load"):
            return [to_device(batch, self.state._device) for batch in self.feed.take(count)]

    def _step(self, batch: Batch, examples: int) -> None:
        state, self.spares = self.state, self.options.redraws
        given = state._under(redraw=self._redraw) if self.spares else state
        new, self.metrics = self.step(given, batch)
        self.state = new._with(plan=state._plan) if self.options.redraws else new
        self.steps += 1
        self.ledger.add(self.metrics)
        self.report.step(self.state, self.metrics, examples)

    def _redraw(self) -> list[Batch]:
        self.spares -= 1
        return self._take(1) if self.spares >= 0 else []

    # What follows a count of updates, and an epoch

    def _after_step(self) -> None:
        if not self.ledger.may_have_reached(self.due):
            return
        self.ledger.read()
        self.ledger.check()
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
        if self.feed.epoch + 1 == self.options.max_epochs:
            while PENDING in self.state._extras and self.state._extras[PENDING]["calls"].any():
                self._step(None, 0)  # to close the last window of `accumulate_calls`
                self._after_step()
        self.feed.next_epoch()
        self.report.end_epoch()
        self._call_hooks("epoch", self.metrics)
        if self.validation and not self.validation.every:
            self.ledger.read()
            if self.standing.at != self.ledger.updates:
                self._validate()

    def _call_hooks(self, event: int | str, metrics: dict[str, Any]) -> None:
        if hooks := [hook for hook in self.options.hooks if hook.is_due(event)]:
            with self.team.reporting_failure():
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
        self.keeper.save(self.state, position, (self.steps, self.feed.epoch, self.standing), best)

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


class Exhausted(BatchError):
    """Carries the error for an epoch without data, which all ranks raise together."""


def _count_examples(batch: Batch) -> int:
    parts = batch.parts if isinstance(batch, Microbatches) else [batch]
    return sum(map(count_examples, parts))
