"""`fit`, and the order in which things happen in one call of it."""

import math
import signal
import time
import weakref
from collections.abc import Iterable, Iterator, Set
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import attrs

from stepfn.checkpoint.files import PathLike
from stepfn.combinators.steps.accumulate_calls import has_open_window
from stepfn.combinators.steps.optimize import Optimize
from stepfn.combinators.steps.repeat import count_steps, each_step, row_of
from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose, can_talk_after, known_to_all
from stepfn.compiler.compile import Compiled, with_barrier
from stepfn.core import Batch, Metrics, Step, TrainState, timing
from stepfn.core.batch import Microbatches, check_batches, for_step
from stepfn.core.layer import layers, stack_traits
from stepfn.core.slots import LR_SCALE
from stepfn.core.split import count_examples
from stepfn.core.state import check_state, own_copy, without_trained
from stepfn.distributed.division import check_division
from stepfn.errors import ArgumentError, CheckpointError, SkipError, warn
from stepfn.loop import _ranks
from stepfn.loop._checkpointing import RunCheckpoints
from stepfn.loop._feed import Feed, ResumePoint, Turn
from stepfn.loop._history import History, RunLogger
from stepfn.loop._logger import RecordSink, peaks
from stepfn.loop._options import Every, Hook, Options, call_hook, check_trainable
from stepfn.loop._signals import Interrupts
from stepfn.loop._update_counter import SkipReplay, UpdateCounter
from stepfn.loop._validation import Validation, Validator
from stepfn.metrics.merge import values_of


def fit(
    step: Step,
    state: TrainState,
    data: Iterable[Any],
    *,
    max_updates: int | None = None,
    max_epochs: int | None = None,
    max_seconds: float | None = None,
    window: int = 1,
    validation: Validation | Iterable[Any] | None = None,
    hooks: Hook | Every | Iterable[Hook | Every] = (),
    checkpoint_dir: PathLike | None = None,
    checkpoint_every: int = 1000,
    keep: int | None = 3,
    background: bool = False,
    save_frozen: bool = True,
    log: RecordSink | Iterable[RecordSink] = (),
    log_every: int = 50,
    progress: bool = True,
    timing: bool = False,
    max_skips: int | None = 100,
    redraws: int = 0,
    save_first_skip: PathLike | None = None,
) -> tuple[TrainState, History]:
    """Train until the first limit is reached, with logging, validation and checkpoints.

    At its core is `for batch in data: state, metrics = step(state, batch)`, once for each epoch. It
    returns the last state and a `History`.

    - It waits for the device only when something is due, once in `max_skips` steps, and for
      `redraws` and `save_first_skip`.
    - It warns once if it has applied an update that was not finite. A stack of states is still
      saved as long as one member is finite.
    - The end of an epoch finishes the window of `accumulate_calls`, except in a `sequence` of
      several parts.
    - A signal during a resume leaves the checkpoint as it is. Your own handlers for SIGHUP and
      SIGUSR1 stay in place. The run is saved even if the signal reaches the loader's workers too,
      and a killed run releases its directory even if they live on.
    - If saving after an exception fails, a warning gives the cause. After `sys.exit()` the cause is
      raised instead, so that the process does not report success. An exception loses its `state`
      when it is pickled.
    - A finished run counts as a different one if it is past your limit, unless an earlier call in
      that directory had that limit. So a script that trains in phases can be restarted. Its data is
      also compared if it is a Hugging Face `Dataset`, or has lists or arrays as public attributes.
    - Resuming accepts a state with the number of steps and the `lr_scale` that the run began with.
    - After copying the global generators for the data, it reseeds them from their own next numbers,
      so that a hook does not draw the data's numbers again.
    - Calls in several threads take turns, so each gives the result that it would give alone. One
      that has waited for two minutes continues with a warning.
    - Across ranks, a schedule of your own is compared by its name and its first value.

    Args:
        step: A training step.
        state: The first state. It is not consumed, even if the step donates.
        data: Any iterable of batches, which are moved to the state's device.
        max_updates: Stop when `counters.updates` reaches this.
        max_epochs: Stop after this many passes, those before a resume included.
        max_seconds: Stop when this call has run this long.
        window: Give the step this many batches at a time, as `Microbatches`.
        validation: A `loop.Validation`, or batches to evaluate after each epoch.
        hooks: Functions `fn(state, metrics)` that run after each update, or as `loop.every` says.
        checkpoint_dir: Save there, and resume from there if it has a checkpoint.
        checkpoint_every: The updates between two checkpoints.
        keep: How many checkpoints to keep, beside the best. `None` keeps all.
        background: Write checkpoints in a thread.
        save_frozen: If false, frozen parameters are saved only as checksums, and a resume takes
            them from `state`.
        log: Sinks, which are functions of a record, such as `loop.JsonLines(path)`.
        log_every: The steps in one record.
        progress: Print the step and an outline of the model, and then a progress bar.
        timing: Time the parts of each step, for `history.timings`. That slows it down.
        max_skips: Give up after this many skipped steps in a row.
        redraws: In each step and rank, how many microbatches that `drop_nonfinite` drops are
            replaced by the next batches.
        save_first_skip: A directory for the state and the batch of the first step that is skipped,
            other than for an overflow or an empty batch.

    Raises:
        SkipError: After `max_skips`, with the causes. Any exception during training has the
            attributes `state` and `history`.
        CheckpointError: If the directory is in use or holds another run, or if its checkpoint
            cannot be resumed with this state and this data.
        RankError: If the ranks differ in their settings, or have not divided the data.

    Examples:
        >>> step = sf.make_step(lambda w, x: (w * x).mean(), optim.sgd(1.0))
        >>> state = step.init(torch.zeros(()))
        >>> state, history = sf.fit(step, state, [torch.ones(2)], max_updates=3, progress=False)
        >>> state.params, history.stopped
        (tensor(-3.), 'max_updates')
    """
    arguments = locals()
    options = Options(**{name: arguments[name] for name in attrs.fields_dict(Options)})
    check_trainable(step, window, redraws)
    check_state(state)
    check_batches("data", data)
    return Trainer(with_barrier(step, state), state, options).run(state, data)


