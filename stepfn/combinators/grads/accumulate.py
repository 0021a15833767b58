"""`accumulate`: gradients over microbatches."""

import attrs

from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.batch import Microbatches
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.core.split import sized_parts
from stepfn.errors import check_count
from stepfn.execution.accumulation import GradSum, RunningSum
from stepfn.execution.autograd import STREAMED_BYTES, Overlapped
from stepfn.metrics.rules import MetricValues
from stepfn.tensors import ops, trace

Parts = list[tuple[Batch, int | None]]  # each with its size, if that is known


def accumulate(grads: GradFn, microbatches: int = 1) -> GradFn:
    """Split the batch along its first dimension, and add up the parts' gradients and weights.

    It equals calling `backward()` on each part's share of the loss. Each part counts by its weight,
    so an uneven split gives the whole batch's gradient too.

    Args:
        grads: The gradient function for one microbatch.
        microbatches: Into how many parts. A batch given as `Microbatches` is taken as it comes.

    Raises:
        BatchError: From a call, if the batch's tensors differ in their counts of rows.

    Examples:
        >>> grads = sf.accumulate(sf.grad(lambda w, x: (w * x).mean()), 2)
        >>> grads(grads.init(torch.zeros(())), torch.tensor([1.0, 2.0, 6.0])).mean()
        tensor(3.)
    """
    check_count("microbatches", microbatches)
    return Accumulate(grads, int(microbatches))


@attrs.frozen
class Accumulate(GradFn):
    inner: GradFn
    microbatches: int = 1
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules("accumulate", Level.RANK, harm="run it once per microbatch")

    @property
    def _traits(self) -> Traits:
        return Traits(merges=self.microbatches > 1)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        if (whole := trace.current()) is not None:
            whole.expect_passes(
                len(batch.parts) if isinstance(batch, Microbatches) else self.microbatches
            )
        parts = sized_parts(batch, self.microbatches)
        if len(parts) == 1 and parts[0][1] is None and state._scope.position.redraw is None:
            return self.inner(state, parts[0][0])
        return self._summed(state, parts, batch)

    def _summed(
        self,
        state: TrainState,
        parts: Parts,
        batch: Batch,
        reports: list[MetricValues] | None = None,
    ) -> Grads:
        """`reports` gets the metrics of each part."""
        if len(parts) > 1 and self._adds_as_it_goes(state, batch):
            running = RunningSum(state._skeleton.layout, state.device)
            grads = self._added(state._within(backprop=Overlapped(running)), parts, reports)
            return grads._evolve(raw=running.sums)
        return self._added(state, parts, reports)

    def _adds_as_it_goes(self, state: TrainState, batch: Batch) -> bool:
        """Then no microbatch's gradient is ever held whole, beside the sum."""
        scope, layout = state._scope, state._skeleton.layout
        if layout.bytes < STREAMED_BYTES or not ops.is_concrete(state.counters.steps):
            return False
        taped = scope.taped or ops.needs_grad(state._params, state.buffers, state.carry, batch)
        busy = scope.backprop or scope.runner.compiles or layout.shard_spec
        return scope.training and not (taped or busy or self.inside.reads_grads)

    def _added(self, state: TrainState, parts: Parts, reports: list[MetricValues] | None) -> Grads:
        total, outer = GradSum(state), state._scope.position
        for index, (part, size) in enumerate(parts):
            last = outer.last and index == len(parts) - 1
            given = total.state._at(microbatch=(*outer.microbatch, index), examples=size, last=last)
            grads = self._one(given, part)
            if reports is not None:
                reports.append(grads._metrics)
            if outer.redraw and _was_dropped(grads):
                parts += [(spare, None) for spare in outer.redraw()]
            if len(parts) == 1:
                return grads
            total.add(grads)
            del grads  # or its memory would be held through the next forward pass
        return total.result()

    def _one(self, state: TrainState, part: Batch) -> Grads:
        return self.inner(state, part)


def _was_dropped(grads: Grads) -> bool:
    return bool("dropped" in grads._metrics and grads.metrics["dropped"] and not grads.weight)
