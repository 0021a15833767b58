"""`derive`: metrics computed from the merged ones."""

from collections.abc import Mapping

import attrs

from stepfn.core import Batch, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.errors import CompositionError, check_function
from stepfn.metrics.merge import Derive, derived_metric
from stepfn.metrics.rules import RESERVED_METRICS, check_metric_name, metric_tensor
from stepfn.printing import name_of
from stepfn.tensors import pytree


def derive(step: Step, fn: Derive) -> Step:
    """Add metrics that are computed from the others, such as a perplexity or an F1 score.

    Where steps are merged, as in `evaluate`, they are computed again from the merged metrics.

    Args:
        step: A training or evaluation step.
        fn: `fn(metrics)` returns a dict of new metrics. It is not called for a step without data.

    Examples:
        >>> step = sf.eval_step(sf.grad(torch.mul))
        >>> step = sf.derive(step, lambda metrics: {"square": metrics["loss"] ** 2})
        >>> sf.evaluate(step, step.init(torch.ones(())), list(torch.tensor([1.0, 3.0])))["square"]
        4.0
    """
    check_function("derive", "fn", fn)
    return Derived(step, fn)


@attrs.frozen
class Derived(Step):
    inner: Step
    fn: Derive
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules("derive")

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # Not in place, or a fault in `fn` would cost the caller its state.
        new, metrics = self.inner(state._within(donate=False), batch)
        # Whether the loss has run can be told without a look at the device only in these cases.
        idle = (batch is None or self.inside.calls_per_update is not None) and not _has_own(metrics)
        more = self._derive(metrics, idle)
        for name in more.keys() & metrics.keys():
            raise CompositionError(
                f"{name_of(self.fn)}(), given to derive(), returns {name!r}, which is a metric "
                "already.\nGive the new one a name of its own."
            )
        derived = {name: derived_metric(self._derive, value) for name, value in more.items()}
        return new._report({**new._recall(metrics), **derived})

    def _derive(self, metrics: Metrics, idle: bool = False) -> Metrics:
        try:
            more = self.fn(dict(metrics))
        except KeyError as error:
            if idle or not metrics["weight"].any():
                return {}
            raise CompositionError(
                f"{name_of(self.fn)}(), given to derive(), reads {error}, but this step's metrics "
                f"are {list(metrics)}.\nIf some steps lack it, return {{}} for those."
            ) from error
        if not isinstance(more, Mapping):
            raise CompositionError(
                f"{name_of(self.fn)}(), given to derive(), returned {pytree.summary(more)}.\n"
                "Return a dict of the new metrics."
            )
        fresh = {name: value for name, value in more.items() if value is not metrics.get(name)}
        for name in fresh:
            check_metric_name(name)
        device = metrics["weight"].device
        return {name: metric_tensor(name, value, device) for name, value in fresh.items()}


def _has_own(metrics: Metrics) -> bool:
    return any(name not in RESERVED_METRICS and "_norm/" not in name for name in metrics)
