"""`accumulate`: gradients over microbatches."""

import attrs

from stepfn.core.batch import Microbatches
from stepfn.core.grad_sum import GradSum
from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, GradFn, forbid, forbid_around, require_grad_fn
from stepfn.core.split import split_evenly
from stepfn.core.state import TrainState
from stepfn.errors import check_count


def accumulate(grads: GradFn, microbatches: int = 1) -> GradFn:
    """Split the batch along its first dimension, and add up the parts' gradients and weights.

    The split may be uneven. A batch given as `Microbatches([a, b, ...])` is taken as it comes,
    whatever `microbatches` says.
    """
    require_grad_fn(
        grads, "accumulate", "Move it inside: optimize(accumulate(grads, 4), optimizer)."
    )
    forbid(
        grads,
        "all_reduce",
        "accumulate() around all_reduce() would reduce once per microbatch, and hang when ranks "
        "have different counts.\nSwap them: all_reduce(accumulate(grads, 4)).",
    )
    forbid_around("accumulate", grads, "run it once per microbatch", inside="shard")
    check_count("microbatches", microbatches)
    return Accumulate(grads, int(microbatches))


@attrs.frozen(repr=False, eq=False)
class Accumulate(GradFn):
    inner: GradFn
    microbatches: int

    _name = "accumulate"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        parts, outer = self._parts(batch) or [(None, None)], state.scope.microbatch
        running, redraw = GradSum(state), state.scope.redraw
        if len(parts) == 1 and parts[0][1] is None and redraw is None:
            return self.inner(state, parts[0][0])
        for index, (part, size) in enumerate(parts):
            last = state.scope.last and index == len(parts) - 1
            given = running.state.within(microbatch=(*outer, index), examples=size, last=last)
            grads = self.inner(given, part)
            if (
                redraw
                and "dropped" in grads.metric_values
                and grads.metrics["dropped"]
                and not grads.weight
            ):
                parts += [(spare, None) for spare in redraw()]
            if len(parts) == 1:
                return grads
            running.add(grads)
            del grads  # or its memory would be held through the next forward pass
        return running.result()

    def _parts(self, batch: Batch) -> list[tuple[Batch, int | None]]:
        if isinstance(batch, Microbatches):
            return [(part, None) for part in batch.parts]
        if batch is None or self.microbatches == 1:
            return [(batch, None)]
        return list(split_evenly(batch, self.microbatches))

    def _arguments(self) -> list[str]:
        return [] if self.microbatches == 1 else [str(self.microbatches)]
