"""`skip_nonfinite`: leave out an update that is not finite."""

import attrs
from torch import Tensor

from stepfn.combinators.steps.guarded import Guarded, with_guard
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState
from stepfn.core.guard import Guard
from stepfn.core.layer import set_up


def skip_nonfinite(step: Step) -> Step:
    """Skip an update whose loss, gradient or gradient norm is NaN or infinite.

    It does for any precision what `GradScaler.step` does for fp16. A skip changes only `scaler`,
    `rng`, `carry`, and the counters `steps` and `skipped`.

    Args:
        step: A training step.

    Examples:
        >>> step = sf.skip_nonfinite(sf.optimize(sf.grad(torch.mul), optim.sgd(1.0)))
        >>> state, metrics = step(step.init(torch.ones(())), torch.tensor(torch.nan))
        >>> state.params, metrics["skipped"]
        (tensor(1.), tensor(True))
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
