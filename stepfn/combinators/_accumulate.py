"""`accumulate`: gradients over microbatches."""

import attrs
import torch
from torch import Tensor

from .. import _torch, _tree
from .._batch import Microbatches
from .._errors import check_count
from .._grads import Grads
from .._packed import Packed
from .._split import split
from .._stack import Batch, GradFn, forbid, require_grad_fn
from .._state import TrainState
from .._tally import Tally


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
    check_count("microbatches", microbatches)
    return Accumulate(grads, int(microbatches))


@attrs.frozen(repr=False, eq=False)
class Accumulate(GradFn):
    inner: GradFn
    microbatches: int

    _name = "accumulate"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        parts, outer = self._parts(batch) or [(None, None)], state._plan.microbatch
        total, tally = None, Tally()
        for index, (part, size) in enumerate(parts):
            grads = self.inner(state._under(microbatch=(*outer, index), examples=size), part)
            if len(parts) == 1:
                return grads
            tally.add(grads.metrics, grads.weight, grads._shares)
            total = _add(total, grads, state)
            state = state._with(buffers=grads.buffers, carry=grads.carry)
            del grads  # or its memory would be held through the next forward pass
        assert total is not None
        return total._with(metrics=tally.means(), shares=tally.weights)

    def _parts(self, batch: Batch) -> list[tuple[Batch, int | None]]:
        if isinstance(batch, Microbatches):
            return [(part, None) for part in batch.parts]
        if batch is None or self.microbatches == 1:
            return [(batch, None)]
        return list(split(batch, self.microbatches))

    def _arguments(self) -> list[str]:
        return [] if self.microbatches == 1 else [str(self.microbatches)]


def _add(total: Grads | None, grads: Grads, state: TrainState) -> Grads:
    """The running sum, with its factor multiplied out into buffers that later parts add into."""
    if total is None:
        return grads._with(raw=grads._raw and grads._times(grads._factor))
    raw, used = total._raw, total._used
    if raw is not None and grads._raw is not None:
        used = _tree.map(torch.logical_or, used, grads._used)
        if _torch.tracing() or _tree.needs_grad(raw, grads._raw):
            raw = _tree.map(torch.add, raw, grads._times(grads._factor))
        elif _tree.readable(grads._factor):
            _add_into(raw, grads._raw, grads._factor)
        else:  # a select for each element, which is worth compiling
            sums, part = raw, (grads._raw, grads._factor)
            state._plan.backend.run(_add_into, (raw.layout,), lambda add: add(sums, *part))
    loss, weight = total.total + grads.total, total.weight + grads.weight
    return grads._with(raw=raw, factor=torch.ones_like(loss), used=used, total=loss, weight=weight)


def _add_into(sums: Packed, raw: Packed, factor: Tensor) -> None:
    for target, source in zip(sums.buffers, raw.buffers, strict=True):
        if not _tree.readable(factor):
            target.add_(_tree.weigh(source, factor))
        elif factor:
            target.add_(source, alpha=factor.item())
