"""`drop_nonfinite`: leave out a microbatch that is not finite."""

import attrs
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn, forbid, forbid_around, require_grad_fn
from stepfn.core.state import TrainState
from stepfn.metrics.rules import count_metric
from stepfn.tensors import ops


def drop_nonfinite(grads: GradFn) -> GradFn:
    """Give a microbatch whose loss or gradient is not finite a weight of zero, and keep the rest.

    The metric `dropped` counts them. Under a loss scale, `overflows` counts those whose loss was
    finite, and these still lower the scale.
    """
    require_grad_fn(grads, "drop_nonfinite", "For a whole step, use skip_nonfinite(step).")
    forbid(grads, "drop_nonfinite", "drop_nonfinite() stands twice.\nKeep one.")
    forbid_around("drop_nonfinite", grads, "drop all microbatches for one", inside="accumulate")
    return DropNonfinite(grads)


@attrs.frozen(repr=False, eq=False)
class DropNonfinite(GradFn):
    inner: GradFn

    _name = "drop_nonfinite"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        grads = self.inner(state, batch)
        kept, overflow = _verdict(grads)
        if (totals := state.scope.totals) is not None and not torch_private.tracing():
            was_kept, was_overflow = totals.verdicts.get(state.scope.microbatch, (kept, overflow))
            kept, overflow = kept & was_kept, overflow | was_overflow
            totals.verdicts[state.scope.microbatch] = kept, overflow
        counts = {"dropped": count_metric(~kept)}
        if state.scaler is not None and state.training:
            counts["overflows"] = count_metric(overflow)
        grads = grads.only_if(kept)
        buffers = ops.select(kept, grads.buffers, state.buffers)
        return grads.evolve(parts={**grads.metric_values, **counts}, buffers=buffers)


def _verdict(grads: Grads) -> tuple[Tensor, Tensor]:
    """Whether all is finite, and whether only the loss is."""
    kept = sound_loss = grads.total.isfinite()
    if grads.raw is not None:
        kept = kept & ((grads.factor == 0) | grads.norm().isfinite())
    return kept, sound_loss & ~kept
