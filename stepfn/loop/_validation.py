"""When `fit` validates, what it concludes, and the best state."""

import math
import operator
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import torch

from stepfn.checkpoint.files import Damaged
from stepfn.checkpoint.manager import Checkpoints
from stepfn.combinators.steps.averages import in_eval_mode
from stepfn.combinators.steps.evaluate import eval_step_for, merged_over, with_initial_carry
from stepfn.comm.group import RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.compat import devices
from stepfn.core import Batch, Metrics, Rules, Step, TrainState
from stepfn.core.batch import check_batches, for_step
from stepfn.core.data import of_contents, parts_of
from stepfn.core.layer import is_users, layers, rules_of, stack_traits, with_children
from stepfn.core.slots import LR_SCALE
from stepfn.core.state import own_copy
from stepfn.distributed.division import check_division
from stepfn.errors import (
    ArgumentError,
    CheckpointError,
    CompositionError,
    check_count,
    check_flag,
    check_number,
    warn,
)
from stepfn.execution.rehearsal import gives_weights, rehearsal_for
from stepfn.loop._logger import Record, with_fields
from stepfn.loop._sampler import Sampler
from stepfn.tensors import prng


@attrs.frozen(eq=False)
class Validation:
    """When `fit` validates, and what it does with the results.

    It covers early stopping and `ReduceLROnPlateau`.

    - The validation at the end of a run can be the best, but does not count toward `patience` or
      `lr_patience`. So a run that you extend trains as an uninterrupted one would.
    - `restore_best` raises if the best checkpoint is gone. Resuming with another `monitor` or
      direction restarts the comparison.
    - It starts from the initial carry, unless you have replaced the carry by one of other shapes.
    - With a Schedule-Free optimizer, a function gets the evaluation weights as `state.params`.

    Args:
        data: Batches, or a function from a state to a dict of numbers.
        every: Validate after every this many updates. By default, after each epoch.
        step: The step that evaluates the batches. By default, `eval_step(step.grads)`.
        monitor: The number by which results are compared.
        maximize: Whether higher is better. It must be given unless the monitored name has the word
            `loss` in it.
        min_delta: A result is better only by more than this.
        patience: Stop after this many results in a row that are no better.
        restore_best: Let `fit` return the best state and not the last. By default, with `patience`.
        lr_patience: Lower the rate each time that this many results in a row are no better.
        lr_factor: By how much.
        min_lr_scale: The floor for the product of those factors.

    Raises:
        ArgumentError: If `data` is a generator, which one pass would use up, or if `maximize` is
            needed.

    Examples:
        >>> step, data = sf.make_step(torch.mul, optim.sgd(1.0)), [torch.tensor(1.0)]
        >>> validation = loop.Validation([torch.tensor(-1.0)], patience=2)
        >>> state = step.init(torch.zeros(()))
        >>> state, history = sf.fit(step, state, data, validation=validation, progress=False)
        >>> state.params, history.stopped
        (tensor(-1.), 'patience')
    """

    data: Any = attrs.field(repr=False)
    every: int | None = None
    step: Step | None = attrs.field(default=None, kw_only=True)
    monitor: str = attrs.field(default="loss", kw_only=True)
    maximize: bool | None = attrs.field(default=None, kw_only=True)
    min_delta: float = attrs.field(default=0.0, kw_only=True)
    patience: int | None = attrs.field(default=None, kw_only=True)
    restore_best: bool = attrs.field(
        default=attrs.Factory(lambda self: self.patience is not None, takes_self=True), kw_only=True
    )
    lr_patience: int | None = attrs.field(default=None, kw_only=True)
    lr_factor: float = attrs.field(default=0.1, kw_only=True)
    min_lr_scale: float = attrs.field(default=0.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not self.is_function:
            check_batches("The validation data", self.data)
        if isinstance(self.data, Iterator):
            raise ArgumentError(
                "The validation data is a generator, which one pass would use up. Pass a list or a "
                "DataLoader."
            )
        if self.step is not None and not stack_traits(self.step).evaluates:
            raise CompositionError(
                "Validation takes an evaluation step.\nUse eval_step(step.grads)."
            )
        for name in ("every", "patience", "lr_patience"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.maximize is not None:
            check_flag("maximize", self.maximize)
        elif not re.search("loss(es)?(?![a-z])", str(self.monitor).lower()):
            raise ArgumentError(
                f"Say which way {self.monitor!r} improves: pass maximize=True if higher is better, "
                "or maximize=False."
            )
        check_flag("restore_best", self.restore_best)
        check_number("min_delta", self.min_delta)
        check_number("lr_factor", self.lr_factor, above=0, below=1)
        check_number("min_lr_scale", self.min_lr_scale, below=1)

    @property
    def is_function(self) -> bool:
        return callable(self.data) and not hasattr(self.data, "__iter__")

    def monitored(self, result: Record) -> Any:
        """The monitored value, which is renamed if it is called `updates` or `epoch`."""
        renamed = self.monitor in ("updates", "epoch") and f"metrics/{self.monitor}" in result
        return result.get(f"metrics/{self.monitor}" if renamed else self.monitor)


class Standing(NamedTuple):
    """What the validations so far have shown.

    One that is made only because a run ends can be the `best`. It leaves the rest as it is, so
    that a longer run stops and lowers its rate as an unbroken one would.
    """

    at: int | None = None  # the count of updates at the last one
    best: Record | None = None
    bar: Record | None = None  # the result to beat
    stale: int = 0  # results since that one
    since_lowered: int = 0  # and since the rate was lowered
    by: list[Any] | None = None  # the monitor, and whether it is maximized


class Validator:
    """The validations of one run. Without checkpoints, it keeps the best state in memory."""

    def __init__(
        self,
        settings: Validation | None,
        step: Step,
        group: RankGroup,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._settings, self._step = settings or Validation([]), step
        self._is_on, self._group, self._checkpoints = settings is not None, group, checkpoints
        self.standing = Standing(by=[self._settings.monitor, bool(self._settings.maximize)])
        self.has_new_best = False  # which is not in a checkpoint yet
        self._best: TrainState | None = None

    def resume(self, saved: Record) -> None:
        """Results by another monitor say nothing."""
        by = self.standing.by
        old = Standing(**{"bar": saved["best"], "by": by, **saved})
        if not self._is_on or (old.by == by and (not old.bar or self._settings.monitor in old.bar)):
            self.standing = old

    def begin(self, state: TrainState) -> None:
        """Find out before training what would make the results wrong."""
        if self._is_on and not self._settings.is_function:
            self._check_data(state)
        if self._is_on and self.standing.best is not None:
            self._measure_best_again(state, self.standing.best)

    def _check_data(self, state: TrainState) -> None:
        data, own = self._settings.data, self._settings.step
        ranks = stack_traits(own or self._step).ranks()
        steps = [] if own else [layer for layer in layers(self._step) if isinstance(layer, Step)]
        wraps = list(filter(is_users, steps))
        seed = torch.initial_seed() % 2**63  # Data that is drawn differs as the ranks' seeds do.
        with prng.host_generators(seed), prng.device_generator(state.device, seed):
            first = for_step(next(iter(data), None), state.device) if ranks or wraps else None
            if ranks:
                check_division(ranks, data, first, "validation data")
            for layer in wraps:
                _refuse_changed_batch(layer, state, first)

    def _measure_best_again(self, like: TrainState, best: Record) -> None:
        """After a resume the validation may be another, which only its result can show."""
        try:
            state = self._kept(like, best["updates"])
        except torch.OutOfMemoryError:  # for a second state, so its result stands
            return
        if state is None:
            self.standing = self.standing._replace(best=None)
            return
        again = with_fields(self._measure(state), {k: best[k] for k in ("updates", "epoch")})
        fresh = self._judged(Standing(by=self.standing.by), again)
        old, new = self._settings.monitored(best), self._settings.monitored(again)
        if not (fresh.best and math.isclose(old, new, rel_tol=1e-4)):
            warn(
                f"The best checkpoint, from update {best['updates']}, had a validation "
                f"{self._settings.monitor} of {old:.6g}, and now has {new:.6g}. Has the validation "
                "data changed? Results are compared with the new value, and patience starts again."
            )
            self.standing = fresh._replace(at=self.standing.at)

    def rehearse(self, state: TrainState, batch: Batch) -> None:
        """Refuse now a bare loss that the first validation would refuse after an epoch."""
        settings = self._settings
        if settings.is_function or settings.step or operator.length_hint(settings.data, 2) < 2:
            return
        if not gives_weights(self._step, state, training=True):
            step = eval_step_for(self._step)
            rehearsal = rehearsal_for(step, state, merged=True)
            rehearsal.run_if_due(step, with_initial_carry(state), batch)

    def validate(
        self, state: TrainState, place: Record, last: bool
    ) -> tuple[TrainState, Record, Record]:
        """The state, perhaps with a lower rate; the scores; and those with their `place`."""
        settings, old = self._settings, self.standing
        result = with_fields(scores := self._measure(state), place)
        new = self._judged(old, result)
        if last:
            new = old._replace(best=new.best)
        elif settings.lr_patience is not None and new.since_lowered >= settings.lr_patience:
            scale = state._extras[LR_SCALE]
            lowered = (scale * settings.lr_factor).clamp(min=settings.min_lr_scale).minimum(scale)
            new, state = new._replace(since_lowered=0), state.with_lr_scale(lowered)
        self.standing, self.has_new_best = new, new.best is not old.best
        if self.has_new_best and settings.restore_best and not (self._checkpoints or last):
            self._best = own_copy(state)
        return state, scores, result

    def best_or(self, last: TrainState, updates: int) -> TrainState:
        """The state that `fit` returns."""
        best = self.standing.best
        if not (self._settings.restore_best and best and best["updates"] != updates):
            return last
        return self._kept(last, best["updates"]) or last

    def _kept(self, like: TrainState, updates: int) -> TrainState | None:
        """The best state, from this count of updates. `None` if it is gone, and is not needed."""
        if self._checkpoints is None:
            return self._best
        with suppress(Damaged):
            best = self._checkpoints.best(like)
            if best is not None and devices.fetch(best.counters.updates).max() == updates:
                return best
        if self._settings.restore_best:
            raise CheckpointError(
                f"fit() is to return the best state, from update {updates}, but its checkpoint in "
                f"{self._checkpoints.directory} is missing or damaged. Put it back, or continue "
                "without it by passing Validation(..., restore_best=False)."
            )
        return None

    def _measure(self, state: TrainState) -> Record:
        """The first rank's scores, with the same random numbers and the same carry each time."""
        settings, state = self._settings, with_initial_carry(in_eval_mode(state))
        for part in parts_of(settings.data):
            if isinstance(part, Sampler):
                part.set_epoch(part.epoch)
        with prng.host_generators(0):
            if settings.is_function:
                result = settings.data(state)
            else:
                batches = (for_step(batch, state.device) for batch in settings.data)
                result = merged_over(settings.step or eval_step_for(self._step), state, batches)
        if not isinstance(result, Mapping):
            raise ArgumentError(f"The validation function must return a dict, not {result!r}.")
        scores = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in result.items()}
        return self._group.gather({} if self._group.rank else scores, Purpose.VALIDATION)[0]

    def _judged(self, old: Standing, result: Record) -> Standing:
        """A NaN is never the best."""
        settings, at = self._settings, result["updates"]
        if not isinstance(score := settings.monitored(result), int | float):
            in_parts = settings.monitor == "loss" and any(x.endswith("/loss") for x in result)
            acts_on_best = settings.restore_best or settings.lr_patience
            needed = acts_on_best or (in_parts and settings.patience)
            if (isinstance(score, list) or in_parts) and not needed:
                return old._replace(at=at, stale=1)  # A stack or a sequence has no one best.
            numbers = list(scalars(result))
            raise ArgumentError(
                f"monitor is {settings.monitor!r}, but the validation's metrics are {numbers}."
            )

        def beats(other: Record | None) -> bool:
            sign = -1 if settings.maximize else 1
            bar = sign * settings.monitored(other) if other else math.inf
            return bool(sign * score < bar - settings.min_delta and result.get("weight") != 0)

        new = old._replace(at=at, best=scalars(result) if beats(old.best) else old.best)
        if beats(old.bar):
            return new._replace(bar=scalars(result), stale=0, since_lowered=0)
        return new._replace(stale=old.stale + 1, since_lowered=old.since_lowered + 1)


def scalars(result: Record, members: int | None = None) -> Record:
    """The numbers. Of a stack with so many members, also the lists that have one for each."""

    def is_number(x: object) -> bool:
        return isinstance(x, int | float)

    return {
        name: x
        for name, x in result.items()
        if is_number(x) or (isinstance(x, list) and len(x) == members and all(map(is_number, x)))
    }


class _Reached(BaseException):
    """With the batch that a user's layer hands on. No `except Exception` of theirs catches it."""


@attrs.frozen
class _Trap(Step):
    inner: Step

    _rules = Rules("trap")

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        raise _Reached(batch)


def _refuse_changed_batch(layer: Any, state: TrainState, batch: Batch) -> None:
    """Validation leaves out the layers around `optimize`. None of them may change the data."""
    before = of_contents([batch])
    try:
        with_children(layer, {"inner": _Trap(layer.inner)})(state._within(training=False), batch)
    except _Reached as reached:
        if of_contents(list(reached.args)) != before:
            raise CompositionError(
                f"{rules_of(layer).name}() around the step changes the batch, and validation would "
                "leave that out.\n"
                "If validation needs it, move it around the gradient function, or pass "
                "Validation(data, step=wrap(eval_step(step.grads), fn)). If it is for training "
                "only, leave the batch unchanged when state.training is false."
            ) from None
    except Exception:  # It takes other batches than these, which are then meant for the loss.
        return
