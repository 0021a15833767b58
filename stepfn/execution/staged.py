"""The executor that compiles stages, and the trial of its graphs against the same work uncompiled.

Only a graph itself knows that it is new. So one that is due for a trial raises before it computes
anything, and whoever has asked for the work makes the trial, and then asks again.
"""

import functools
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.core import Batch, Grads, timing
from stepfn.core.batch import batch_shapes, batch_tensors
from stepfn.core.layer import Layer, rules_of, stack_traits
from stepfn.core.seeding import borrow_generators
from stepfn.core.state import TrainState
from stepfn.execution.denominator import note_between_pieces
from stepfn.execution.executor import STREAMED_BYTES, Executor, Work, add_all, executor_of
from stepfn.execution.forward import LossInputs, forward
from stepfn.execution.functional import Mapped, mapped
from stepfn.execution.passes import Pass, PassResult, Send, by_autograd, forward_and_backward, fused
from stepfn.execution.stage import Key, Stage, StageKind
from stepfn.execution.update import Trained, Update, boxed, update
from stepfn.metrics.rules import Metrics
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout
from stepfn.tensors.pytree import Tree
from stepfn.trial.compare import (
    Attempt,
    Schedule,
    Shortcut,
    Verdict,
    compare,
    is_running,
    is_suspended,
)
from stepfn.trial.sandbox import Sandbox
from stepfn.trial.summary import GRADIENT, Name, Summary, named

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


