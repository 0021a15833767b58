"""What the steps that run other steps several times, or only at times, have in common."""

from collections.abc import Callable
from typing import Any

from stepfn.combinators.steps.guarded import undone_if_skipped
from stepfn.core import Batch, TrainState, Traits
from stepfn.metrics.aggregate import with_rules
from stepfn.metrics.rules import MetricValues

IN_EACH_PART = (
    "{outer}() works on one loss, and sequence() has one for each part.\nMove it inside: "
    "sequence(name={outer}(step), ...)."
)
IN_EACH_UPDATE = (
    "{outer}() works on one update a call, and {inner}() may make several, or none.\nMove it "
    "inside: {inner}({outer}(step))."
)


def run_inner(
    step: Callable[..., Any], inside: Traits, state: TrainState, batch: Batch
) -> tuple[TrainState, MetricValues]:
    """One call, which is skipped as a whole or not at all. Its metrics come with their rules.

    It does not write over the state: an error in a later call would lose it.
    """
    scope = state._scope
    new, metrics = step(state._within(donate=False), batch)
    if scope.guards and inside.runs_user_step:
        new = undone_if_skipped(new, state)
    return new._in(scope), with_rules(new._recall(metrics))
