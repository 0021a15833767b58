"""What the steps have in common that guard another, or run it several times or only at times."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepfn.core import Batch, TrainState, Traits
from stepfn.core.scope import Guard
from stepfn.core.slots import moves_on_a_skip
from stepfn.metrics.merge import with_rules
from stepfn.metrics.rules import MetricValues
from stepfn.tensors import ops


def with_guard(state: TrainState, guard: Guard) -> TrainState:
    return state._within(guards=(*state._scope.guards, guard))


def undone_if_skipped(new: TrainState, old: TrainState) -> TrainState:
    """`new`, without what users' layers did to a skipped step. Our own see to that themselves."""
    now, before = new.counters, old.counters
    skipped = (now.skipped > before.skipped) & (now.updates == before.updates)
    undone: TrainState = ops.cond(skipped, lambda: _undone(skipped, new, old), new)
    return undone


def _undone(skipped: Tensor, new: TrainState, old: TrainState) -> TrainState:
    params, opt_state = ops.map(
        lambda a, b: torch.where(skipped, a, b),
        (old._params, old._opt_state),
        (new._params, new._opt_state),
    )
    extras = {name: tree for name, tree in old._extras.items() if not moves_on_a_skip(name)}
    buffers, extras = ops.select(
        skipped, (old.buffers, extras), (new.buffers, {name: new._extras[name] for name in extras})
    )
    extras = {**new._extras, **extras}
    return new._evolve(params=params, opt_state=opt_state, buffers=buffers, extras=extras)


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
