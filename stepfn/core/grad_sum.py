"""Adding up the gradients of microbatches."""

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.grads import Grads
from stepfn.core.state import TrainState
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import MetricValues
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree


class GradSum:
    """`state` is that for the next microbatch, with the buffers and the carry of the last."""

    def __init__(self, state: TrainState) -> None:
        self.state = state
        self._sum: Grads | None = None
        self._metrics: list[MetricValues] = []

    def add(self, grads: Grads) -> None:
        self._sum = _add(self._sum, grads.to_merge(), self.state)
        self._metrics.append(grads.metric_values)
        self.state = self.state.evolve(buffers=grads.buffers, carry=grads.carry)

    def result(self) -> Grads:
        assert self._sum is not None
        return self._sum.evolve(parts=merge_metrics(self._metrics))


def _add(total: Grads | None, grads: Grads, state: TrainState) -> Grads:
    """The running sum, with its factor multiplied out into buffers that later parts add into."""
    if total is None:
        raw = grads.raw and grads.summed(spare=state.scope.unread)
        return grads.evolve(raw=raw, factor=torch.ones_like(grads.factor))
    raw, used = total.raw, ops.map(torch.logical_or, total.flat_used, grads.flat_used)
    if raw is not None and grads.raw is not None:
        if torch_private.tracing() or ops.needs_grad(raw, grads.raw):
            raw = ops.map(torch.add, raw, grads.times(grads.factor))
        elif ops.readable(grads.factor):
            _add_into(raw, grads.raw, grads.factor)
        else:  # a select for each element, which is worth compiling
            sums, part = raw, (grads.raw, grads.factor.view(1))  # See `Summed`.
            state.scope.backend._run(_add_into, (raw.layout,), lambda add: add(sums, *part))
    loss, weight = total.total + grads.total, total.weight + grads.weight
    return grads.evolve(raw=raw, factor=torch.ones_like(loss), used=used, total=loss, weight=weight)


def _add_into(sums: FlatTree, raw: FlatTree, factor: Tensor) -> None:
    for target, source in zip(sums.buffers, raw.buffers, strict=True):
        if not ops.readable(factor):
            target.add_(ops.weigh(source, factor))
        elif factor:
            target.add_(source, alpha=factor.item())
