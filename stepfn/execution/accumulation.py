"""Adding up the gradients of microbatches: `Grads.merge`, in one set of buffers."""

import functools

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core.grads import Grads
from stepfn.core.stage_runner import StageKind
from stepfn.core.state import TrainState
from stepfn.execution.staged import verified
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
            raw, one = grads._raw and grads._summed(), torch.ones_like(grads._factor)
            self._sum = grads._to_merge()._evolve(raw=raw, factor=one, owned=True)
        else:
            self._sum = self._sum._joined(grads, self._added(self._sum._raw, grads))
        self._metrics.append(grads._metrics)
        self.state = grads._left_in(self.state)

    def result(self) -> Grads:
        assert self._sum is not None
        return self._sum._evolve(metrics=merge_metrics(self._metrics))

    def _added(self, sums: FlatTree | None, grads: Grads) -> FlatTree | None:
        if sums is None or grads._raw is None:
            return sums
        if torch_private.tracing() or ops.needs_grad(sums, grads._raw):
            added: FlatTree = ops.map(torch.add, sums, grads._times(grads._factor))
            return added
        if ops.readable(grads._factor):
            _add_all(sums, grads._raw, grads._factor)
        else:  # a select for each element, which is worth compiling
            _add_in_a_stage(self.state, sums, grads._raw, grads._factor.view(1))  # as in `Summed`
        return sums


def _add_in_a_stage(state: TrainState, sums: FlatTree, raw: FlatTree, factor: Tensor) -> None:
    def add(target: FlatTree, given: TrainState) -> None:
        given._scope.runner.run(_add_all, (sums.layout,), lambda stage: stage(target, raw, factor))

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
