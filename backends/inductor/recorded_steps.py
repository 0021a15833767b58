"""Which calls on the CPU run as one graph, and why the others run in stages."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from stepfn import Step, TrainState, make_step
from stepfn._backend_api import (
    Batch,
    Cache,
    CannotCompile,
    CompileLog,
    Rehearsal,
    Result,
    allow_interrupt,
    hold_interrupts,
    is_top_level,
    mismatch,
    pytree,
    rehearsal_for,
    sgd,
    stack_traits,
    why_in_stages,
)

from ..recording.flat_step import Plan, next_packed, result_of, returned, try_recording
from ..recording.signature import PackedState, describe_batch, pack
from . import dynamo
from .capture import Arguments
from .lowering import Compiler
from .recording import Recorded, WholeStep

_MOST_SHAPES = 2  # the usual batch, and a short last one
_MOST_RECORDINGS = 6
_MOST_MODELS = 16


class Bound(NamedTuple):
    """A recording, for one of the equal models that share it."""

    recording: Recorded
    plan: Plan
    scope: Arguments
    rehearsal: Rehearsal


class _Mismatch(CannotCompile):
    """A recording has failed its trial."""


class RecordedSteps:
    def __init__(self, compiler: Compiler, log: CompileLog) -> None:
        self.compiler, self._log = compiler, log
        self._recordings: list[tuple[Hashable, Recorded]] = []  # with what they need of a state
        self._bound = Cache[list[Bound]](_MOST_MODELS)  # by form and donation
        self._shapes: set[Hashable] = set()
        self._refused = False

    def __bool__(self) -> bool:
        return bool(self._recordings)

    def replay(self, state: TrainState, batch: Batch, donate: bool) -> Result | None:
        packed = state._packed
        if type(packed) is PackedState and is_top_level(state):
            for bound in self._bound.get((packed.form, donate), ()):
                if bound.recording.whole.holds(scope := {**bound.scope, "batch": batch}):
                    is_due = bound.recording.schedule.is_due(state._rng_offset())
                    if is_due or bound.rehearsal.is_due(state, batch):
                        return None
                    return _run(bound, state, packed, scope)
        return None

    def call(self, step: Step, state: TrainState, batch: Batch) -> Result:
        def recorded() -> Result | None:
            bound, packed = self._tried(step, state, batch)
            hold_interrupts()
            return _run(bound, state, packed, {**bound.scope, "batch": batch})

        def uncompiled() -> Result:
            return step(state._within(executor=None), batch)

        return self._either(recorded, lambda: step(state, batch), uncompiled)

    def loop(
        self,
        step: Step,
        state: TrainState,
        first: Batch,
        batches: Batch,
        otherwise: Callable[[], Result],
    ) -> Result:
        def recorded() -> Result | None:
            given = state._within(donate=not stack_traits(step).evaluates)  # on a copy of its own
            (recording, plan, scope, _), packed = self._tried(step, given, first)
            outside = recording.whole.outside({**scope, "batch": first})
            return run_rows(recording, plan, state, packed, each_row(outside, first, batches))

        return self._either(recorded, otherwise, otherwise)

    def _either(
        self,
        recorded: Callable[[], Result | None],
        staged: Callable[[], Result],
        after_mismatch: Callable[[], Result],
    ) -> Result:
        if self._refused:
            return staged()
        reason, for_good = None, False
        try:
            if (result := recorded()) is not None:
                return result
        except _Mismatch as error:
            self._log.mismatch(str(error))  # which raises for a named backend, in every call
            self._refused, self._recordings = True, []
            self._bound.clear()
            return after_mismatch()
        except CannotCompile as error:
            reason, for_good = str(error), error.permanent
        self._refused = True
        try:
            result = staged()  # which raises, if the fault was this call's own
        finally:
            self._refused = False
        self._refused = for_good
        if reason is not None:
            calls = "The step runs" if for_good else "Some calls run"
            self._log.note("staged", f"{calls} in stages, as {reason}")
        return result

    def _tried(self, step: Step, state: TrainState, batch: Batch) -> tuple[Bound, PackedState]:
        """`_find`, and the trials that are due."""
        packed = pack(state)
        bound = self._find(step, state, packed, batch)
        bound.rehearsal.run_if_due(step, state, batch)
        schedule, scope = bound.recording.schedule, {**bound.scope, "batch": batch}
        if state._scope.executor.shortcuts is None:
            schedule.wait = math.inf
        elif schedule.is_due(state._rng_offset()):
            replay = functools.partial(_run, bound, scope=scope)
            verdict = try_recording(step, state, batch, replay)
            if verdict.differing:
                raise _Mismatch(mismatch("The step", verdict))
            schedule.note(state._rng_offset(), verdict)
        return bound, packed

    def _find(self, step: Step, state: TrainState, packed: PackedState, batch: Batch) -> Bound:
        """A recording that is right for this call. It is made if need be."""
        form, donate, change = packed.form, state._scope.donate, None
        for bound in self._bound.get((form, donate), ()):
            if bound.recording.whole.holds({**bound.scope, "batch": batch}):
                return bound
        for recording in [own for key, own in self._recordings if key == (form.key, donate)]:
            change = recording.whole.change({**recording.whole.scope(form), "batch": batch})
            if change is None:
                break
        else:
            recording = self._record(step, state, packed, batch, change)
        plan = recording.plan._replace(form=recording.plan.form.for_model(form.skeleton))
        bound = Bound(recording, plan, recording.whole.scope(form), rehearsal_for(step, state))
        self._bound.use((form, donate), list).append(bound)
        return bound

    def _record(
        self,
        step: Step,
        state: TrainState,
        packed: PackedState,
        batch: Batch,
        change: str | None,
    ) -> Recorded:
        if reason := why_in_stages(step):
            raise CannotCompile(reason)
        shapes = describe_batch(batch, packed.device, [])
        if shapes not in self._shapes and len(self._shapes) == _MOST_SHAPES:
            raise CannotCompile(
                "the batches have more than two forms: shapes, strides or Python values",
                permanent=False,
            )
        if len(self._recordings) == _MOST_RECORDINGS:
            raise CannotCompile(f"it has been compiled {_MOST_RECORDINGS} times", permanent=False)
        try:
            recording = Recorded(self.compiler, step, state, packed, batch)
        except Exception as error:
            if (fault := _fault_of_torch(error)) is not None:
                self._log.warn_once(
                    f"torch {torch.__version__} is not as stepfn expects ({fault}), so the step "
                    "runs in stages, which makes a small one several times slower."
                )
            raise CannotCompile(dynamo.why_not_traced(error)) from error
        if self._recordings:
            cause = change or "the state has another form"
            cause = cause if shapes in self._shapes else "the shapes of its inputs are new"
            self._log.note("recompilation", f"The step was compiled again: {cause}")
        else:
            self._log.note("graph", "The step was compiled as one graph")
        self._shapes.add(shapes)
        self._recordings.append(((packed.form.key, state._scope.donate), recording))
        return recording


def _fault_of_torch(error: Exception) -> str | None:
    """Most steps that cannot be one graph have a reason of their own, and get no warning."""
    if isinstance(error, AttributeError | ImportError | TypeError) or dynamo.is_crash(error):
        return dynamo.first_line_and_place(error)
    # Under a mode, such as a default device, no step is traced.
    return None if torch.overrides.has_torch_function((torch.empty(0),)) else _why_none_is_traced()


@functools.cache
def _why_none_is_traced() -> str | None:
    """Trace a step in which there is nothing to refuse."""
    step = make_step(lambda model, x: model(x).mean(), sgd())
    with torch.random.fork_rng(devices=[]):
        state, batch = step.init(torch.nn.Linear(1, 1, bias=False)), torch.ones(1, 1)
    try:
        WholeStep(step, state._within(donate=True), batch)
    except Exception as error:
        return dynamo.why_not_traced(error)
    return None


def _run(bound: Bound, state: TrainState, packed: PackedState, scope: Arguments) -> Result | None:
    recording, plan, *_ = bound
    try:
        found = recording.run(packed, recording.whole.outside(scope))
        return None if found is None else result_of(plan, state, packed, found)
    except RuntimeError:  # A kernel's own comes before any write.
        raise
    except BaseException:
        if plan.written:
            increment_version(packed.trained())
            state._trained.spend(packed.trained())
        raise


def each_row(outside: Sequence[Tensor], first: Batch, batches: Batch) -> Iterable[Sequence[Tensor]]:
    """For each row, what the graph reads beside the state, given what it reads for the first."""
    stacked = dict(zip(map(id, pytree.tensors(first)), pytree.tensors(batches), strict=True))
    length = len(next(iter(stacked.values())))
    return zip(
        *[
            stacked[id(x)].unbind() if id(x) in stacked else itertools.repeat(x, length)
            for x in outside
        ],
        strict=True,
    )


def run_rows(
    recording: Recorded,
    plan: Plan,
    state: TrainState,
    packed: PackedState,
    rows: Iterable[Sequence[Tensor]],
) -> Result | None:
    """`None` if a check has failed. The state is never written over, so an error loses nothing."""
    if plan.form is not packed.form or any(rule == "Concat" for rule, *_ in plan.rules.values()):
        raise CannotCompile("its state or its metrics change their form", permanent=False)
    copies = [] if plan.keeps_trained else [buffer.clone() for buffer in packed.trained()]
    packed = packed._replace(tensors=[*copies, *packed.tensors[len(copies) :]])
    wanted = {*plan.metrics.values(), *[share for _, share, _ in plan.rules.values()]}
    columns: dict[int, list[Tensor]] = {index: [] for index in wanted}
    for outside in rows:
        allow_interrupt()
        if (found := recording.run(packed, outside)) is None:
            return None
        packed = next_packed(plan, packed, found)
        for index, column in columns.items():
            column.append(found[index])
    stacked = {index: torch.stack(column) for index, column in columns.items()}
    return returned(plan, state, packed, stacked)
