"""When `fit` validates, and what it concludes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from .. import _random, _tree
from .._batch import check_batches
from .._errors import ArgumentError, CompositionError, check_count, check_flag, check_number
from .._evaluate import eval_step, evaluate
from .._slots import INITIAL_CARRY, LR_SCALE
from .._stack import Step, contains
from .._state import TrainState
from ..combinators._vmap import vmap
from ._data import for_step
from ._logger import Record


@attrs.frozen(eq=False)
class Validation:
    """Validate on `data` after every so many updates, or by default after each epoch.

    `data` is batches, which `step` evaluates (by default `eval_step` of the training step's
    gradient function), or a function from a state to a dict of numbers. A result is better if its
    `monitor` is lower by more than `min_delta`, or higher with `maximize`.

    After `patience` results in a row that are no better, training stops, and `fit` returns the best
    state. After each `lr_patience` such results, the rate is multiplied by `lr_factor`.
    """

    data: Any = attrs.field(repr=False)
    every: int | None = None
    step: Step | None = attrs.field(default=None, kw_only=True)
    monitor: str = attrs.field(default="loss", kw_only=True)
    maximize: bool = attrs.field(default=False, kw_only=True)
    min_delta: float = attrs.field(default=0.0, kw_only=True)
    patience: int | None = attrs.field(default=None, kw_only=True)
    restore_best: bool = attrs.field(
        default=attrs.Factory(lambda self: self.patience is not None, takes_self=True), kw_only=True
    )
    lr_patience: int | None = attrs.field(default=None, kw_only=True)
    lr_factor: float = attrs.field(default=0.1, kw_only=True)
    min_lr_scale: float = attrs.field(default=0.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not self._is_function:
            check_batches("The validation data", self.data)
        if isinstance(self.data, Iterator):
            raise ArgumentError(
                "The validation data is a generator, which one pass would use up. Pass a list or a "
                "DataLoader."
            )
        if self.step is not None and not (
            isinstance(self.step, Step) and contains(self.step, "eval_step")
        ):
            raise CompositionError(
                "Validation takes an evaluation step.\nUse eval_step(step.grads)."
            )
        for name in ("every", "patience", "lr_patience"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_flag("maximize", self.maximize)
        check_flag("restore_best", self.restore_best)
        check_number("min_delta", self.min_delta)
        check_number("lr_factor", self.lr_factor, above=0, below=1)
        check_number("min_lr_scale", self.min_lr_scale, below=1)

    @property
    def _is_function(self) -> bool:
        return callable(self.data) and not hasattr(self.data, "__iter__")


class Standing(NamedTuple):
    """What the validations so far have shown."""

    at: int | None = None  # the count of updates at the last one
    best: Record | None = None
    stale: int = 0  # results since the best
    since_lowered: int = 0  # and since the rate was lowered


def resumed(validation: Validation | None, saved: Record) -> Standing:
    """A best result by another monitor says nothing."""
    standing = Standing(**saved)
    if validation and standing.best and validation.monitor not in standing.best:
        return Standing()
    return standing


def measure(validation: Validation, trained_by: Step, state: TrainState) -> Record:
    """Each validation draws alike, and starts from the first carry."""
    if state.carry is not None and INITIAL_CARRY in state._extras:
        state = state._with(carry=_tree.clone(state._extras[INITIAL_CARRY]))
    with _random.host_generators(0):
        if validation._is_function:
            result = validation.data(state)
        else:
            batches = (for_step(batch, state._device) for batch in validation.data)
            result = evaluate(validation.step or _eval_step_for(trained_by), state, batches)
    if not isinstance(result, Mapping):
        raise ArgumentError(f"The validation function must return a dict, not {result!r}.")
    return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in result.items()}


def _eval_step_for(step: Step) -> Step:
    if contains(step, "vmap"):
        return vmap(eval_step(step.grads))
    return eval_step(step.grads)


def judge(validation: Validation, standing: Standing, result: Record) -> Standing:
    """`stale` is zero afterwards if the result is the best so far. A NaN never is."""
    if not isinstance(score := result.get(validation.monitor), int | float):
        if isinstance(score, list) and not (validation.restore_best or validation.lr_patience):
            return Standing(result["updates"], stale=1)  # a stack, which has no one best
        numbers = [name for name, value in result.items() if isinstance(value, int | float)]
        raise ArgumentError(f"monitor is {validation.monitor!r}, but the numbers are {numbers}.")
    sign = -1 if validation.maximize else 1
    best = sign * standing.best[validation.monitor] if standing.best else math.inf
    if sign * score < best - validation.min_delta and result.get("weight") != 0:
        return Standing(result["updates"], scalars(result))
    return Standing(
        result["updates"], standing.best, standing.stale + 1, standing.since_lowered + 1
    )


def on_plateau(
    validation: Validation, standing: Standing, state: TrainState
) -> tuple[Standing, TrainState]:
    if validation.lr_patience is None or standing.since_lowered < validation.lr_patience:
        return standing, state
    scale = state._extras[LR_SCALE]
    lowered = (scale * validation.lr_factor).clamp(min=validation.min_lr_scale).minimum(scale)
    return standing._replace(since_lowered=0), state.with_lr_scale(lowered)


def scalars(result: Record) -> Record:
    return {name: value for name, value in result.items() if isinstance(value, int | float)}
