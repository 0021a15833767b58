"""`skip_nonfinite`: leave out an update that is not finite."""

import attrs

from stepfn.combinators.steps.guarded import undo_if_skipped
from stepfn.core.layer import Batch, Metrics, Step, require_update
from stepfn.core.state import TrainState


def skip_nonfinite(step: Step) -> Step:
    """Skip a step whose loss, gradient or gradient norm is NaN or infinite.

    A skip moves only `scaler`, `rng`, `carry` and the `steps` and `skipped` counters.
    """
    require_update(step, "skip_nonfinite")
    return SkipNonfinite(step)


@attrs.frozen(repr=False, eq=False)
class SkipNonfinite(Step):
    inner: Step

    _name = "skip_nonfinite"

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # `optimize` makes the select, fused into its update.
        new, metrics = self.inner(state.within(guarded=True), batch)
        return undo_if_skipped(self.inner, new, state), metrics

    def _setup(self, state: TrainState) -> TrainState:
        return self.inner._setup(state.within(guarded=True)).evolve(scope=state.scope)
