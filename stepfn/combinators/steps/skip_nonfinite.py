"""`skip_nonfinite`: leave out an update that is not finite."""

import attrs
from torch import Tensor

from stepfn.combinators.steps.guarded import Guarded, with_guard
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.guard import Guard
from stepfn.core.layer import set_up


def skip_nonfinite(step: Step) -> Step:
    """Skip a step whose loss, gradient or gradient norm is NaN or infinite.

    A skip moves only `scaler`, `rng`, `carry` and the `steps` and `skipped` counters.
    """
    return SkipNonfinite(step)


class Finite(Guard):
    rejects_nonfinite = True

    def rejects(self, metrics: Metrics, has_run: bool) -> Tensor:
        return ~metrics["finite"]


_FINITE = Finite()


@attrs.frozen
class SkipNonfinite(Guarded):
    _rules = Rules("skip_nonfinite", Level.UPDATE)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return self.under(_FINITE, state, batch)

    def _set_up(self, state: TrainState) -> TrainState:
        """With the guard, so that `init` can refuse a dynamic loss scale that has none."""
        return set_up(self.inner, with_guard(state, _FINITE))
