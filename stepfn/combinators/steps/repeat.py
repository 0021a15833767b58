"""`repeat` and `every`: a step that runs more often than once a call, or less."""

import functools

import attrs
import torch
from torch import Tensor

from stepfn.combinators.steps.composite import run_inner
from stepfn.core import Batch, Level, Metrics, Rules, Step, TrainState, Traits
from stepfn.core.layer import TRAITS_INSIDE
from stepfn.core.slots import CALLS
from stepfn.errors import check_count
from stepfn.execution.executor import executor_of
from stepfn.metrics.rules import count_metric
from stepfn.metrics.steps import merge_updates, only_if_run
from stepfn.tensors import ops, prng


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

    It equals `if call % n == 0:` around the step. Under `vmap`, a CUDA graph or your own
    `torch.compile`, the step is computed on each call and its result is used on every n-th.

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

    _rules = Rules("every", Level.UPDATE, once="a state has one count for it.\nMultiply the two.")
    _traits = Traits(composite=True, decides=True)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        def branch(due: bool) -> tuple[TrainState, Metrics]:
            return self.inner(state, batch) if due else self._idle(state)

        select = functools.partial(self._selected, state, batch)
        calls, (new, metrics) = executor_of(state).every(state._slot(CALLS), self.n, branch, select)
        return new._with_slot(CALLS, calls), metrics

    def init_slots(self, state: TrainState) -> TrainState:
        calls = torch.zeros_like(state.counters.steps)
        executor_of(state).start_count(calls)
        return state._with_slot(CALLS, calls)

    def _idle(self, state: TrainState) -> tuple[TrainState, Metrics]:
        if not state._scope.donate:  # Two states that shared them could not be donated apart.
            params, opt_state = ops.clone((state._params, state._opt_state))
            state = state._evolve(params=params, opt_state=opt_state)
        steps = state.counters.steps
        metrics = {"weight": torch.zeros_like(steps), "finite": steps >= 0}
        metrics.update(applied=steps < 0, skipped=steps < 0)
        if not self.inside.has_parts:
            metrics.update(
                {n: torch.zeros_like(steps, dtype=torch.float32) for n in ("loss", "grad_norm")}
            )
        counters = state.counters._replace(steps=steps + 1)
        return state._evolve(counters=counters, rng=prng.advance(state.rng))._report(metrics)

    def _selected(self, state: TrainState, batch: Batch, due: Tensor) -> tuple[TrainState, Metrics]:
        new, values = run_inner(self.inner, self.inside, state, batch)
        idle = state._evolve(counters=state.counters._replace(steps=state.counters.steps + 1))
        trees = ops.select_copy(due, new._device_trees(), idle._device_trees())
        return new._evolve(**trees)._report(only_if_run(due, values))
