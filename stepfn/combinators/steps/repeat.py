"""`repeat`, `every` and `scan`: a step that runs more often than once a call, or less."""

import functools

import attrs
import numpy as np
import torch
from torch import Tensor

from stepfn.combinators.steps.composite import run_inner
from stepfn.comm.protocol import Purpose
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.batch import Shared, batch_tensors
from stepfn.core.layer import TRAITS_INSIDE, find
from stepfn.core.slots import CALLS
from stepfn.core.state import own_copy
from stepfn.errors import BatchError, check_count
from stepfn.execution.executor import executor_of
from stepfn.metrics.merge import Reported, fetched
from stepfn.metrics.rules import count_metric
from stepfn.metrics.steps import merge_updates, only_if_run, stack_steps, unstack_steps
from stepfn.tensors import ops, prng, pytree


def repeat(step: Step, n: int) -> Step:
    """Make several updates on each batch, as `for _ in range(n):` around the step would.

    Each has new random numbers. The metrics are merged over the updates that were applied.
    `applied` says that any was, and `skipped_repeats` counts those that were skipped.

    Args:
        step: The step.
        n: How many updates.

    Examples:
        >>> step = sf.repeat(sf.make_step(torch.mul, optim.sgd(1.0)), 3)
        >>> step(step.init(torch.zeros(())), torch.tensor(2.0))[0].params
        tensor(-6.)
    """
    check_count("n", n)
    return Repeat(step, int(n))


@attrs.frozen
class Repeat(Step):
    inner: Step
    n: int
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules("repeat", Level.UPDATE)
    _traits = Traits(composite=True)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        before, reports = state.counters, []
        for _ in range(self.n):
            state, values = run_inner(self.inner, self.inside, state, batch)
            reports.append(values)
        skips = count_metric(state.counters.skipped - before.skipped)
        return state._report({**merge_updates(reports), "skipped_repeats": skips})


def every(step: Step, n: int) -> Step:
    """Run a step on every n-th call. The other calls are neither applied nor skipped.

    It equals `if call % n == 0:` around the step. Under `vmap` or your own `torch.compile`, the
    step is computed on each call and its result is used on every n-th.

    Otherwise it decides on the host, without waiting for the device. A compiled step has one graph
    for each combination of parts that are due.

    Args:
        step: The step, which is usually a part of a `sequence`.
        n: It runs on calls `n`, `2 * n` and so on.

    Examples:
        >>> step = sf.every(sf.make_step(torch.mul, optim.sgd(1.0)), 2)
        >>> state, _ = step(step.init(torch.zeros(())), torch.tensor(5.0))
        >>> state.params, step(state, torch.tensor(3.0))[0].params
        (tensor(0.), tensor(-3.))
    """
    check_count("n", n)
    return Every(step, int(n))


@attrs.frozen
class Every(Step):
    inner: Step
    n: int
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules(
        "every",
        Level.UPDATE,
        once="a state has one count for it.\nUse one, with the product of the two counts.",
    )
    _traits = Traits(composite=True, counts_calls=True)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        branch = functools.partial(self._branched, state, batch)
        select = functools.partial(self._selected, state, batch)
        calls, (new, metrics) = executor_of(state).every(state._slot(CALLS), self.n, branch, select)
        return new._with_slot(CALLS, calls), metrics

    def init_slots(self, state: TrainState) -> TrainState:
        calls = torch.zeros_like(state.counters.steps)
        executor_of(state).start_count(calls)
        return state._with_slot(CALLS, calls)

    def _branched(self, state: TrainState, batch: Batch, due: bool) -> tuple[TrainState, Metrics]:
        return self.inner(state, batch) if due else self._idle(state)

    def _idle(self, state: TrainState) -> tuple[TrainState, Metrics]:
        if not state._scope.donate:  # Two states that shared them could not be donated apart.
            state = own_copy(state)
        steps = state.counters.steps
        metrics = {"weight": torch.zeros_like(steps), "finite": steps >= 0}
        metrics.update(applied=steps < 0, skipped=steps < 0)
        if not self.inside.has_parts:
            for name in ("loss", "grad_norm"):
                metrics[name] = torch.zeros_like(steps, dtype=torch.float32)
        counters = state.counters._replace(steps=steps + 1)
        return state._evolve(counters=counters, rng=prng.advance(state.rng))._report(metrics)

    def _selected(self, state: TrainState, batch: Batch, due: Tensor) -> tuple[TrainState, Metrics]:
        new, values = run_inner(self.inner, self.inside, state, batch)
        idle = state._evolve(counters=state.counters._replace(steps=state.counters.steps + 1))
        trees = ops.select_copy(due, new._device_trees(), idle._device_trees())
        return new._evolve(**trees)._report(only_if_run(due, values))


