"""The backend that compiles a step with inductor: as one graph if it can, or else by stages."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from stepfn import ArgumentError, Backend, BackendError, Step, TrainState
from stepfn._backend_api import (
    MOST_STAGES,
    Batch,
    Cache,
    CannotCompile,
    Key,
    Result,
    Stage,
    Staged,
    devices,
    kind_of,
    log_of,
    torch_private,
)

from ..tracing import dynamo
from .lowering import Compiler, Reporter, first_line
from .recorded_forward import RecordedForward
from .recorded_steps import RecordedSteps
from .stage import CompiledStage

T = TypeVar("T")

_REPEATED = (
    " It had already started, so its side effects happened twice in this call. backend='eager' "
    "avoids that."
)


class _Family:
    """The compiled forms of one stage.

    The first shapes keep a graph to themselves. Dynamo prefers its newest graph, so a short last
    batch would otherwise move all later batches onto slower code for dynamic shapes.
    """

    def __init__(self, key: Key, shapes: object) -> None:
        self.key = key
        self.first_shapes = shapes
        self.forms: dict[bool, CompiledStage] = {}  # by whether they are for the first shapes
        self.given_up = False


class Inductor(Backend, Staged):
    compiler = "inductor"
    records = True

    def __init__(self, device: torch.device, strict: bool) -> None:
        super().__init__(device, strict)
        self._families = Cache[_Family](MOST_STAGES)
        # On a GPU a CUDA graph hides the same overhead, and a separate backward graph lets
        # inductor recompute activations to save memory.
        self.fuses = device.type == "cpu" and dynamo.CAN_TRACE_AUTOGRAD
        self._compiler = Compiler(self.compiler, {})
        self._recorded = RecordedSteps(self._compiler, log_of(self))
        self._forward = RecordedForward(log_of(self))

    def configure(self, options: Mapping[str, Any]) -> None:
        if unknown := dynamo.unknown_options(options):
            raise ArgumentError(
                f"options has {unknown[0]!r}, which is neither {dynamo.MEMORY_BUDGET!r} nor among "
                "torch._inductor.list_options()."
            )
        if not 0 <= (budget := options.get(dynamo.MEMORY_BUDGET, 1)) <= 1:
            raise ArgumentError(f"{dynamo.MEMORY_BUDGET} must be from 0 to 1, not {budget!r}.")
        self._compiler = self._recorded.compiler = Compiler(self.compiler, options)
        # Only a backward graph of its own can compute activations again.
        self.fuses = self.fuses and dynamo.MEMORY_BUDGET not in options

    def call(self, step: Step, state: TrainState, batch: Batch) -> Result:
        if self.fuses and self.records:
            return self._recorded.call(step, state, batch)
        return step(state, batch)

    def replay(self, state: TrainState, batch: Batch, donate: bool) -> Any:
        return self._recorded.replay(state, batch, donate)

    def replay_forward(self, owner: Any, state: TrainState, batch: Batch) -> tuple[Any] | None:
        if not (self.fuses and self.records):
            return None
        return self._forward.call(owner, state, batch, self._compiler, self.shortcuts is not None)

    def loop(
        self, step: Step, state: TrainState, first: Batch, batches: Batch, otherwise: Any
    ) -> Any:
        if self.fuses and self.records:
            return self._recorded.loop(step, state, first, batches, otherwise)
        return otherwise()

    def obstacle(self) -> str | None:
        if self.device.type == "xla":
            return "its compiler is XLA's own. Use backend='xla'"
        return dynamo.missing_compiler(self.device)

    def fuse(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object,
        otherwise: Callable[[], T],
    ) -> T:
        if not self.fuses or (family := self._family(stage, key, shapes)).given_up:
            return otherwise()
        try:
            return work(self._form(family, stage, shapes, fused=True))
        except Exception as error:
            if not dynamo.is_compiler_error(error):
                raise
        result = otherwise()  # which raises, if the fault was the user's own
        family.given_up = True
        return result

    def run(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object = (),
        bucket_bytes: int = 0,
    ) -> T:
        family = self._family(stage, (*key, (bucket_bytes,)), shapes)
        if family.given_up:
            return work(stage)
        name = kind_of(stage).value
        compiled = self._form(family, stage, shapes, bucket_bytes)
        try:
            result = work(compiled)
        except Exception as error:
            # Dynamo may have given up on it for good.
            if compiled.raised and not isinstance(error, torch.OutOfMemoryError):
                del family.forms[shapes == family.first_shapes]
            if isinstance(cause := dynamo.compiler_cause(error), CannotCompile):
                problem = f"{name} cannot be compiled, as {cause}"
            elif not dynamo.is_compiler_error(error):
                raise
            else:
                problem = f"{name} could not be compiled ({first_line(error)})"
                if self.strict and dynamo.is_backend_failure(error):
                    message = f"{problem}. With backend='auto' it runs uncompiled."
                    raise BackendError(message) from error
            repeats = not compiled.raised or compiled.had_begun(error)
        else:
            if compiled.left_over:
                self.on_host(f"{name.lower()} needs Python in each call: {compiled.left_over}")
            return result
        result = work(stage)  # An error in the user's own code shows here, as itself.
        self.on_host(f"{name.lower()} runs uncompiled")
        family.given_up = True
        self.warn_once(f"{problem}. It runs uncompiled.{_REPEATED if repeats else ''}")
        return result

    def _form(
        self,
        family: _Family,
        stage: Stage,
        shapes: object,
        bucket_bytes: int = 0,
        fused: bool = False,
    ) -> CompiledStage:
        if (usual := shapes == family.first_shapes) not in family.forms:
            report = Reporter(log_of(self), stage, again=bool(family.forms))
            family.forms[usual] = CompiledStage(stage, self._compiler, report, bucket_bytes, fused)
        return family.forms[usual]

    def _family(self, stage: Stage, key: Key, shapes: object) -> _Family:
        key = (*key, torch_private.global_hook_counts(), devices.kernel_settings(self.device))
        family = self._families.use(
            (stage, key), lambda: _Family(key, None if self._recorded else shapes)
        )
        if any(
            a is not b and not isinstance(a, tuple) for a, b in zip(key, family.key, strict=True)
        ):
            # An equal model shares the graphs if Dynamo's guards allow. If they do not, a series
            # of such models must not run into the limit on recompilations.
            family.key = key
            family.forms = {usual: form for usual, form in family.forms.items() if form.graphs < 4}
        return family
