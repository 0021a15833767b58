"""`accumulate`: gradients over microbatches."""

import attrs

from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState
from stepfn.core.batch import Microbatches
from stepfn.core.grad_sum import GradSum
from stepfn.core.split import sized_parts
from stepfn.errors import check_count
from stepfn.tensors import trace


def accumulate(grads: GradFn, microbatches: int = 1) -> GradFn:
    """Split the batch along its first dimension, and add up the parts' gradients and weights.

    The split may be uneven. A batch given as `Microbatches([a, b, ...])` is taken as it comes,
    whatever `microbatches` says.
    """
    check_count("microbatches", microbatches)
    return Accumulate(grads, int(microbatches))


@attrs.frozen
class Accumulate(GradFn):
    inner: GradFn
    microbatches: int = 1

    _rules = Rules("accumulate", Level.RANK, harm="run it once per microbatch")

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        if (whole := trace.current()) is not None:
            whole.expect_passes(
                len(batch.parts) if isinstance(batch, Microbatches) else self.microbatches
            )
        parts, outer = sized_parts(batch, self.microbatches), state.scope.position
        if len(parts) == 1 and parts[0][1] is None and outer.redraw is None:
            return self.inner(state, parts[0][0])
        total = GradSum(state)
        for index, (part, size) in enumerate(parts):
            last = outer.last and index == len(parts) - 1
            given = total.state.at(microbatch=(*outer.microbatch, index), examples=size, last=last)
            grads = self.inner(given, part)
            if outer.redraw and _was_dropped(grads):
                parts += [(spare, None) for spare in outer.redraw()]
            if len(parts) == 1:
                return grads
            total.add(grads)
            del grads  # or its memory would be held through the next forward pass
        return total.result()


def _was_dropped(grads: Grads) -> bool:
    return bool("dropped" in grads.metric_values and grads.metrics["dropped"] and not grads.weight)
