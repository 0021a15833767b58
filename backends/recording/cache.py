"""The recordings of one step: which of them serves a call, and when another is made."""

import functools
import gc
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from stepfn import Step, TrainState, make_step
from stepfn._backend_api import (
    Batch,
    Cache,
    CannotCompile,
    CompileLog,
    Outline,
    Rehearsal,
    Result,
    is_top_level,
    reads_any_slot,
    rehearsal_for,
    sgd,
)

from ..tracing import dynamo
from ..tracing.capture import Arguments
from .flat_step import FlatStep, Program
from .signature import PackedState, batch_form, pack
from .trace import Check, Trace, Way

_MOST_TRACES = 32
_MOST_ALIKE = 6  # traces for one form of batch and one phase, which Python values tell apart
_MOST_MODELS = 16


class Bound(NamedTuple):
    """A trace, for one of the equal models that share it."""

    trace: Trace
    scope: Arguments
    rehearsal: Rehearsal


@attrs.define
class _Entry:
    trace: Trace
    key: Hashable  # what it needs of a state
    shapes: Hashable  # of its batch
    last_used: int


class KeepsChanging(CannotCompile):
    """Python values have had the step traced as often as is worth it."""


class Recordings:
    """A device says how to trace, and which memory a program is tied to."""

    def __init__(self, way: Way, log: CompileLog) -> None:
        self._way, self._log = way, log
        self._entries: dict[Trace, _Entry] = {}
        self._bound = Cache[list[Bound]](_MOST_MODELS)  # by form and donation
        self.calls = 0

    def __iter__(self) -> Iterator[Trace]:
        return iter(self._entries)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def clear(self) -> None:
        for trace in [*self]:
            self._drop(trace)

    def _drop(self, trace: Trace) -> None:
        trace.programs.clear()  # A cycle or a traceback may still hold it, and so a graph's memory.
        del self._entries[trace]
        self._bound.clear()

    def place(self, trace: Trace, packed: PackedState, scope: Arguments, donate: bool) -> Hashable:
        """The key of the program for this call."""
        return None

    def admit(self, shapes: Hashable, known: set[Hashable]) -> None:
        """Raise if a trace for these shapes of batch is not worth its time."""

    def may_replace(self, last_used: int, shapes: Hashable) -> bool:
        """Whether a recording that has been idle since that call makes room for these shapes."""
        return False

    def traced(self, trace: Trace, flat: FlatStep, inputs: list[Tensor], batch: Batch) -> None:
        """Take what is needed of a new trace's graph, which is let go afterwards."""

    def replay(self, state: TrainState, batch: Batch, donate: bool) -> Result | None:
        packed = state._packed
        if type(packed) is not PackedState or not is_top_level(state):
            return None
        for trace, scope, rehearsal in self._bound.get((packed.form, donate), ()):
            if trace.holds(scope := {**scope, "batch": batch}, packed.counts):
                program = trace.programs.get(self.place(trace, packed, scope, donate))
                if program is None or program.is_due(packed) or rehearsal.is_due(state, batch):
                    return None
                self.note_use(trace, program)
                return program(state, packed, scope)
        return None

    def note_use(self, trace: Trace, program: Program) -> None:
        program.last_used = self._entries[trace].last_used = self.calls = self.calls + 1

    def find(self, step: Step, state: TrainState, packed: PackedState, batch: Batch) -> Bound:
        """A trace that is right for this call, with the batch in its scope. It may be a new one."""
        form, donate = packed.form, state._scope.donate
        self.calls += 1
        for bound in self._bound.get((form, donate), ()):
            if bound.trace.holds(scope := {**bound.scope, "batch": batch}, packed.counts):
                return bound._replace(scope=scope)
        # Unless the step could tell, a state without an `lr_scale` is run with one of 1.
        traced = form if reads_any_slot(step) else form.like(form.skeleton, scaled=True)
        key, shapes = (form.key, traced.scaled, donate), batch_form(batch, packed.device)
        alike = [x for x in self._entries.values() if x.shapes == shapes]
        alike = [x for x in alike if x.key != key or x.trace.in_phase(packed.counts)]
        cause = (
            ("the state has a different structure") if alike else "the shapes of its inputs are new"
        )
        for trace in [x.trace for x in alike if x.key == key]:
            if (change := trace.change({**trace.scope(form), "batch": batch})) is None:
                break
            cause = change
        else:
            self._make_room(shapes, alike, cause)
            is_new_phase = not alike and any(x.shapes == shapes for x in self._entries.values())
            with no_collection():  # which would take a sixth of the time
                trace = self._trace(step, state, packed._replace(form=traced), batch)
            if self._way.executor is Outline:
                pass  # It is no graph yet.
            elif is_new_phase or not self._entries:
                self._log.note("graph", "The step was compiled as one graph")
            else:
                self._log.note("recompilation", f"The step was compiled again: {cause}")
            self._entries[trace] = _Entry(trace, key, shapes, self.calls)
        bound = Bound(trace, trace.scope(form), rehearsal_for(step, state))
        self._bound.use((form, donate), list).append(bound)
        return bound._replace(scope={**bound.scope, "batch": batch})

    def _make_room(self, shapes: Hashable, alike: list[_Entry], cause: str) -> None:
        self.admit(shapes, {x.shapes for x in self._entries.values()})
        for rivals, most in (alike, _MOST_ALIKE), (self._entries.values(), _MOST_TRACES):
            if len(rivals) >= most:
                oldest = min(rivals, key=lambda x: x.last_used)
                if not self.may_replace(oldest.last_used, shapes):
                    refusal = KeepsChanging if rivals is alike else CannotCompile
                    reason = f"it has been traced {most} times, and now {cause}"
                    raise refusal(reason, permanent=False)
                self._drop(oldest.trace)

    def trace(self, step: Step, state: TrainState, packed: PackedState, batch: Batch) -> Trace:
        # Each its own object, or the trace would serve only states whose tensors are one too.
        inputs, flat = [x.detach() for x in packed.inputs()], FlatStep(state, packed)
        trace = Trace(self._way, step, flat.unpacked(inputs)[0], packed, batch)
        try:
            self.traced(trace, flat, inputs, batch)
        finally:
            trace.forget_graph()
        return trace

    def _trace(
        self, step: Step, state: TrainState, packed: PackedState, batch: Batch, tries: int = 3
    ) -> Trace:
        try:
            return self.trace(step, state, packed, batch)
        except Exception as error:
            if tries > 1 and "changed size during iteration" in str(error):
                # Dynamo was reading `sys.modules` as another thread imported something.
                return self._trace(step, state, packed, batch, tries - 1)
            if (fault := _fault_of_torch(error, self._way)) is not None:
                self._log.warn_once(
                    f"torch {torch.__version__} is not as stepfn expects ({fault}), so the step "
                    "runs in stages, which makes a small one several times slower."
                )
            raise CannotCompile(dynamo.why_not_traced(error)) from error


@contextmanager
def no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _fault_of_torch(error: Exception, way: Way) -> str | None:
    """Most steps that cannot be one graph have a reason of their own, and get no warning."""
    if isinstance(error, AttributeError | ImportError | TypeError) or dynamo.is_crash(error):
        return dynamo.first_line_and_place(error)
    executor: Any = way.executor  # mypy takes no class for hashable.
    return _why_none_is_traced(executor, way.check)


@functools.cache
def _why_none_is_traced(executor: Any, check: Check) -> str | None:
    """Trace a step in which there is nothing to refuse."""
    step = make_step(lambda model, x: model(x).mean(), sgd())
    with torch.random.fork_rng(devices=[]):
        model = torch.nn.Linear(1, 1, bias=False, device="cpu")
        state, batch = step.init(model), torch.ones(1, 1, device="cpu")
    try:
        Trace(Way(executor, check), step, state._within(donate=True), pack(state), batch)
    except Exception as error:
        return dynamo.why_not_traced(error)
    return None
