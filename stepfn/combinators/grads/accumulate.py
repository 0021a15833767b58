"""`accumulate` and `trim_padding`: gradients over microbatches."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from stepfn import padding
from stepfn.compat import devices
from stepfn.core import Batch, GradFn, Grads, Level, Rules, TrainState, Traits
from stepfn.core.batch import Microbatches
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.core.split import count_examples
from stepfn.errors import CompositionError, check_count
from stepfn.execution.accumulation import Accumulation
from stepfn.execution.executor import executor_of
from stepfn.padding import Masks, PaddedBatch, Trimmed, as_masks, in_batch_order, trimming_for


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


def trim_padding(
    grads: GradFn, masks: Mapping[Any, Iterable[Any]], max_tokens: int | None = None
) -> GradFn:
    """Like `accumulate`, with the split that leaves the least work on padding.

    The examples are sorted by length and cut into microbatches, and each loses the last columns
    in which it has only padding. The gradient is that of the whole batch. At the start, and now
    and then, a few examples are run both ways. If they differ, the padding stays, with a warning.

    - The split minimizes the padded tokens, plus a fixed cost per microbatch of 64 tokens on the
      CPU and 2,048 elsewhere. With several masks, an example's length is the sum of its lengths.
    - If the model fails on a microbatch that is too short, the width is doubled until it works.
    - `Concat` metrics keep the batch's order. Give them `pad=` if they have a column per token. If
      one does not have one row per example, the examples are not sorted.
    - On a GPU, widths are rounded up to a multiple of 16, and above 64 to a multiple of 64 or more.
      cuDNN's attention builds a plan for each new shape, so it is not used unless you choose it
      with `sdpa_kernel`.
    - `fit` and `evaluate` read the lengths before the batch goes to the device. For a batch that is
      there already, reading them waits for the device.
    - Compiled, the changing shapes need only a few graphs. No CUDA graph is captured.
    - Under `vmap`, your own `torch.compile` and XLA, `max_tokens` gives an even, untrimmed split.

    Args:
        grads: The gradient function for one microbatch.
        masks: For the key of each mask in the batch, the keys of the tensors that are trimmed with
            it. A mask has the shape (examples, positions), and zeros for padding. A nested key is
            written `"chosen.input_ids"`.
        max_tokens: The most tokens in a microbatch, with the padding that is left.

    Raises:
        BatchError: If a key is missing, a shape does not fit its mask, or an example is longer
            than `max_tokens`.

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

    @property
    def _traits(self) -> Traits:
        return Traits(decides=True, merges=True)

    def __call__(self, state: TrainState, batch: Batch) -> Grads:
        given = batch.parts if isinstance(batch, Microbatches) else [batch]
        padded = [
            PaddedBatch(part, self.masks, self.max_tokens) for part in given if count_examples(part)
        ]
        if not padded:
            return self.inner(state, None)
        with devices.for_changing_shapes(state.device):
            return self._in_parts(state, batch, padded)

    def _in_parts(self, state: TrainState, batch: Batch, padded: list[PaddedBatch]) -> Grads:
        executor = executor_of(state)
        executor.on_changing_shapes("trim_padding() gives each batch shapes of its own")
        parts: list[Trimmed] = []
        start, places = 0, list[list[int]]()
        for own in padded:
            plan = self._plan(state, own) if executor.concrete else own.untrimmed(self.max_tokens)
            parts += plan
            places += [[start + row for row in part.rows] for part in plan]
            start += own.size
        total = Accumulation(state, batch, [(part, len(part.rows)) for part in parts], self.inside)
        for index, (part, _) in enumerate(total.parts):
            total.add(self._one(total.state_for(index), part))
        grads = total.result()
        return grads._evolve(metrics=in_batch_order(grads._metrics, total.reports, places))

    def _plan(self, state: TrainState, batch: PaddedBatch) -> list[Trimmed]:
        def cheapest(sort: bool) -> list[Trimmed]:
            plan = padding.cheapest(batch.lengths, self.max_tokens, state.device, sort)
            return [batch.trimmed(rows) for rows in plan]

        trimming = trimming_for(self, state)
        plan = cheapest(sorts := trimming.sorts)
        most = max(len(part.rows) * sum(part.widths) for part in plan)
        if not trimming.allows(self.inner, state, batch, most):
            return batch.untrimmed(self.max_tokens)
        return plan if sorts == trimming.sorts else cheapest(trimming.sorts)

    def _one(self, state: TrainState, part: Any) -> Grads:
        if part.is_whole():
            return self.inner(state, part.batch())
        return trimming_for(self, state).widening.run(self.inner, state, part)

    def init_slots(self, state: TrainState) -> TrainState:
        if state.carry is not None:
            raise CompositionError(
                "trim_padding() reorders the examples, so they would get each other's carry.\nUse "
                "accumulate()."
            )
        return state
