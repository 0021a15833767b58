"""Which calls on the CPU run as one graph, and why the others run in stages."""

from collections.abc import Callable, Hashable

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
    Traits,
    hold_interrupts,
    mismatch,
    stack_traits,
    why_in_stages,
)

from ..recording.cache import Recordings
from ..recording.flat_step import FlatStep, Program
from ..recording.signature import PackedState, pack
from ..recording.trace import Trace, Way
from ..tracing.capture import Arguments
from .loops import Loop, each_row
from .lowering import Compiler
from .program import Kernels, check_step
from .whole_graph import probing_the_processor

_MOST_SHAPES = 2  # the usual batch, and a short last one


class _Mismatch(CannotCompile):
    """A recording has failed its trial."""


class RecordedSteps(Recordings):
    def __init__(self, compiler: Compiler, log: CompileLog) -> None:
        super().__init__(Way(Recording, check_step), log)
        self.compiler, self._refused = compiler, False
        self._traits: Traits | None = None  # of the step under a `scan`
        self._loops: dict[Kernels, Loop] = {}

    def admit(self, shapes: Hashable, known: set[Hashable]) -> None:
        if len({shapes, *known}) > _MOST_SHAPES:
            raise CannotCompile(
                "the batches have more than two shapes or structures", permanent=False
            )
        if torch.overrides.has_torch_function((torch.empty(0),)):  # It would act twice.
            raise CannotCompile("it runs under a TorchFunctionMode", permanent=False)
        if self.compiler.name == "inductor":
            probing_the_processor()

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
        traits = self._traits = self._traits or stack_traits(step)

        def recorded() -> Result | None:
            given = state._within(donate=not traits.evaluates)  # on a copy of its own
            program, packed, scope = self._tried(step, given, first)
            assert isinstance(program, Kernels)
            loop = self._loops.get(program) or self._loops.setdefault(program, Loop(program))
            return loop(state, packed, each_row(program.outside(scope), first, batches))

        if traits.counts_calls:  # so that the rows have several graphs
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
