"""`drop_nonfinite`: leave out a microbatch that is not finite."""

import attrs
import torch

from .. import _metrics, _tree
from .._grads import Grads
from .._stack import Batch, GradFn, forbid, forbid_around, require_grad_fn
from .._state import TrainState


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
        kept = sound_loss = grads.total.isfinite()
        if grads._raw is not None:
            kept = kept & ((grads._factor == 0) | grads._norm().isfinite())
        counts = {**grads._counts(), "dropped": _metrics.count(~kept)}
        if state.scaler is not None and state.training:
            counts["overflows"] = _metrics.count(sound_loss & ~kept)
        parts = _metrics.without_void_rows(_metrics.only_if(kept, grads._parts))
        return grads._with(
            factor=torch.where(kept, grads._factor, 0),
            used=_tree.map(lambda used: used & kept, grads._used),
            total=torch.where(kept, grads.total, 0),
            weight=torch.where(kept, grads.weight, 0),
            parts={**parts, **counts},
            buffers=_tree.select(kept, grads.buffers, state.buffers),
            lent=[],
        )
