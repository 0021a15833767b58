"""Keeping a skip total, whatever a user's own layers did to it."""

import torch

from stepfn.core.layer import Step
from stepfn.core.slots import PENDING
from stepfn.core.state import TrainState
from stepfn.tensors import ops


def undo_if_skipped(inner: Step, new: TrainState, old: TrainState) -> TrainState:
    """`new` as `inner` made it from `old`, without what its wraps did to a skipped step."""
    new = new.evolve(scope=old.scope)
    if inner._name == "optimize" or not any(
        isinstance(layer, Step) and layer._name == "wrap" for layer in inner._layers()
    ):
        return new  # stepfn's own layers see to it themselves.
    now, before = new.counters, old.counters
    skipped = (now.skipped > before.skipped) & (now.updates == before.updates)
    if ops.readable(skipped) and not skipped:
        return new
    params, opt_state = ops.map(
        lambda a, b: torch.where(skipped, a, b),
        (old.flat_params, old.flat_opt_state),
        (new.flat_params, new.flat_opt_state),
    )
    extras = {name: tree for name, tree in old.slots.items() if name != PENDING}
    buffers, extras = ops.select(
        skipped, (old.buffers, extras), (new.buffers, {name: new.slots[name] for name in extras})
    )
    extras = {**new.slots, **extras}
    return new.evolve(params=params, opt_state=opt_state, buffers=buffers, extras=extras)
