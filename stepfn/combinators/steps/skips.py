"""The combinators that leave out an update: `skip_nonfinite`, `skip_if` and `skip_spikes`."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from stepfn.combinators.steps.composite import IN_EACH_PART, undone_if_skipped, with_guard
from stepfn.combinators.steps.sequence import Sequence
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.layer import TRAITS_INSIDE, chain, set_up
from stepfn.core.scope import Guard
from stepfn.core.slots import SPIKES
from stepfn.errors import ArgumentError, CompositionError, check_count, check_function, check_number
from stepfn.printing import name_of
from stepfn.tensors import ops, pytree


@attrs.frozen
class Guarded(Step):
    inner: Step
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    def under(self, guard: Guard, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """Run the step inside, whose update obeys the guard."""
        new, metrics = self.inner(with_guard(state, guard), batch)
        return undone_if_skipped(new, state) if self.inside.runs_user_step else new, metrics


def skip_nonfinite(step: Step) -> Step:
    """Skip an update whose loss, gradient or gradient norm is NaN or infinite.

    It does for any precision what `GradScaler.step` does for fp16. A skip changes only `scaler`,
    `rng`, `carry`, and the counters `steps` and `skipped`.

    Args:
        step: A training step.

    Examples:
        >>> step = sf.skip_nonfinite(sf.optimize(sf.grad(torch.mul), optim.sgd(1.0)))
        >>> state, metrics = step(step.init(torch.ones(())), torch.tensor(torch.nan))
        >>> state.params, metrics["skipped"]
        (tensor(1.), tensor(True))
    """
    return SkipNonfinite(step)


class Finite(Guard):
    rejects_nonfinite = True

    def allows(self, metrics: Metrics, has_run: bool) -> Tensor:
        return metrics["finite"]


_FINITE = Finite()


@attrs.frozen
class SkipNonfinite(Guarded):
    _rules = Rules("skip_nonfinite", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return self.under(_FINITE, state, batch)

    def _set_up(self, state: TrainState) -> TrainState:
        """With the guard, so that `init` can refuse a dynamic loss scale that has none."""
        return set_up(self.inner, with_guard(state, _FINITE))


Predicate = Callable[[Metrics], Tensor]


def skip_if(step: Step, predicate: Predicate) -> Step:
    """Skip an update on a condition of your own, as `if not bad: optimizer.step()` would.

    A skip changes no weight, moment, buffer or schedule.

    Args:
        step: A training step.
        predicate: `predicate(metrics)` sees `loss`, `weight`, `grad_norm`, `finite` and the loss's
            own metrics, and gives a bool tensor. It is compiled with the update, so it must not
            branch on their values.

    Examples:
        >>> step = sf.optimize(sf.grad(lambda w, x: (w * x).mean()), optim.sgd(1.0))
        >>> step = sf.skip_if(step, lambda metrics: metrics["grad_norm"] > 10)
        >>> state, metrics = step(step.init(torch.zeros(())), torch.tensor([50.0]))
        >>> state.params, metrics["skipped"]
        (tensor(0.), tensor(True))
    """
    check_function("skip_if", "predicate", predicate)
    return SkipIf(step, predicate)


class Unless(Guard):
    reads_own_metrics = True

    def __init__(self, predicate: Predicate) -> None:
        self.predicate = predicate

    def allows(self, metrics: Metrics, has_run: bool) -> Tensor:
        try:
            verdict = self.predicate({name: value.clone() for name, value in metrics.items()})
        except KeyError as error:
            if not has_run:
                return super().allows(metrics, has_run)
            fix = "If some steps lack it, use metrics.get()."
            raise self._fault(f"reads {error}, but its metrics are {list(metrics)}", fix) from error
        if not (
            isinstance(verdict, Tensor) and verdict.dtype == torch.bool and verdict.numel() == 1
        ):
            fix = "Return one bool as a tensor, and join conditions with & and |."
            raise self._fault(f"returned {pytree.summary(verdict)}", fix)
        return ~verdict.reshape(())

    def _fault(self, what: str, fix: str) -> CompositionError:
        return CompositionError(f"{name_of(self.predicate)}(), given to skip_if(), {what}.\n{fix}")


@attrs.frozen
class SkipIf(Guarded):
    predicate: Predicate

    _rules = Rules("skip_if", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return self.under(Unless(self.predicate), state, batch)


def skip_spikes(
    step: Step,
    metric: str = "loss",
    *,
    limit: float | None = None,
    sigmas: float | None = None,
    window: int = 100,
    patience: int = 25,
) -> Step:
    """Skip an update whose loss or gradient norm is too high, and set the metric `spike`.

    Args:
        step: A training step.
        metric: `"loss"` or `"grad_norm"`.
        limit: A value above this is too high.
        sigmas: So is one that lies this many standard deviations above the recent mean.
        window: That mean is over about this many applied updates, and is used once there have been
            that many.
        patience: After this many skips in a row the rise has lasted. The next step is not judged
            by `sigmas`, and its value becomes the mean.

    Raises:
        ArgumentError: If neither `limit` nor `sigmas` is given.

    Examples:
        >>> step = sf.skip_spikes(sf.make_step(torch.mul, optim.sgd(1.0)), "grad_norm", limit=10)
        >>> step(step.init(torch.ones(())), torch.tensor(50.0))[1]["spike"]
        tensor(True)
    """
    if metric not in ("loss", "grad_norm"):
        raise ArgumentError(f"metric must be 'loss' or 'grad_norm', not {metric!r}.")
    if limit is None and sigmas is None:
        raise ArgumentError("skip_spikes() needs limit=..., sigmas=..., or both.")
    if limit is not None:
        check_number("limit", limit, above=-torch.inf)
    if sigmas is not None:
        check_number("sigmas", sigmas, above=0)
    check_count("window", window, least=2)
    check_count("patience", patience)
    if any(isinstance(layer, SkipSpikes) and layer.metric == metric for layer in chain(step)):
        raise CompositionError(f"skip_spikes() is used twice for {metric!r}.\nKeep one.")
    return SkipSpikes(step, metric, limit=limit, sigmas=sigmas, window=window, patience=patience)


class AtMost(Guard):
    flag = "spike"

    def __init__(self, metric: str, limit: Tensor) -> None:
        self.metric, self.limit = metric, limit.view(1)  # See `boxed` for the shape.

    def allows(self, metrics: Metrics, has_run: bool) -> Tensor:
        return (metrics[self.metric] <= self.limit)[0]


@attrs.frozen
class SkipSpikes(Guarded):
    metric: str
    limit: float | None = attrs.field(default=None, kw_only=True)
    sigmas: float | None = attrs.field(default=None, kw_only=True)
    window: int = attrs.field(default=100, kw_only=True)
    patience: int = attrs.field(default=25, kw_only=True)

    _rules = Rules("skip_spikes", Level.UPDATE, conflicts={Sequence: IN_EACH_PART})

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        new, metrics = self.under(AtMost(self.metric, self._limit(state)), state, batch)
        if self.sigmas is None:
            return new, metrics
        seen, value = state._slot(SPIKES + self.metric), metrics[self.metric].detach()
        now = {**self._observe(seen, value), "skipped": new.counters.skipped.clone()}
        now["mean"] = torch.where(self._has_lasted(state), value, now["mean"])
        seen = ops.select(metrics["applied"] & value.isfinite(), now, seen)
        return new._with_slot(SPIKES + self.metric, seen), metrics

    def _limit(self, state: TrainState) -> Tensor:
        fixed = torch.inf if self.limit is None else self.limit
        limit = torch.full((), fixed, dtype=ops.precise(state.device), device=state.device)
        if self.sigmas is None:
            return limit
        seen = state._slot(SPIKES + self.metric)
        usual = seen["mean"] + self.sigmas * seen["variance"].sqrt()
        unknown = (seen["count"] < self.window) | self._has_lasted(state)
        return torch.where(unknown, limit, limit.minimum(usual))

    def _has_lasted(self, state: TrainState) -> Tensor:
        """A skip moves no slot, so the slot has the count of skips at the last applied update."""
        skips: Tensor = state.counters.skipped - state._slot(SPIKES + self.metric)["skipped"]
        return skips >= self.patience

    def _observe(self, seen: dict[str, Tensor], value: Tensor) -> dict[str, Tensor]:
        """Plain averages until the window is full, and exponential ones from then on."""
        count, gap = seen["count"] + 1, value - seen["mean"]
        rate = 1 / count.clamp(max=self.window).to(gap.dtype)
        variance = (1 - rate) * (seen["variance"] + rate * gap**2)
        return {"count": count, "mean": seen["mean"] + rate * gap, "variance": variance}

    def init_slots(self, state: TrainState) -> TrainState:
        if self.sigmas is None:
            return state
        zero = torch.zeros((), dtype=ops.precise(state.device), device=state.device)
        seen = {"count": zero.long(), "mean": zero, "variance": zero.clone()}
        seen["skipped"] = state.counters.skipped.clone()
        return state._with_slot(SPIKES + self.metric, seen)
