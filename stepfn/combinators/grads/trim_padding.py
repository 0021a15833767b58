"""`trim_padding`: microbatches of examples that are about equally long, without their padding."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from stepfn.combinators.grads.accumulate import Accumulate
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.batch import Microbatches
from stepfn.core.split import count_examples
from stepfn.errors import CompositionError, check_count
from stepfn.metrics.rules import MetricValues
from stepfn.padding import cuts, trial
from stepfn.padding.masks import Masks, PaddedBatch, as_masks
from stepfn.padding.order import in_batch_order
from stepfn.tensors import ops


def trim_padding(
    grads: GradFn, masks: Mapping[Any, Iterable[Any]], max_tokens: int | None = None
) -> GradFn:
    """Like `accumulate`, with the split that leaves the least work on padding.

    The examples are sorted by length and cut into microbatches, and each loses the last columns
    in which it has only padding. The gradient is that of the whole batch. Once, at the start, a few
    examples are evaluated both ways to make sure of that.

    Args:
        grads: The gradient function. Its loss must be a `Loss` whose weight is what it divides by.
        masks: For the key of each mask in the batch, the keys of the tensors that are trimmed with
            it. A mask has the shape (examples, positions), and zeros for padding. A nested key is
            written `"chosen.input_ids"`.
        max_tokens: The most tokens in a microbatch, with the padding that is left.

    Raises:
        BatchError: If a key is missing, a shape does not fit its mask, or an example is longer
            than `max_tokens`.
        LossError: If trimming changes the loss.

    Examples:
        >>> def loss_fn(w, batch):
        ...     return sf.Loss((w * batch["x"] * batch["mask"]).sum(), batch["mask"].sum())
        >>> grads = sf.trim_padding(sf.grad(loss_fn), {"mask": ["x"]})
        >>> batch = {"x": torch.tensor([[2.0, 4, 0, 0]]), "mask": torch.tensor([[1, 1, 0, 0]])}
        >>> grads(grads.init(torch.ones(())), batch).mean()
        tensor(3.)
    """
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    return TrimPadding(grads, as_masks(masks), max_tokens=max_tokens and int(max_tokens))


@attrs.frozen
class TrimPadding(Accumulate):
    masks: Masks
    max_tokens: int | None = attrs.field(default=None, kw_only=True)
    microbatches: int = attrs.field(default=1, kw_only=True, repr=False)

    _rules = Rules(
        "trim_padding",
        Level.RANK,
        harm="run it once per microbatch",
        once="each would sort the examples its own way.\nName all masks in one.",
    )
    _traits = Traits(decides=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        given = batch.parts if isinstance(batch, Microbatches) else [batch]
        padded = [PaddedBatch(part, self.masks) for part in given if count_examples(part)]
        if not padded:
            return self.inner(state, None)
        if not ops.is_concrete(state.counters.steps):  # where shapes cannot follow values
            parts = [part for own in padded for part in own.untrimmed(self.max_tokens)]
            return self._summed(state, parts, batch)

        state.scope.runner.on_changing_shapes("trim_padding() gives each batch shapes of its own")
        parts, start = [], 0
        places: list[list[int]] = []
        for own in padded:
            own.check_lengths(self.max_tokens)
            sorts = trial.allows_sorting(self, self.inner, state, own, self.max_tokens)
            plan = cuts.cheapest(own.lengths, self.max_tokens, state.device, sorts)
            parts += [(own.trimmed(rows), len(rows)) for rows in plan]
            places += [[start + row for row in rows] for rows in plan]
            start += len(own.lengths)
        reports: list[MetricValues] = []
        grads = self._summed(state, parts, batch, reports)
        return grads.evolve(metrics=in_batch_order(grads.metric_values, reports, places))

    def init_slots(self, state: TrainState) -> TrainState:
        if state.carry is not None:
            raise CompositionError(
                "trim_padding() would hand the carry of some examples to others.\nUse accumulate()."
            )
        return state