class Staged(Executor):
    """A backend supplies `run`, and may supply `fuse`."""

    # What has been found of its graphs, unless they are not to be tried.
    shortcuts: dict[Hashable, Shortcut] | None = None

    def run(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object = (),
        bucket_bytes: int = 0,
    ) -> T:
        """Return `work(stage)`, with a faster function in place of `stage` if there is one.

        `shapes` are those of the inputs that may vary, and `bucket_bytes` is as in `Pass`. `work`
        may be run again if the faster function fails.
        """
        raise NotImplementedError

    def fuse(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object,
        otherwise: Callable[[], T],
    ) -> T:
        """Like `run`, for a stage that calls autograd and is valid only as one whole graph."""
        return otherwise()

    def on_mismatch(self, problem: str) -> None:
        """Hear that a graph is left out as wrong. `compile` puts its log here."""

    def stage(self, stage: Stage, key: Key, *args: Any, shapes: object = ()) -> Any:
        return self.run(stage, key, lambda compiled: compiled(*args), shapes)

    def _watching(self, inputs: LossInputs, was_explicit: bool) -> LossInputs:
        return inputs  # It is compiled away.

    def streams(self, state: TrainState) -> bool:
        return False  # A graph gives all its gradients at once.

    def overlaps(self, buckets: int) -> bool:
        """One bucket leaves at the end anyway, and a loss is compiled best in one piece."""
        return buckets > 1

    def fusing(self, defer: Callable[..., Any], refuse: Callable[[str], None]) -> Any:
        return defer(note_between_pieces)

    def blocks(self, run: Callable[[TrainState, bool], T], key: Key, state: TrainState) -> T:
        return self._verified(StageKind.BLOCK, key, state, lambda x: run(x, self._has(x)), None)

    def run_pass(self, one: Pass) -> PassResult:
        def work(given: TrainState, send: Send | None = one.send) -> PassResult:
            own = one._replace(state=given, send=send)
            return self._compiled_pass(own) if self._has(given) else by_autograd(own)

        def probe(given: TrainState, attempt: Attempt) -> Summary:
            summary = Summary(layout := given._skeleton.layout)
            is_large = layout.bytes >= STREAMED_BYTES and not layout.shard_spec
            streams = one.send is not None or (is_large and not self._has(given))
            result = work(varied(given, attempt), summary.take if streams else None)
            return _pass_summary(summary, result, given)

        return self._verified(
            StageKind.LOSS, (one.owner, one.state.training), one.state, work, probe
        )

    def _compiled_pass(self, one: Pass) -> PassResult:
        skeleton, training = one.state._skeleton, one.state.training
        key, shapes = (one.owner, skeleton, training), batch_shapes(one.inputs.batch)

        def in_two() -> PassResult:
            return self.run(
                forward, key, functools.partial(by_autograd, one), shapes, one.bucket_bytes
            )

        if training and skeleton.is_traceable() and not (one.send or one.partial or timing.timed()):
            return self.fuse(
                forward_and_backward, key, functools.partial(fused, one), shapes, otherwise=in_two
            )
        return in_two()

    def add(self, sums: FlatTree | None, grads: Grads, state: TrainState) -> FlatTree:
        """Off the host it is a select for each element, which is worth compiling."""
        if sums is None or ops.known(grads._factor) is not None:
            return super().add(sums, grads, state)

        def work(given: TrainState, target: FlatTree = sums) -> FlatTree:
            executor_of(given).stage(
                add_all, (sums.layout,), target, grads._raw, boxed(grads._factor)
            )
            return target

        def probe(given: TrainState, attempt: Attempt) -> Summary:
            summary = Summary()
            summary.add_tree("the sum of gradients", work(given, ops.clone(sums)))
            return summary.of_all_ranks(sums.layout, sums.device)

        return self._verified(StageKind.UPDATE, add_all, state, work, probe)

    def _update(self, owner: object, job: Update, state: TrainState) -> tuple[Trained, Metrics]:
        layout, plain = job.old.params.layout, super()._update
        if (reason := job.optimizer.facts.host_work) is not None:
            self.on_host(reason)
            return plain(owner, job, state)

        def work(given: TrainState, job: Update = job) -> Any:
            if self._has(given):
                return self.stage(update, (owner, layout), job)
            return plain(owner, job, given)

        def probe(given: TrainState, attempt: Attempt) -> Summary:
            return _tried_update(functools.partial(work, given), job, attempt)

        def sandbox() -> Sandbox:
            sharded = bool(layout.shard_spec) or gathers(state)
            return Sandbox(sharded=sharded, saves=bool(job.optimizer.user_code()))

        result: tuple[Trained, Metrics] = self._verified(
            StageKind.UPDATE, owner, state, work, probe, sandbox
        )
        return result

    def _mapped(self, owner: Layer[Any], function: Mapped, state: TrainState, batch: Batch) -> Tree:
        key, shapes = (owner, state._skeleton, state.training), batch_shapes(batch)

        def work(given: TrainState) -> Tree:
            def seeded(stage: Stage) -> Tree:
                with borrow_generators(given):
                    return stage(function, given, batch)

            return self.run(mapped, key, seeded, shapes) if self._has(given) else seeded(mapped)

        def probe(given: TrainState, attempt: Attempt) -> Summary:
            given = varied(given, attempt)
            summary, result = Summary(), work(given)
            # The fields of a new state are judged by their changes.
            summary.add_tree(f"{rules_of(owner).name}()", result, (given._device_trees(),))
            return summary

        if stack_traits(owner).ranks() is not None:  # They compare notes in Python.
            return super()._mapped(owner, function, state, batch)
        with torch.no_grad():
            return self._verified(StageKind.MAPPED, owner, state, work, probe)

    def forward(
        self, owner: object, stage: Stage, work: Work[T], state: TrainState, batch: Batch
    ) -> T:
        def run(given: TrainState) -> T:
            if not self._has(given):
                return work(given, stage)
            key = owner, given._skeleton
            return self.run(stage, key, functools.partial(work, given), batch_shapes(batch))

        def probe(given: TrainState, attempt: Attempt) -> Summary:
            summary = Summary()
            summary.add_tree("results", batch_tensors(run(varied(given, attempt))))
            return summary.judge("results", any_zero=False)

        return self._verified(StageKind.FORWARD, owner, state._within(executor=self), run, probe)

    def _has(self, state: TrainState) -> bool:
        """Whether this is the compiled side of a trial, or no trial at all."""
        return state._scope.executor is self

    def _verified(
        self,
        kind: StageKind,
        key: Hashable,
        state: TrainState,
        work: Callable[[TrainState], T],
        probe: Probe | None,
        sandbox: Callable[[], Sandbox] | None = None,
    ) -> T:
        """`work(state)`, with this executor in its scope only if the graphs are right.

        `probe` does the same work, but changes nothing. `key` tells apart the work of one kind.
        """
        if self.shortcuts is None:
            return work(state)
        if (shortcut := self.shortcuts.get((kind, key))) is None:
            shortcut = self.shortcuts[kind, key] = Shortcut(kind.value, self.on_mismatch)
        if (ranks := state._scope.position.ranks) is not None and shortcut not in ranks.shortcuts:
            ranks.shortcuts.append(shortcut)
        if shortcut.refusal is None:
            if self.records_kernels or is_suspended():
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
        self.on_mismatch(shortcut.refusal or "")
        self.on_host(f"{kind.value.lower()} runs uncompiled")
        return work(state._within(executor=None))


