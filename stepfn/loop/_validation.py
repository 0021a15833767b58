"""When `fit` validates, and what it concludes."""

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from stepfn.autodiff.rehearsal import gives_weights, rehearsal_for
from stepfn.combinators.steps.evaluate import eval_step_for, evaluate, with_initial_carry
from stepfn.core import Batch, Step, TrainState
from stepfn.core.batch import check_batches
from stepfn.core.layer import stack_traits
from stepfn.core.slots import LR_SCALE
from stepfn.core.to_device import for_step
from stepfn.errors import (
    ArgumentError,
    CompositionError,
    check_count,
    check_flag,
    check_number,
    warn,
)
from stepfn.loop._data import parts_of
from stepfn.loop._logger import Record
from stepfn.loop._sampler import Sampler
from stepfn.tensors import prng


@attrs.frozen(eq=False)
class Validation:
    """When `fit` validates, and what it does with the results.

    It covers early stopping and `ReduceLROnPlateau`.

    Args:
        data: Batches, or a function from a state to a dict of numbers.
        every: Validate after every this many updates. By default, after each epoch.
        step: The step that evaluates the batches. By default, `eval_step(step.grads)`.
        monitor: The number by which results are compared.
        maximize: Whether higher is better.
        min_delta: A result is better only by more than this.
        patience: Stop after this many results in a row that are no better.
        restore_best: Let `fit` return the best state and not the last. By default, with `patience`.
        lr_patience: Lower the rate each time that this many results in a row are no better.
        lr_factor: By how much.
        min_lr_scale: The floor for the product of those factors.

    Raises:
        ArgumentError: If `data` is a generator, which one pass would use up.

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
        check_flag("maximize", self.maximize)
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
    """Each validation gets the same random numbers, and starts from the initial carry."""
    state = with_initial_carry(state)
    for part in parts_of(validation.data):
        if isinstance(part, Sampler):
            part.set_epoch(part.epoch, part.skip)
    with prng.host_generators(0):
        if validation.is_function:
            result = validation.data(state)
        else:
            batches = (for_step(batch, state.device) for batch in validation.data)
            result = evaluate(validation.step or eval_step_for(trained_by), state, batches)
    if not isinstance(result, Mapping):
        raise ArgumentError(f"The validation function must return a dict, not {result!r}.")
    return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in result.items()}


def rehearse(validation: Validation, trained_by: Step, state: TrainState, batch: Batch) -> None:
    """Refuse now a bare loss that the first validation would refuse after an epoch."""
    if validation.is_function or validation.step or operator.length_hint(validation.data, 2) < 2:
        return
    if not gives_weights(trained_by, state, training=True):
        step = eval_step_for(trained_by)
        rehearsal_for(step, state, merged=True).run_if_due(step, with_initial_carry(state), batch)


def judge(validation: Validation, standing: Standing, result: Record) -> Standing:
    """`stale` is zero afterwards if the result is the best so far. A NaN never is."""
    if not isinstance(score := validation.monitored(result), int | float):
        in_parts = validation.monitor == "loss" and any(x.endswith("/loss") for x in result)
        needed = (
            validation.restore_best or validation.lr_patience or (in_parts and validation.patience)
        )
        if (isinstance(score, list) or in_parts) and not needed:
            return Standing(result["updates"], stale=1)  # A stack or a sequence has no one best.
        numbers = [name for name, value in result.items() if isinstance(value, int | float)]
        raise ArgumentError(f"monitor is {validation.monitor!r}, but the numbers are {numbers}.")
    sign = -1 if validation.maximize else 1
    best = sign * validation.monitored(standing.best) if standing.best else math.inf
    if sign * score < best - validation.min_delta and result.get("weight") != 0:
        return Standing(result["updates"], scalars(result))
    return Standing(
        result["updates"], standing.best, standing.stale + 1, standing.since_lowered + 1
    )


def rejudged(validation: Validation, standing: Standing, again: Record) -> Standing:
    """The standing, given that the best state now has the result `again`."""
    assert standing.best is not None
    fresh = judge(validation, Standing(), again)
    old, new = validation.monitored(standing.best), validation.monitored(again)
    if fresh.best and math.isclose(old, new, rel_tol=1e-4):
        return standing
    warn(
        f"The best checkpoint, from update {again['updates']}, had a validation "
        f"{validation.monitor} of {old:.6g}, and now has {new:.6g}. Has the validation data "
        "changed? Results are compared with the new value, and patience starts again."
    )
    return fresh._replace(at=standing.at)


def on_plateau(
    validation: Validation, standing: Standing, state: TrainState
) -> tuple[Standing, TrainState]:
    if validation.lr_patience is None or standing.since_lowered < validation.lr_patience:
        return standing, state
    scale = state.slots[LR_SCALE]
    lowered = (scale * validation.lr_factor).clamp(min=validation.min_lr_scale).minimum(scale)
    return standing._replace(since_lowered=0), state.with_lr_scale(lowered)


def scalars(result: Record) -> Record:
    return {name: value for name, value in result.items() if isinstance(value, int | float)}