class Trainer:
    def __init__(self, step: Step, state: TrainState, options: Options) -> None:
        self.step, self.options, self.validation = step, options, options.validation
        self.traits, self.replicas = stack_traits(step), _ranks.replicas_of(state)
        # The ranks of a model axis share each batch, so they keep step even without a reduction.
        reducing = self.traits.ranks() if self.replicas == 1 else RankGroup()
        self.group = reducing or RankGroup(alone=True)
        _ranks.check_settings(self.group, step, state, options)
        of_each = self.group.gather({hook.when for hook in options.hooks}, Purpose.START)
        self.hook_events: set[int | str] = set().union(*of_each)  # of any rank
        self.interrupts, self.turn = Interrupts(), Turn()
        self.limits = {
            "max_updates": options.max_updates,
            "max_epochs": options.max_epochs,
            "patience": self.validation.patience if self.validation else None,
        }
        timed = any(self.group.gather(options.max_seconds is not None, Purpose.START))
        if not (timed or self.hook_events) and set(self.limits.values()) == {None}:
            raise ArgumentError(
                "Nothing would stop fit(). Give max_updates, max_epochs or max_seconds."
            )
        budget = math.inf if options.max_seconds is None else options.max_seconds
        self.deadline = time.monotonic() + budget
        self.stopped: str | None = None  # The first reason stands, unless a signal follows.
        # To the other parts of a sequence, a call that closes a window would be an empty batch.
        optimizers = sum(isinstance(layer, Optimize) for layer in layers(step))
        self.closes_windows = self.traits.calls_per_update and optimizers == 1
        self.metrics: Metrics = {}
        self.unsaved_skip = options.save_first_skip
        saving = options.checkpoint_dir is not None
        self.checkpoints = RunCheckpoints(options, self.group, step, state) if saving else None
        # A limit of zero only loads and validates.
        self.saves = saving and 0 not in (options.max_updates, options.max_epochs)
        self.is_saving = False

    def run(self, state: TrainState, data: Any) -> tuple[TrainState, History]:
        _ranks.check_reduction(self.step, state, data)
        try:
            with self.interrupts, ExitStack() as held:
                if self.checkpoints and self.saves:
                    held.enter_context(self.checkpoints.locked())
                    held.callback(self.checkpoints.let_the_last_save_end)
                with self.group.reporting_failure():
                    self._set_up(state, data)
                    with self.log, closing(self.feed):
                        self._complete()
                self._hear(bool(self.interrupts))
        except BaseException as error:
            if hasattr(self, "validator"):
                self.counter.read()
                self.stopped = "signal" if self.stopped == "signal" else "error"
                # Not by assignment, which a frozen exception would refuse.
                found = _Attributes(vars(error), state=self.state, history=self._history())
                object.__setattr__(error, "__dict__", found)
            raise
        return self.state, self._history()

    def _set_up(self, state: TrainState, data: Any) -> None:
        options, checkpoints = self.options, self.checkpoints
        state = (checkpoints and checkpoints.resumed(state)) or self._own(state)
        self.positions = checkpoints.positions if checkpoints else []
        if self.validation and self.validation.lr_patience and LR_SCALE not in state._extras:
            state = state.with_lr_scale(1.0)
        self.state, self.counter = state, UpdateCounter(state, options.max_skips)
        self.rest_of = weakref.ref(state), without_trained(state)
        self.first_update = self.counter.updates
        self.periods = {when for when in self.hook_events if isinstance(when, int)}
        if self.validation and self.validation.every:
            self.periods.add(int(self.validation.every))
        if checkpoints:
            self.periods.add(int(options.checkpoint_every))
        self._finish_periods(self.first_update)
        with self.turn:
            places = [position["data"] for position in self.positions] if checkpoints else None
            self.feed = Feed(data, int(state.counters.steps.max()), self.group, places)
        self.log = RunLogger(self.step, state, options, self.feed, bool(self.positions))
        self.validator = Validator(self.validation, self.step, self.group, checkpoints)
        if checkpoints:
            checkpoints.note_call(self.feed.identity)
        if self.positions:
            self.validator.resume(self.positions[0]["validation"])
        self.saved = self._moment()

    def _own(self, state: TrainState) -> TrainState:
        return own_copy(state) if isinstance(self.step, Compiled) and self.step.donate else state

    def _complete(self) -> None:
        with self._excusing_errors(), self.group.reporting_failure(), self.turn:
            self.validator.begin(self.state)
            if not self._reached_limit():
                self._resume_data()
            elif (checkpoints := self.checkpoints) and self.positions and self.saves:
                changes = [text for name, text in self.feed.changes().items() if name != "ranks"]
                self.saves = self.group.each(lambda: checkpoints.check_finished(changes))[0]
        if not self.stopped:  # After a signal up to here, the checkpoint stays as it is.
            self._train()
        if self.stopped != "signal":
            with self._excusing_errors(), self.group.reporting_failure():
                self._conclude()

    def _history(self) -> History:
        return self.log.history(self.validator.standing.best, self.counter, self.stopped or "error")

    def _resume_data(self) -> None:
        if self.checkpoints:
            self.checkpoints.prepare()
        if self.positions:
            with self._excusing_errors():
                self.feed.resume(self.interrupts.__bool__)
            self._hear(*self.group.add(Purpose.START, bool(self.interrupts)))

    def _train(self) -> None:
        try:
            with self._excusing_errors(), self.group.reporting_failure():
                self._catch_up()
                while not self._is_over():
                    with self.turn, self.log.timer or nullcontext():
                        stepped = self._step_on_next_batch()
                    if stepped:
                        self._after_step()
                    elif not self.stopped:
                        self._end_epoch()
            self._save(wait=True)
        except BaseException as error:
            self._rescue(error)
            raise

    def _catch_up(self) -> None:
        """Make up for a validation that an error or a signal cut short."""
        validation, updates = self.validation, self.counter.updates
        if self.positions and validation and updates and self.validator.standing.at != updates:
            every, new_epoch = validation.every, self.feed.fresh and self.feed.epoch > 0
            done = self.positions[0].get("periods_done", updates - 1)
            if updates // every > done // every if every else new_epoch:
                self.periods_done = done
                self._validate()
                self._finish_periods(updates)

    # Stopping

    def _is_over(self) -> bool:
        if self.group.size == 1:  # Several ranks agree on this along with each batch.
            self._hear(*self._wishes())
        return self._reached_limit()

    def _reached_limit(self) -> bool:
        counts = self.counter.updates, self.feed.epoch, self.validator.standing.stale
        for (name, limit), count in zip(self.limits.items(), counts, strict=True):
            if limit is not None and count >= limit:
                self.stopped = self.stopped or name
        return self.stopped is not None

    def _wishes(self) -> tuple[bool, bool]:
        return bool(self.interrupts), time.monotonic() >= self.deadline

    def _hear(self, signalled: int, late: int = 0) -> None:
        """Take in how many ranks have had a signal, and how many are out of time."""
        if signalled:
            self.stopped = "signal"
            if not self.interrupts:  # It came to another rank.
                self.interrupts.receive(signal.SIGTERM)
        elif late:
            self.stopped = self.stopped or "max_seconds"

    @contextmanager
    def _excusing_errors(self) -> Iterator[None]:
        """A signal may have ended the workers of any loader, so an error after it is expected."""
        try:
            yield
        except Exception as error:
            if not self.interrupts or isinstance(error, CheckpointError):
                raise
            self.stopped = "signal"

    def _rescue(self, error: BaseException) -> None:
        """Save what there is. Ranks can, if all of them hear of the error at the same step."""
        has_failed = self.is_saving and isinstance(error, CheckpointError)
        if self.checkpoints is None or has_failed or self.interrupts.insists:
            return
        self.interrupts.watch_children()
        self.group.report(error)
        if not can_talk_after(error):
            return
        try:
            steps = None if self.state._trained.spent else self._moment()[0]
            if set(self.group.gather(steps)) != {steps or 0}:
                raise CheckpointError("The error came in the middle of an update.")
            self._save(wait=True)
        except Exception as failure:
            if isinstance(error, SystemExit):  # whose status may say that all is well
                raise
            warn(f"After {type(error).__name__}, fit() could not save its state. {failure}")

    # Steps

    def _step_on_next_batch(self) -> bool:
        fresh, first = self.feed.fresh, not self.metrics
        try:
            parts = self._take(self.options.window)
            failed = self.feed.dry and bool(self.interrupts)  # which may have cut the data short
            if fresh or first:  # A loader's first pass sets a handler.
                self.interrupts.watch_children()
            self.interrupts.raise_for_dead_child()
        except Exception:
            if not self.interrupts:  # or ended the loader's workers
                raise
            parts, failed = [], True
        batches, examples, failures, *wishes = self._add_over_ranks(
            len(parts), sum(map(self._count_examples, parts)), failed, *self._wishes()
        )
        if failures or (batches and self.group.size > 1):
            self._hear(*wishes)
        if failures or not batches:
            if fresh and not failures:
                raise known_to_all(self.feed.why_empty())
            if self.log.timer:
                self.log.timer.discard_block()
            return False
        if first and (ranks := self.traits.ranks()):
            check_division(ranks, self.feed.data, parts, "training data")
        batch = Microbatches(parts) if self.options.window > 1 else parts[0] if parts else None
        self._step(batch, examples // self.replicas)
        if first:
            _ranks.check_first_rate(self.group, self.metrics)
            if self.validation and parts and not self.traits.loops:
                self.validator.rehearse(self.state, parts[0])
        return True

    def _add_over_ranks(self, *numbers: int) -> list[int]:
        """The message before each step, on which the ranks' peak memory travels too."""
        if self.group.size == 1:
            return list(numbers)
        own = peaks(self.state.device)
        sums, self.log.peaks_of_ranks = self.group.add_and_share(Purpose.BATCH, numbers, own)
        return sums

    def _take(self, count: int) -> list[Batch]:
        with timing.section("load"):
            return [for_step(batch, self.state.device) for batch in self.feed.take(count)]

    def _step(self, batch: Batch, examples: int) -> None:
        state, self.spares = self.state, self.options.redraws
        given = state._at(redraw=self._redraw) if self.spares else state
        before = None
        if self.traits.composite:  # which may have updated the state before or after its skip
            before = self._own(state) if self.unsaved_skip else state
        last, rest = self.rest_of
        self.last_step = SkipReplay(
            rest if last() is state else without_trained(state), batch, before
        )
        new, self.metrics = self.step(given, batch)
        self.state = new._in(state._scope) if self.options.redraws else new
        self.feed.commit()
        steps = each_step(self.step, new, self.metrics) if self.traits.loops else [self.metrics]
        rest = without_trained(self.state)
        self.rest_of = weakref.ref(self.state), rest
        for index, metrics in enumerate(steps):
            self.counter.add(rest, values_of(metrics) if self.traits.loops else self.metrics)
            self.log(rest, metrics, (examples + index) // len(steps))

    def _count_examples(self, batch: Batch) -> int:
        if self.traits.loops:
            return (steps := count_steps(batch)) and steps * count_examples(row_of(batch, 0))
        return sum(map(count_examples, batch.parts if isinstance(batch, Microbatches) else [batch]))

    def _redraw(self) -> list[Batch]:
        self.spares -= 1
        return self._take(1) if self.spares >= 0 else []

    # What follows a count of updates, and an epoch

    def _after_step(self) -> None:
        if not (self.unsaved_skip or self.counter.may_have_reached(self.next_due)):
            return
        self.counter.read()
        self.counter.warn_of_nonfinite()
        if self.unsaved_skip and self.counter.causes_in_a_row() - {"overflow", "empty"}:
            self.last_step.save(self.state, self.unsaved_skip, self.group)
            self.unsaved_skip = None
        if (problem := self.counter.too_many_skips()) is not None:
            raise known_to_all(SkipError(problem + self.last_step.explained(self.step, self.state)))
        # A period is due when the count reaches a multiple of it, or jumps over one.
        updates = self.counter.updates
        due = {n for n in self.periods if updates // n > self.periods_done // n}
        self._call_hooks(due, self.metrics)
        if self.validation and self.validation.every in due:
            self._validate()
        if self.options.checkpoint_every in due:
            self._save()
        if due:
            self._finish_periods(updates)

    def _finish_periods(self, updates: int) -> None:
        end = math.inf if self.options.max_updates is None else self.options.max_updates
        self.periods_done = updates
        self.next_due = min([end, *((updates // n + 1) * n for n in self.periods)])

    def _end_epoch(self) -> None:
        while self.closes_windows and has_open_window(self.state):
            if self._reached_limit():
                return
            self._step(None, 0)  # to close the short last window of `accumulate_calls`
            self._after_step()
        self.feed.next_epoch()
        self.log.end_epoch()
        self._call_hooks({"epoch"}, self.metrics)
        if self.validation and not self.validation.every:
            self.counter.read()
            if self.validator.standing.at != self.counter.updates:
                self._validate()

    def _call_hooks(self, events: Set[int | str], metrics: dict[str, Any]) -> None:
        """The ranks vote on stopping whenever a hook is due on any of them."""
        if self.hook_events.isdisjoint(events):
            return
        wishes = [call_hook(x, self.state, metrics) for x in self.options.hooks if x.when in events]
        if self.group.add(Purpose.HOOKS, any(wishes))[0]:
            self.stopped = self.stopped or "hook"

    def _validate(self, last: bool = False) -> None:
        self._call_hooks({"before_validation"}, self.metrics)
        place = {"updates": self.counter.updates, "epoch": self.feed.epoch}
        with self.turn:
            self.state, scores, result = self.validator.validate(self.state, place, last)
        self.log.validation(self.state, scores, result, self.validator.has_new_best)
        self._call_hooks({"validation"}, result)
        if self.validator.has_new_best:
            self._save(wait=last)

    # The end

    def _save(self, wait: bool = False) -> None:
        self.counter.read()
        if not (self.checkpoints and self.saves):
            self.validator.has_new_best = False
            return
        self.is_saving, moment = True, self._moment()
        if any(self.group.gather(moment != self.saved)):
            self.checkpoints.keep(self.state, self._position, self.validator.has_new_best)
        if wait:
            self.checkpoints.wait()
        self.is_saving, self.saved, self.validator.has_new_best = False, moment, False

    def _position(self) -> ResumePoint:
        return {
            "updates": self.counter.updates,
            "periods_done": self.periods_done,
            "data": self.feed.position(),
            "validation": self.validator.standing._asdict(),
        }

    def _moment(self) -> tuple[Any, ...]:
        return int(self.state.counters.steps.max()), self.feed.epoch, self.validator.standing

    def _conclude(self) -> None:
        updates, skips = self.counter.updates, self.counter.skips
        self.counter.warn_of_nonfinite()
        if skips and updates == self.first_update:
            warn(f"fit() applied no update. Of the steps, {self.counter.explained(skips)}.")
        if self.validation and not (self.validator.standing.at == updates and self.log.validations):
            self._validate(last=True)
        self.state = self.validator.best_or(self.state, updates)


class _Attributes(dict[str, Any]):
    """An error's. The state stays behind if the error is pickled, as it is in a process pool."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: value for name, value in self.items() if name != "state"},)
