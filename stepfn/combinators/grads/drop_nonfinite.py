"""`drop_nonfinite`: leave out a microbatch that is not finite."""

import attrs
import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.metrics.rules import count_metric
from stepfn.tensors import ops


def drop_nonfinite(grads: GradFn) -> GradFn:
    """Leave out a microbatch whose loss or gradient is NaN or infinite, and keep the rest.

    The metric `dropped` counts them. Under a loss scale, `overflows` counts those whose loss was
    finite, and these still lower the scale. Evaluation drops nothing, so that its scores are
    those of all the data.

    Args:
        grads: The gradient function for one microbatch. The result goes inside `accumulate`.

    Examples:
        >>> grads = sf.accumulate(sf.drop_nonfinite(sf.grad(lambda w, x: (w * x).mean())), 3)
        >>> found = grads(grads.init(torch.zeros(())), torch.tensor([2.0, torch.nan, 4.0]))
        >>> found.mean(), found.metrics["dropped"]
        (tensor(3.), tensor(1))
    """
    return DropNonfinite(grads)


@attrs.frozen
class DropNonfinite(GradFn):
    inner: GradFn

    _rules = Rules(
        "drop_nonfinite",
        Level.MICROBATCH,
        harm="drop all microbatches for one",
        once="the outer one would find nothing.\nKeep one.",
        instead="For a whole step, use skip_nonfinite(step).",
    )
    _traits = Traits(reads_grads=True, may_drop=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        grads = self.inner(state, batch)
        if not state.training:
            none = count_metric(torch.zeros_like(state.counters.steps))
            return grads._evolve(metrics={**grads._metrics, "dropped": none})
        kept, overflow = _verdict(grads)
        if (totals := state._scope.totals) is not None and not torch_private.tracing():
            place = state._scope.position.microbatch, state._scope.position.tags
            was_kept, was_overflow = totals.verdicts.get(place, (kept, overflow))
            kept, overflow = totals.verdicts[place] = kept & was_kept, overflow | was_overflow
        counts = {"dropped": count_metric(~kept)}
        if state.scaler is not None:
            counts["overflows"] = count_metric(overflow)
        grads = grads._only_if(kept)
        slots = grads._changed_slots(state)
        return grads._evolve(
            metrics={**grads._metrics, **counts},
            buffers=ops.select(kept, grads.buffers, state.buffers),
            extras=ops.select(kept, slots, {name: state._extras[name] for name in slots}),
        )


def _verdict(grads: Grads) -> tuple[Tensor, Tensor]:
    """Whether all is finite, and whether only the loss is."""
    kept = sound_loss = grads.total.isfinite()
    if grads._raw is not None:
        kept = kept & ((grads._factor == 0) | grads._norm().isfinite())
    return kept, sound_loss & ~kept
