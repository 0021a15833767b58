"""What the combinators that skip an update have in common."""

import attrs
import torch

from stepfn.core import Batch, Metrics, Step, TrainState, Traits
from stepfn.core.guard import Guard
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.core.slots import moves_on_a_skip
from stepfn.tensors import ops


@attrs.frozen
class Guarded(Step):
    inner: Step
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    def under(self, guard: Guard, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """Run the step inside, whose update obeys the guard."""
        new, metrics = self.inner(with_guard(state, guard), batch)
        return undone_if_skipped(new, state) if self.inside.runs_user_step else new, metrics


def with_guard(state: TrainState, guard: Guard) -> TrainState:
    return state._within(guards=(*state._scope.guards, guard))


def undone_if_skipped(new: TrainState, old: TrainState) -> TrainState:
    """`new`, without what users' layers did to a skipped step. Our own see to that themselves."""
    now, before = new.counters, old.counters
    skipped = (now.skipped > before.skipped) & (now.updates == before.updates)
    if ops.readable(skipped) and not skipped:
        return new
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