def scan(step: Step) -> Step:
    """Run many steps in one call, on a batch whose tensors have a leading axis of steps.

    It equals the Python loop over that axis, and its metrics are stacked. A `Shared` value has no
    such axis. The time to compile does not grow with the length.

    Where the step is one graph on the CPU, the loop runs almost no Python. From 32 rows, a tiny
    step is also compiled four rows at a time, if that gives the same bits. Ctrl-C waits for the
    whole call if the state is donated.

    Args:
        step: The step for one row. Only `compile` may go around the result.

    Raises:
        BatchError: From a call, if the tensors differ in the length of that axis.

    Examples:
        >>> step = sf.scan(sf.make_step(lambda w, x: (w * x).mean(), optim.sgd(1.0)))
        >>> two_batches = torch.tensor([[1.0, 3.0], [4.0, 4.0]])
        >>> state, metrics = step(step.init(torch.zeros(())), two_batches)
        >>> state.params, metrics["grad_norm"]
        (tensor(-6.), tensor([2., 4.]))
    """
    return Scan(step)


@attrs.frozen
class Scan(Step):
    inner: Step
    inside: Traits = attrs.field(init=False, default=TRAITS_INSIDE)

    _rules = Rules(
        "scan",
        Level.LOOP,
        refusal="{outer}() works on one step at a time.\nMove it inside: scan({outer}(...)).",
        once="would need two axes of steps.\nFlatten them into one.",
    )
    _traits = Traits(composite=True, loops=True)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        in_python = functools.partial(self._in_python, state, batch)
        if self.inside.ranks() or not count_steps(batch):
            return in_python()
        return executor_of(state).loop(self.inner, state, row_of(batch, 0), batch, in_python)

    def _in_python(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # A backend takes one step at a time, so that what it compiles does not grow with the loop.
        step, reports = functools.partial(executor_of(state).call, self.inner), []
        for own in self._batches(batch):
            state, values = run_inner(step, self.inside, state, own)
            reports.append(values)
        return state._report(stack_steps(reports))

    def _batches(self, batch: Batch) -> list[Batch]:
        """At least one, and as many as any other rank has. Those that are lacking are empty."""
        if (ranks := self.inside.ranks()) is None:
            return unstack_batch(batch) or [None]
        with ranks.reporting_failure():
            batches = unstack_batch(batch)
        length = max(1, *ranks.gather(len(batches), Purpose.SCAN))
        return batches + [None] * (length - len(batches))


def unstack_batch(batch: Batch) -> list[Batch]:
    """The batch of each step."""
    return [row_of(batch, index) for index in range(count_steps(batch))]


def count_steps(batch: Batch) -> int:
    length, first = None, ""
    for path, leaf in pytree.walk(batch):
        name = pytree.describe("batch", path)
        if isinstance(leaf, Shared) or not (isinstance(leaf, np.ndarray) or batch_tensors(leaf)):
            continue
        if not isinstance(leaf, Tensor | np.ndarray) or not leaf.ndim:
            raise BatchError(
                f"{name} is {pytree.summary(leaf)}, but under scan() it needs a leading axis of "
                "steps. Mark what all steps share as Shared(value)."
            )
        if length is None:
            length, first = len(leaf), name
        elif len(leaf) != length:
            raise BatchError(
                f"{name} has {len(leaf)} steps, but {first} has {length}. Under scan() each tensor "
                "has a leading axis of steps; mark what all steps share as Shared(value)."
            )
    if length is None and batch is not None:
        raise BatchError("The batch holds no tensor with a leading axis of steps for scan().")
    return length or 0


def row_of(batch: Batch, index: int) -> Batch:
    return pytree.map_leaves(
        lambda x: x[index] if isinstance(x, (Tensor, np.ndarray)) else x, batch
    )


def each_step(step: Step, state: TrainState, metrics: Metrics) -> list[Reported]:
    """The metrics of each step that one call has made, with their rules."""
    reported = state._recall(metrics)
    return unstack_steps(fetched([reported])[0]) if find(step, Scan) is not None else [reported]
