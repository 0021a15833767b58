"""Taking a step that is made of steps apart, for the laws about one loss or one update."""

import math
from collections.abc import Callable
from typing import Any, cast

import attrs

from stepfn.combinators.steps.accumulate_calls import AccumulateCalls
from stepfn.combinators.steps.repeat import Every
from stepfn.combinators.steps.sequence import Sequence
from stepfn.combinators.steps.skips import SkipNonfinite, skip_nonfinite
from stepfn.combinators.wrap import wrap
from stepfn.core import Batch, Metrics, Step, TrainState
from stepfn.core.layer import Layer, children, rebuilt, stack_traits, with_children

Change = Callable[[str, Step, bool], Step]


def isolated(step: Step) -> dict[str, Step]:
    """By its name, each part as a step that makes one update a call, with the guard around it."""
    found = {}

    def note(name: str, part: Step, guarded: bool) -> Step:
        found[name] = skip_nonfinite(part) if guarded else part
        return part

    with_parts(step, note)
    return found


def batches_of_parts(step: Step, state: TrainState, batch: Batch) -> dict[str, Batch]:
    """The first batch that each part gets."""
    seen: dict[str, Batch] = {}

    def noting(name: str, part: Step, guarded: bool) -> Step:
        def note(inner: Step, state: TrainState, given: Batch) -> tuple[TrainState, Metrics]:
            seen.setdefault(name, given)
            return inner(state, given)

        return wrap(part, note)

    def always(layer: Any) -> Any:
        return attrs.evolve(layer, n=1) if isinstance(layer, Every) else layer

    rebuilt(with_parts(step, noting), always)(state, batch)
    return seen


def with_parts(step: Step, change: Change, name: str = "", guarded: bool = False) -> Step:
    """The step with `change(name, part, guarded)` in place of each of its simple steps."""
    if not stack_traits(step).composite:
        return change(name, step, guarded)
    guarded = guarded or isinstance(step, SkipNonfinite)
    changed = {}
    for key, child in children(step).items():
        path = f"{name}/{key}".lstrip("/") if isinstance(step, Sequence) else name
        changed[key] = with_parts(cast(Step, child), change, path, guarded)
    return cast(Step, with_children(step, changed))


def calls_for_all(step: Layer[Any]) -> int:
    """How many calls it takes until each part has made an update."""
    own = (
        step.n
        if isinstance(step, Every)
        else step.calls
        if isinstance(step, AccumulateCalls)
        else 1
    )
    return own * math.lcm(*map(calls_for_all, children(step).values()))
