"""`repeat`: several updates on one batch."""

import attrs

from stepfn.combinators.steps.composite import run_inner
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.errors import check_count
from stepfn.metrics.rules import count_metric
from stepfn.metrics.steps import merge_updates


def repeat(step: Step, n: int) -> Step:
    """Make several updates on each batch, as `for _ in range(n):` around the step would.

    Each has new random numbers. The metrics are merged over the updates that were applied.
    `applied` says that any was, and `skipped_repeats` counts those that were skipped.

    Args:
        step: The step.
        n: How many updates.

    Examples:
        >>> step = sf.repeat(sf.make_step(torch.mul, optim.sgd(1.0)), 3)
        >>> step(step.init(torch.zeros(())), torch.tensor(2.0))[0].params
        tensor(-6.)
    """
    check_count("n", n)
    return Repeat(step, int(n))


@attrs.frozen
class Repeat(Step):
    inner: Step
    n: int
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules("repeat", Level.UPDATE)
    _traits = Traits(composite=True)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        before, reports = state.counters, []
        for _ in range(self.n):
            state, values = run_inner(self.inner, self.inside, state, batch)
            reports.append(values)
        skips = count_metric(state.counters.skipped - before.skipped)
        return state._report({**merge_updates(reports), "skipped_repeats": skips})
