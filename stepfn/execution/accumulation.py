"""Where the gradients of passes go: into one sum, or to a sink as they are made."""

import functools
from typing import NamedTuple, Protocol

from torch import Tensor

from stepfn.core import Batch, Grads, TrainState, Traits
from stepfn.core.split import Parts
from stepfn.execution.executor import Executor, executor_of
from stepfn.execution.forward import LossInputs
from stepfn.execution.passes import Pass, PassResult
from stepfn.metrics.merge import merge_metrics
from stepfn.metrics.rules import MetricValues
from stepfn.tensors import ops
from stepfn.tensors.running_sum import RunningSum


def pass_executor(state: TrainState, batch: Batch) -> Executor:
    return executor_of(state, state._params, state.buffers, state.carry, batch)


class Sink(Protocol):
    def take(self, index: int, gradient: Tensor, factor: Tensor, last: bool) -> None:
        """A parameter's gradient, times `factor`. `last` says that the step has no more of it."""


class Overlapped(NamedTuple):
    """The `Backprop` that gives each gradient to a sink while the next ones are computed."""

    sink: Sink
    bucket_bytes: int = 0
    sends_gradients: bool = True

    def run(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        send = functools.partial(self.sink.take, last=state._scope.position.last)
        one = Pass(owner, inputs, state, send, self.bucket_bytes)
        return pass_executor(state, inputs.batch).run_pass(one)

    def into(self, sink: Sink) -> "Overlapped":
        return self._replace(sink=sink)


class Partial(NamedTuple):
    """The `Backprop` for one of the passes that make one gradient. It may reach no parameter."""

    backward: bool = True
    sends_gradients: bool = False

    def run(self, owner: object, inputs: LossInputs, state: TrainState) -> PassResult:
        one = Pass(owner, inputs, state, partial=True, backward=self.backward)
        return pass_executor(state, inputs.batch).run_pass(one)

    def into(self, sink: Sink) -> "Partial":
        return self


class GradSum:
    """`Grads.merge` in one set of buffers. `state` is as the last part has left it."""

    def __init__(self, state: TrainState) -> None:
        self.state = state
        self.reports: list[MetricValues] = []  # the metrics of each part
        self._sum: Grads | None = None

    def add(self, grads: Grads) -> None:
        before, raw = self._sum, grads._raw
        sums = None if before is None else before._raw
        if before is None:
            grads = grads._to_merge()
        if raw is not None and (before is None or sums is not None):
            sums = executor_of(self.state, sums, raw, grads._factor).add(sums, grads, self.state)
        if before is None:
            one = ops.constant(1, grads._factor.dtype, grads._factor.device)
            self._sum = grads._evolve(raw=sums, factor=one, owned=True)
        else:
            self._sum = before._joined(grads, sums, before._factor)
        self.reports.append(grads._metrics)
        self.state = grads._left_in(self.state)

    def result(self) -> Grads:
        assert self._sum is not None
        return self._sum._evolve(metrics=merge_metrics(self.reports))


class Accumulation(GradSum):
    """The sum over the microbatches of a step, each of which gets a position of its own.

    `inside` are the traits of the gradient function. `parts` grows if `fit` replaces a dropped one.
    """

    def __init__(self, state: TrainState, batch: Batch, parts: Parts, inside: Traits) -> None:
        self.parts, self._outer = parts, state._scope.position
        self._only: Grads | None = None
        self._running: RunningSum | None = None
        if len(parts) > 1 and not inside.reads_grads and pass_executor(state, batch).streams(state):
            self._running = RunningSum(state._skeleton.layout, state.device)
            state = state._within(backprop=Overlapped(self._running))
        super().__init__(state)

    def state_for(self, index: int) -> TrainState:
        outer, count, size = self._outer, len(self.parts), self.parts[index][1]
        if count == 1 and size is None and outer.redraw is None:  # Nothing has been split.
            return self.state
        last = outer.last and index == count - 1
        return self.state._at(microbatch=(*outer.microbatch, index), examples=size, last=last)

    def add(self, grads: Grads) -> None:
        redraw = self._outer.redraw
        if redraw and grads.metrics.get("dropped") and not grads.weight:
            self.parts += [(spare, None) for spare in redraw()]
        if len(self.parts) == 1:
            self._only, self.reports = grads, [grads._metrics]
        else:
            super().add(grads)

    def result(self) -> Grads:
        if self._only is not None:
            return self._only
        grads = super().result()
        return grads if self._running is None else grads._evolve(raw=self._running.sums)
