"""Adding up the gradients of microbatches: `Grads.merge`, in one set of buffers."""

import functools

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.grads import Grads
from stepfn.core.stage_runner import StageKind
from stepfn.core.state import TrainState
from stepfn.core.verified import verified
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import MetricValues
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Layout
from stepfn.trial.compare import Attempt
from stepfn.trial.summary import Summary


class RunningSum:
    """Gradients, added into one set of buffers a parameter at a time, as they are made."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self._sums: FlatTree | None = None

    @property
    def sums(self) -> FlatTree:
        if self._sums is None:
            self._sums = self.layout.zeros(self.device, wide=True)
        return self._sums

    def take(self, index: int, gradient: Tensor, factor: Tensor, last: bool = False) -> None:
        ops.add_weighted_(self.sums.leaves()[index], gradient, factor)


class GradSum:
    """`state` is that for the next microbatch, as the last one left it."""

    def __init__(self, state: TrainState) -> None:
        self.state = state
        self._sum: Grads | None = None
        self._metrics: list[MetricValues] = []

    def add(self, grads: Grads) -> None:
        if self._sum is None:
            raw, one = grads.raw and grads.summed(), torch.ones_like(grads.factor)
            self._sum = grads.to_merge().evolve(raw=raw, factor=one, owned=True)
        else:
            self._sum = self._sum.joined(grads, self._added(self._sum.raw, grads))
        self._metrics.append(grads.metric_values)
        self.state = grads.left_in(self.state)

    def result(self) -> Grads:
        assert self._sum is not None
        return self._sum.evolve(metrics=merge_metrics(self._metrics))

    def _added(self, sums: FlatTree | None, grads: Grads) -> FlatTree | None:
        if sums is None or grads.raw is None:
            return sums
        if torch_private.tracing() or ops.needs_grad(sums, grads.raw):
            added: FlatTree = ops.map(torch.add, sums, grads.times(grads.factor))
            return added
        if ops.readable(grads.factor):
            _add_all(sums, grads.raw, grads.factor)
        else:  # a select for each element, which is worth compiling
            _add_in_a_stage(self.state, sums, grads.raw, grads.factor.view(1))  # as in `Summed`
        return sums


def _add_in_a_stage(state: TrainState, sums: FlatTree, raw: FlatTree, factor: Tensor) -> None:
    def add(target: FlatTree, given: TrainState) -> None:
        given.scope.runner.run(_add_all, (sums.layout,), lambda stage: stage(target, raw, factor))

    def probe(given: TrainState, attempt: Attempt) -> Summary:
        summary = Summary()
        add(target := ops.clone(sums), given)
        summary.add_tree("the sum of gradients", target)
        return summary.of_all_ranks(sums.layout, sums.device)

    verified(StageKind.UPDATE, _add_all, state, functools.partial(add, sums), probe)


@StageKind.UPDATE
def _add_all(sums: FlatTree, raw: FlatTree, factor: Tensor) -> None:
    for target, source in zip(sums.buffers, raw.buffers, strict=True):
        ops.add_weighted_(target, source, factor)
