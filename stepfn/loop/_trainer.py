"""One call of `fit`: the order in which things happen."""

import math
import time
from collections.abc import Set
from contextlib import closing, nullcontext, suppress
from typing import Any

from stepfn.combinators.steps.accumulate_calls import has_open_window
from stepfn.combinators.steps.optimize import Optimize
from stepfn.combinators.steps.scan import count_steps, each_step, row_of
from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose, known_to_all
from stepfn.compiler.compile import Compiled
from stepfn.core import Batch, Metrics, Step, TrainState, timing
from stepfn.core.batch import Microbatches
from stepfn.core.layer import layers, stack_traits
from stepfn.core.slots import LR_SCALE
from stepfn.core.split import count_examples
from stepfn.core.to_device import for_step
from stepfn.errors import CheckpointError, SkipError, warn
from stepfn.loop import _memory, _rank_checks, _validation
from stepfn.loop._checkpointing import Checkpointer, Position, own_copy
from stepfn.loop._data_position import ResumableIterator
from stepfn.loop._history import History
from stepfn.loop._hooks import Hooks
from stepfn.loop._options import Options
from stepfn.loop._periods import Periods
from stepfn.loop._report import Report
from stepfn.loop._skip_replay import SkipReplay
from stepfn.loop._stop import Stop
from stepfn.loop._update_counter import UpdateCounter
from stepfn.loop._validator import Validator


