"""`skip_spikes`: leave out an update whose loss or gradient is unusually large."""

import attrs
import torch
from torch import Tensor

from stepfn.combinators.steps.composite import IN_EACH_PART
from stepfn.combinators.steps.guarded import Guarded
from stepfn.combinators.steps.sequence import Sequence
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.guard import Guard
from stepfn.core.layer import chain
from stepfn.core.slots import SPIKES
from stepfn.errors import ArgumentError, CompositionError, check_count, check_number
from stepfn.tensors import ops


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
        self.metric, self.limit = metric, limit.view(1)  # See `Summed` for the shape.

    def rejects(self, metrics: Metrics, has_run: bool) -> Tensor:
        return ~(metrics[self.metric] <= self.limit)[0]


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
