"""Adding up the gradients of microbatches."""

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.grads import Grads
from stepfn.core.state import TrainState
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import Parts
from stepfn.tensors import ops
from stepfn.tensors.flat import Packed


class RunningSum:
    """`state` is that for the next microbatch, with the buffers and the carry of the last."""

    def __init__(self, state: TrainState) -> None:
        self.state = state
        self._sum: Grads | None = None
        self._metrics: list[Parts] = []

    def add(self, grads: Grads) -> None:
        self._sum = _add(self._sum, grads._to_merge(), self.state)
        self._metrics.append(grads._parts)
        self.state = self.state._with(buffers=grads.buffers, carry=grads.carry)

    def result(self) -> Grads:
        assert self._sum is not None
        return self._sum._with(parts=merge_metrics(self._metrics))


def _add(total: Grads | None, grads: Grads, state: TrainState) -> Grads:
    """The running sum, with its factor multiplied out into buffers that later parts add into."""
    if total is None:
        raw = grads._raw and grads._summed(spare=state._plan.unread)
        return grads._with(raw=raw, factor=torch.ones_like(grads._factor))
    raw, used = total._raw, ops.map(torch.logical_or, total._used, grads._used)
    if raw is not None and grads._raw is not None:
        if torch_private.tracing() or ops.needs_grad(raw, grads._raw):
            raw = ops.map(torch.add, raw, grads._times(grads._factor))
        elif ops.readable(grads._factor):
            _add_into(raw, grads._raw, grads._factor)
        else:  # a select for each element, which is worth compiling
            sums, part = raw, (grads._raw, grads._factor.view(1))  # See `Summed`.
            state._plan.backend._run(_add_into, (raw.layout,), lambda add: add(sums, *part))
    loss, weight = total.total + grads.total, total.weight + grads.weight
    return grads._with(raw=raw, factor=torch.ones_like(loss), used=used, total=loss, weight=weight)


def _add_into(sums: Packed, raw: Packed, factor: Tensor) -> None:
    for target, source in zip(sums.buffers, raw.buffers, strict=True):
        if not ops.readable(factor):
            target.add_(ops.weigh(source, factor))
        elif factor:
            target.add_(source, alpha=factor.item())
