"""Which calls on the CPU run as one graph, and why the others run in stages."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from stepfn import Step, TrainState
from stepfn._backend_api import (
    LARGE_BYTES,
    Batch,
    CannotCompile,
    CompileLog,
    Recording,
    Result,
    allow_interrupt,
    hold_interrupts,
    mismatch,
    pytree,
    stack_traits,
    why_in_stages,
)

from ..recording.cache import Recordings
from ..recording.flat_step import FlatStep, Program, next_packed, returned
from ..recording.signature import PackedState, pack
from ..recording.trace import Trace, Way
from ..tracing.capture import Arguments
from .lowering import Compiler
from .program import Kernels, check_step

_MOST_SHAPES = 2  # the usual batch, and a short last one


class _Mismatch(CannotCompile):
    """A recording has failed its trial."""


class RecordedSteps(Recordings):
    def __init__(self, compiler: Compiler, log: CompileLog) -> None:
        super().__init__(Way(Recording, check_step), log)
        self.compiler, self._refused = compiler, False

    def admit(self, shapes: Hashable, known: set[Hashable]) -> None:
        if len({shapes, *known}) > _MOST_SHAPES:
            raise CannotCompile("the batches have more than two forms", permanent=False)

    def traced(self, trace: Trace, flat: FlatStep, inputs: list[Tensor], batch: Batch) -> None:
        trace.programs[None] = Kernels(self.compiler, trace, flat, inputs, batch)

    def call(self, step: Step, state: TrainState, batch: Batch) -> Result:
        def recorded() -> Result | None:
            program, packed, scope = self._tried(step, state, batch)
            hold_interrupts()
            return program(state, packed, scope)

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
            program, packed, scope = self._tried(step, given, first)
            assert isinstance(program, Kernels)
            rows = each_row(program.outside(scope), first, batches)
            return run_rows(program, state, packed, rows)

        if stack_traits(step).counts_calls:  # so that the rows have several graphs
            return otherwise()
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
            self._refused = True
            self.clear()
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

    def _tried(
        self, step: Step, state: TrainState, batch: Batch
    ) -> tuple[Program, PackedState, Arguments]:
        """The program for this call, after the trials that are due."""
        packed = pack(state)
        if reason := None if self else why_in_stages(step):
            raise CannotCompile(reason)
        if not state._skeleton.is_traceable():
            raise CannotCompile("its model changes attributes, or has hooked or sharded weights")
        if state._skeleton.layout.bytes * packed.form.members.numel() > LARGE_BYTES:
            # Its trial would need a second state.
            raise CannotCompile("its model is so large that one graph would gain little")
        trace, scope, rehearsal = self.find(step, state, packed, batch)
        rehearsal.run_if_due(step, state, batch)
        program = trace.programs[None]
        if (verdict := program.try_if_due(step, state, packed, scope)).differing:
            raise _Mismatch(mismatch("The step", verdict))
        return program, packed, scope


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
    program: Kernels, state: TrainState, packed: PackedState, rows: Iterable[Sequence[Tensor]]
) -> Result | None:
    """`None` if a check has failed. The state is never written over, so an error loses nothing."""
    plan = program.plan
    if plan.form is not None or any(rule == "Concat" for rule, *_ in plan.rules.values()):
        raise CannotCompile("its state or its metrics change their form", permanent=False)
    copies = [] if plan.keeps_trained else [buffer.clone() for buffer in packed.trained()]
    packed = packed._replace(tensors=[*copies, *packed.tensors[len(copies) :]])
    wanted = {*plan.metrics.values(), *[share for _, share, _ in plan.rules.values()]}
    columns: dict[int, list[Tensor]] = {index: [] for index in wanted}
    for outside in rows:
        allow_interrupt()
        if (found := program.run(packed, outside)) is None:
            return None
        packed = next_packed(plan, packed, found)
        for index, column in columns.items():
            column.append(found[index])
    stacked = {index: torch.stack(column) for index, column in columns.items()}
    return returned(plan, state, packed, stacked)
