"""`skip_nonfinite`: leave out an update that is not finite."""

import attrs
import torch

from .. import _tree
from .._stack import Batch, Metrics, Step, forbid, require_step
from .._state import TrainState


def skip_nonfinite(step: Step) -> Step:
    """Skip a step whose loss, gradient or gradient norm is NaN or infinite.

    A skip moves only `scaler`, `rng`, `carry` and the `steps` and `skipped` counters.
    """
    require_step(step, "skip_nonfinite")
    forbid(step, "eval_step", "eval_step() makes no update to skip.\nLeave skip_nonfinite() out.")
    return SkipNonfinite(step)


@attrs.frozen(repr=False, eq=False)
class SkipNonfinite(Step):
    inner: Step

    _name = "skip_nonfinite"

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # `optimize` makes the select, fused into its update.
        new, metrics = self.inner(state._under(guarded=True), batch)
        if self.inner._name != "optimize":
            new = _undo_if_skipped(new, state)
        return new._with(plan=state._plan), metrics

    def _setup(self, state: TrainState) -> TrainState:
        return self.inner._setup(state._under(guarded=True))._with(plan=state._plan)


def _undo_if_skipped(new: TrainState, old: TrainState) -> TrainState:
    """Take back what the layers between here and `optimize` did to a skipped step."""
    now, before = new.counters, old.counters
    skipped = (now.skipped > before.skipped) & (now.updates == before.updates)
    if _tree.readable(skipped) and not skipped:
        return new
    params, opt_state = _tree.map(
        lambda a, b: torch.where(skipped, a, b),
        (old._params, old._opt_state),
        (new._params, new._opt_state),
    )
    buffers, extras = _tree.select(skipped, (old.buffers, old.extras), (new.buffers, new.extras))
    return new._with(params=params, opt_state=opt_state, buffers=buffers, extras=extras)