def against_uncompiled(
    state: TrainState, plain: Probe, compiled: Probe, given: Sandbox | None = None
) -> Verdict:
    sandbox = given or sandbox_for(state)

    def uncompiled(attempt: Attempt) -> Summary:
        with sandbox.watching():
            return plain(state._within(executor=None), attempt)

    return compare(uncompiled, lambda attempt: compiled(state, attempt), sandbox, state.device)


def sandbox_for(state: TrainState, quantile: float | None = None) -> Sandbox:
    return Sandbox(quantile, state._skeleton.layout.shard_spec is not None or gathers(state))


def gathers(state: TrainState) -> bool:
    """Whether a pass gets its parameters from other ranks, which serve only during the call."""
    return hasattr(state._scope.backprop, "gatherer")


def mismatch(what: str, verdict: Verdict) -> str:
    found = f"{what} gives different results compiled and uncompiled: {verdict}"
    if "the weight" in verdict.differing:
        return f"{found}. If a scalar loss takes its cross-entropy in a checkpoint, return a Loss"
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


def _pass_summary(summary: Summary, result: PassResult, state: TrainState) -> Summary:
    """Gradients that went to the summary as they were made are in it already."""
    outputs, weight = result.outputs, result.outputs.weight.item()
    summary.add_gradient(result.gradients, result.used, outputs.factor)
    summary.add_number("the loss", outputs.total.item() / (weight or 1), rounding=1)
    summary.add_number("the weight", weight)
    summary.add_tree("metrics", {name: x.value for name, x in outputs.metrics.items()})
    summary.add_tree("state.buffers", result.buffers, state.buffers)
    summary.add_tree("state.carry", outputs.carry)
    summary.void = not weight
    summary.of_all_ranks(state._skeleton.layout, state.device)
    return summary.judge(GRADIENT).judge("the loss", any_zero=False)


def _tried_update(
    run: Callable[[Update], tuple[Trained, Metrics]], job: Update, attempt: Attempt
) -> Summary:
    """One that leaves the state as it was, even if it is in place.

    A large state is not copied for that. Only some of its parameters count as used, and only their
    rows are saved and put back. A user's optimizer may not leave the unused ones alone.
    """
    summed, old, samples = job.summed, job.old, not job.optimizer.user_code()
    layout, device = old.params.layout, old.params.device
    chosen = _sample(layout) if samples else set(layout.names)

    def flags(own: Layout) -> FlatTree:
        return own.flags(tuple(name in chosen for name in own.names), device, "trial")

    def alias(leaf: Any) -> Any:  # with a version of its own, which tells if a donation has begun
        return ops.map(lambda x: x.data, leaf) if isinstance(leaf, FlatTree) else leaf

    given: Trained = pytree.map_leaves(alias, old)
    saved = [
        (buffer, rows[:, 0], buffer[rows[:, 0]])
        for tree in pytree.leaves(given)
        if isinstance(tree, FlatTree)
        for buffer, rows in zip(tree.buffers, flags(tree.layout).buffers, strict=True)
    ]
    used = ops.map(Tensor.logical_and, summed.used, flags(layout))
    left_out = {f"[{name!r}]" for name in layout.names if name not in chosen}
    try:
        own = summed._replace(raw=attempt.nudged(summed.raw), used=used, owned=False)
        new, metrics = run(job._replace(summed=own, old=given))
        after = {n: x.clone() for n, x in _named(new) if n[1] not in left_out}
    finally:
        for buffer, rows, values in saved:
            buffer[rows] = values
    summary = Summary()
    summary.add_changes(after, dict(_named(old)))
    summary.add_tree("metrics", metrics)
    summary.void = not metrics["finite"]
    return summary.of_all_ranks(layout, device).judge("state.params", any_zero=False)


def _named(state: Trained) -> list[tuple[Name, Tensor]]:
    return [x for field, tree in state._asdict().items() for x in named(f"state.{field}", tree)]


def _sample(layout: Layout) -> set[str]:
    """All parameters of a small model. Of a large one, those that fit, and at least one."""
    sizes = dict(zip(layout.names, (x.nbytes for x in pytree.leaves(layout.like)), strict=True))
    room = LARGE_BYTES if layout.bytes <= LARGE_BYTES else max(2**20, layout.bytes // 32)
    chosen = {min(sizes, key=sizes.__getitem__)}
    for name, size in sizes.items():
        if size <= room:
            chosen.add(name)
            room -= size
    return chosen
