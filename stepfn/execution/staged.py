"""The trial of compiled graphs against the same work uncompiled.

Only a graph itself knows that it is new. So one that is due for a trial raises before it computes
anything, and whoever has asked for the work makes the trial, and then asks again.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from stepfn.compat import torch_private
from stepfn.core.stage_runner import StageKind, StageRunner
from stepfn.core.state import TrainState
from stepfn.metrics.rules import Metrics
from stepfn.tensors import ops
from stepfn.trial.compare import Attempt, Verdict, compare, is_running, is_suspended
from stepfn.trial.sandbox import Sandbox
from stepfn.trial.shortcut import Schedule, Shortcut
from stepfn.trial.summary import Summary

T = TypeVar("T")
Probe = Callable[[TrainState, Attempt], Summary]

LATER = 16  # steps after a graph's first trial, when a warm-up or LoRA has left its start
LARGE_BYTES = 2**24  # of parameters, above which a trial makes no copy of a state


class _Untried(BaseException):
    """Not an `Exception`, which the loss might catch."""


class _Work(NamedTuple):
    shortcut: Shortcut
    step: int
    graphs: set[Schedule] | None  # that have asked for a trial, unless the work cannot be repeated

    def is_due(self, schedule: Schedule) -> bool:
        """Not in a backward pass, when gradients may have left already."""
        return schedule.is_due(self.step) and torch_private.backward_pass_id() == -1


_work: ContextVar[_Work | None] = ContextVar("work", default=None)


def tried_first(graph: Callable[..., T]) -> Callable[..., T]:
    """For a backend, around a graph that is all of a stage."""
    schedule = Schedule([LATER])

    def run(*args: Any, **kwargs: Any) -> T:
        if (work := _work.get()) and work.graphs is not None and work.is_due(schedule):
            work.graphs.add(schedule)
            if not is_running():
                raise _Untried
        return graph(*args, **kwargs)

    return run


def passes_trial(schedule: Schedule, trial: Callable[[], Verdict]) -> bool:
    """For a backend, whether to use a graph that it tries by itself."""
    if (work := _work.get()) is None or is_running():
        return True
    if work.shortcut.refusal is None and work.is_due(schedule):
        schedule.note(work.step, verdict := trial())
        if verdict.differing:
            work.shortcut.refuse(mismatch(work.shortcut.name, verdict))
    return work.shortcut.refusal is None


def verified(
    kind: StageKind,
    key: Hashable,
    state: TrainState,
    work: Callable[[TrainState], T],
    probe: Probe | None,
    sandbox: Callable[[], Sandbox] | None = None,
) -> T:
    """`work(state)`, with the state's runner only if its graphs are right.

    `probe` does the same work, but changes nothing. `key` tells apart the work of one kind.
    """
    runner = state._scope.runner
    if runner.shortcuts is None or not ops.is_concrete(state.counters.steps):
        return work(state)
    if (shortcut := runner.shortcuts.get((kind, key))) is None:
        shortcut = runner.shortcuts[kind, key] = Shortcut(kind.value, runner.on_mismatch)
    if (ranks := state._scope.position.ranks) is not None and shortcut not in ranks.shortcuts:
        ranks.shortcuts.append(shortcut)
    if shortcut.refusal is None:
        if runner.records_kernels or is_suspended():
            return work(state)
        graphs, step = set[Schedule](), state._rng_offset()
        token = _work.set(_Work(shortcut, step, graphs if probe else None))
        try:
            with suppress(_Untried):
                return work(state)
            assert probe is not None
            verdict = against_uncompiled(state, probe, probe, sandbox and sandbox())
        finally:
            _work.reset(token)
        for schedule in graphs:
            schedule.note(step, verdict)
        if not verdict.differing:
            return work(state)
        shortcut.refuse(mismatch(kind.value, verdict))
    runner.on_mismatch(shortcut.refusal or "")
    runner.on_host_work(f"{kind.value.lower()} runs uncompiled")
    return work(state._within(runner=StageRunner()))


def against_uncompiled(
    state: TrainState, plain: Probe, compiled: Probe, given: Sandbox | None = None
) -> Verdict:
    sandbox = given or sandbox_for(state)

    def uncompiled(attempt: Attempt) -> Summary:
        with sandbox.watching():
            return plain(state._within(runner=StageRunner()), attempt)

    return compare(uncompiled, lambda attempt: compiled(state, attempt), sandbox, state.device)


def sandbox_for(state: TrainState, quantile: float | None = None) -> Sandbox:
    return Sandbox(quantile, state._skeleton.layout.shard_spec is not None or gathers(state))


def gathers(state: TrainState) -> bool:
    """Whether a pass gets its parameters from other ranks, which serve only during the call."""
    return hasattr(state._scope.backprop, "gatherer")


def mismatch(what: str, verdict: Verdict) -> str:
    found = f"{what} gives another result compiled than uncompiled: {verdict}"
    if "the weight" in verdict.differing:
        return f"{found}. If a bare loss takes its cross-entropy in a checkpoint, return a Loss"
    return found


def step_summary(old: TrainState, new: TrainState, metrics: Metrics) -> Summary:
    summary, before = Summary(), old._device_trees()
    for field, tree in new._device_trees().items():
        summary.add_tree(f"state.{field}", tree, before[field])
    summary.add_tree("metrics", metrics)
    flags = [x for name, x in metrics.items() if name.rpartition("/")[2] == "finite"]
    summary.void = not all(flag.all() for flag in flags)
    return summary.judge("state.params")


def varied(state: TrainState, attempt: Attempt) -> TrainState:
    """The state for one run of a trial."""
    rng = state.rng + torch.tensor([attempt.seed, 0], device="cpu")
    return state._evolve(params=attempt.nudged(state._params), rng=rng)