class Trainer:
    def __init__(
        self,
        step: Step,
        state: TrainState,
        data: Any,
        options: Options,
        group: RankGroup,
        hooks: Hooks,
        checkpointer: Checkpointer,
        stop: Stop,
    ) -> None:
        self.step, self.options, self.validation = step, options, options.validation
        self.group, self.hooks, self.checkpointer, self.stop = group, hooks, checkpointer, stop
        self.traits = stack_traits(step)
        # To the other parts of a sequence, a call that closes a window would be an empty batch.
        optimizers = sum(isinstance(layer, Optimize) for layer in layers(step))
        self.closes_windows = self.traits.calls_per_update and optimizers == 1
        self.replicas = _rank_checks.replicas_of(state)
        budget = math.inf if options.max_seconds is None else options.max_seconds
        self.deadline = time.monotonic() + budget
        self.metrics: Metrics = {}
        self.unsaved_skip = options.save_first_skip
        self.common_error: Exception | None = None

        state, self.positions = checkpointer.resume(state) or (self._own(state), [])
        if self.validation and self.validation.lr_patience and LR_SCALE not in state.slots:
            state = state.with_lr_scale(1.0)
        self.state, self.counter = state, UpdateCounter(state, options.max_skips)
        self.first_update = updates = self.counter.updates
        self.periods = Periods(options, hooks, updates)
        saving, resumed = options.checkpoint_dir is not None, bool(self.positions)
        self.feed = ResumableIterator(data, int(state.counters.steps.max()), group, saving)
        self.report = Report(step, state, options, self.feed, updates, resumed)
        self.validator = Validator(self.validation, step, group, checkpointer, self.report)
        for position in self.positions[:1]:
            self.feed.epoch = position["data"]["epoch"]
            self.validator.standing = _validation.resumed(self.validation, position["validation"])
            checkpointer.saved = self._moment()

    def _own(self, state: TrainState) -> TrainState:
        return own_copy(state) if isinstance(self.step, Compiled) and self.step.donate else state

    def complete(self) -> None:
        with self.report, closing(self.feed):
            with self.stop.excusing_errors(), self.group.reporting_failure():
                self.validator.measure_best_again(self.state)
            if not self._reached_limit() and self._resume_data():
                self._train()
            if self.stop.reason != "signal":
                with self.stop.excusing_errors(), self.group.reporting_failure():
                    self._conclude()
        self.stop.hear(self.stop.signalled())

    def history(self, failed: bool = False) -> History:
        if failed:
            self.counter.read()
        reason = "error" if failed and self.stop.reason != "signal" else self.stop.reason
        return self.report.history(self.validator.standing.best, self.counter, reason or "error")

    def _resume_data(self) -> bool:
        """Whether training can begin. After a signal, the checkpoint stays as it is."""
        self.checkpointer.prepare()
        if self.positions:
            with self.stop.excusing_errors():
                self.feed.resume([p["data"] for p in self.positions], self.stop.signalled)
            self.stop.hear(*self.group.add(Purpose.START, self.stop.signalled()))
        return not self.stop.reason

    def _train(self) -> None:
        try:
            with self.stop.excusing_errors(), self.group.reporting_failure():
                self._catch_up()
                while not self._is_over():
                    with self.report.timer or nullcontext():
                        stepped = self._step_on_next_batch()
                    if stepped:
                        self._after_step()
                    elif not self.stop.reason:
                        self._end_epoch()
        except Exception as error:
            self._save_what_can_be(error)
            raise
        self._save()
        self.checkpointer.wait()

    def _catch_up(self) -> None:
        """Make up for a validation that an error or a signal cut short."""
        validation, updates = self.validation, self.counter.updates
        if self.positions and validation and updates and self.validator.standing.at != updates:
            every, new_epoch = validation.every, self.feed.fresh and self.feed.epoch > 0
            done = self.positions[0].get("periods_done", updates - 1)
            if updates // every > done // every if every else new_epoch:
                self.periods.done = done
                self._validate()
                self.periods.finish(updates)

    def _save_what_can_be(self, error: Exception) -> None:
        """Several ranks can save only after an error that they raise together."""
        possible = self.group.size == 1 or error is self.common_error
        if possible and not isinstance(error, CheckpointError) and not self.state.claim.spent:
            with suppress(CheckpointError):
                self._save()

    def _fail_together(self, error: Exception) -> None:
        self.common_error = error
        raise known_to_all(error)

    def _is_over(self) -> bool:
        if self.group.size == 1:  # Several ranks agree on this along with each batch.
            self.stop.hear(*self._wishes())
        return self._reached_limit()

    def _reached_limit(self) -> bool:
        return self.stop.check(self.counter.updates, self.feed.epoch, self.validator.standing.stale)

    def _wishes(self) -> tuple[bool, bool]:
        return self.stop.signalled(), time.monotonic() >= self.deadline

    # Steps

    def _step_on_next_batch(self) -> bool:
        fresh, first = self.feed.fresh, not self.metrics
        try:
            parts = self._take(self.options.window)
            failed = self.feed.dry and self.stop.signalled()  # which may have cut the data short
        except Exception:
            if not self.stop.signalled():  # or ended the loader's workers
                raise
            parts, failed = [], True
        batches, examples, failures, *wishes = self._add_over_ranks(
            len(parts), sum(map(self._count_examples, parts)), failed, *self._wishes()
        )
        if failures or (batches and self.group.size > 1):
            self.stop.hear(*wishes)
        if failures or not batches:
            if fresh and not failures:
                self._fail_together(self.feed.why_empty())
            self.report.no_step()
            return False
        if first:
            _rank_checks.check_first_batches(self.group, parts, self.replicas)
        batch = Microbatches(parts) if self.options.window > 1 else parts[0] if parts else None
        self._step(batch, examples // self.replicas)
        if first:
            _rank_checks.check_first_rate(self.group, self.metrics)
            if self.validation and parts and not self.traits.loops:
                _validation.rehearse(self.validation, self.step, self.state, parts[0])
        return True

    def _add_over_ranks(self, *numbers: int) -> list[int]:
        """The message before each step, on which the ranks' peak memory travels too."""
        if self.group.size == 1:
            return list(numbers)
        own = _memory.peaks(self.state.device)
        sums, self.report.peaks_of_ranks = self.group.add_and_share(Purpose.BATCH, numbers, own)
        return sums

    def _take(self, count: int) -> list[Batch]:
        with timing.section("load"):
            return [for_step(batch, self.state.device) for batch in self.feed.take(count)]

    def _step(self, batch: Batch, examples: int) -> None:
        state, self.spares = self.state, self.options.redraws
        given = state.at(redraw=self._redraw) if self.spares else state
        self.last_step = SkipReplay.of(state, batch)
        if self.traits.composite:  # which may have updated the state before or after its skip
            self.last_step = SkipReplay.whole(
                self._own(state) if self.unsaved_skip else state, batch
            )
        new, self.metrics = self.step(given, batch)
        self.state = new.evolve(scope=state.scope) if self.options.redraws else new
        self.feed.commit()
        steps = each_step(self.step, self.metrics) if self.traits.loops else [self.metrics]
        for index, metrics in enumerate(steps):
            self.counter.add(self.state, metrics)
            self.report.step(self.state, metrics, (examples + index) // len(steps))

    def _count_examples(self, batch: Batch) -> int:
        if self.traits.loops:
            return (steps := count_steps(batch)) and steps * count_examples(row_of(batch, 0))
        return sum(map(count_examples, batch.parts if isinstance(batch, Microbatches) else [batch]))

    def _redraw(self) -> list[Batch]:
        self.spares -= 1
        return self._take(1) if self.spares >= 0 else []

    # What follows a count of updates, and an epoch

    def _after_step(self) -> None:
        if not (self.unsaved_skip or self.counter.may_have_reached(self.periods.next)):
            return
        self.counter.read()
        self.counter.warn_of_nonfinite()
        if self.unsaved_skip and self.counter.causes_in_a_row() - {"overflow", "empty"}:
            self.last_step.save(self.state, self.unsaved_skip, self.group)
            self.unsaved_skip = None
        if (problem := self.counter.too_many_skips()) is not None:
            self._fail_together(
                SkipError(problem + self.last_step.explained(self.step, self.state))
            )
        due = self.periods.due(updates := self.counter.updates)
        self._call_hooks(due, self.metrics)
        if self.validation and self.validation.every in due:
            self._validate()
        if self.options.checkpoint_every in due:
            self._save()
        if due:
            self.periods.finish(updates)

    def _end_epoch(self) -> None:
        while self.closes_windows and has_open_window(self.state):
            if self._reached_limit():
                return
            self._step(None, 0)  # to close the short last window of `accumulate_calls`
            self._after_step()
        self.feed.next_epoch()
        self.report.end_epoch()
        self._call_hooks({"epoch"}, self.metrics)
        if self.validation and not self.validation.every:
            self.counter.read()
            if self.validator.standing.at != self.counter.updates:
                self._validate()

    def _call_hooks(self, events: Set[int | str], metrics: dict[str, Any]) -> None:
        if self.hooks.call(events, self.state, metrics):
            self.stop.because("hook")

    def _validate(self, last: bool = False) -> None:
        self._call_hooks({"before_validation"}, self.metrics)
        result = self.validator.validate(self.state, self.counter.updates, self.feed.epoch)
        self._call_hooks({"validation"}, result)
        if not last:
            self.state = self.validator.on_plateau(self.state)
            if self.validator.standing.stale == 0:
                self._save(best=True)

    # The end

    def _save(self, best: bool = False) -> None:
        self.counter.read()
        self.checkpointer.save(self.state, self._position, self._moment(), best)

    def _position(self) -> Position:
        return {
            "updates": self.counter.updates,
            "periods_done": self.periods.done,
            "data": self.feed.position(),
            "validation": self.validator.standing._asdict(),
        }

    def _moment(self) -> object:
        return int(self.state.counters.steps.max()), self.feed.epoch, self.validator.standing

    def _conclude(self) -> None:
        """This comes after the last checkpoint, so that a run that goes on is as if unbroken."""
        updates, skips = self.counter.updates, self.counter.skips
        self.counter.warn_of_nonfinite()
        if skips and updates == self.first_update:
            warn(f"fit() applied no update. Of the steps, {self.counter.explained(skips)}.")
        validated = self.validator.standing.at == updates and self.report.has_validated
        if self.validation and not validated:
            self._validate(last=True)
        self.state = self.validator.best_or(self.state, updates)
