"""`accumulate`: gradients over microbatches."""

import attrs

from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.errors import check_count
from stepfn.execution.accumulation import Accumulation
from stepfn.execution.executor import executor_of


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
        parts = executor_of(state).split(batch, self.microbatches)
        total = Accumulation(state, batch, parts, self.inside)
        for index, (part, _) in enumerate(total.parts):
            total.add(self.inner(total.state_for(index), part))
        return total.result()
