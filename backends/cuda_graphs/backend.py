"""The backend that replays a whole step, compiled stages and all, as one CUDA graph.

A replay runs kernels and no Python. So the first two calls with each form of state and batch are
real steps: one compiles and audits, and one is a rehearsal that is watched for anything but
kernels. Only a step that passes is captured.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from stepfn import Step, TrainState
from stepfn._backend_api import (
    LARGE_BYTES,
    LATER,
    Batch,
    CannotCompile,
    Result,
    Schedule,
    Verdict,
    hold_interrupts,
    is_top_level,
    log_of,
    mismatch,
    own_copy,
    prng,
    rehearsal_for,
    selecting,
    stack_traits,
    torch_private,
)

from ..inductor import Inductor, dynamo
from ..recording.flat_step import try_recording
from ..recording.signature import PackedState, describe_batch, pack
from .draws import Draws
from .graph import Captured, Graph, GraphCache, addresses
from .python_guards import PythonGuards
from .recorder import Recorder

T = TypeVar("T")

_MOST_RESETS = 8  # in a row, with no replay in between


class CudaGraphs(Inductor):
    recorder_type = Recorder

    def __init__(self, device: torch.device, strict: bool) -> None:
        super().__init__(device, strict)
        self.fuses = False
        self._recorder: Recorder | None = None
        self._refusal: str | None = None  # It is reported by the next call, whose state is whole.
        self._has_stopped = False  # for a reason that is no fault of the step's
        self._guards: PythonGuards | None = None
        self._resets = 0
        self._cache = GraphCache()
        self._draws: Draws | None = None
        self._capturing = False

    def obstacle(self) -> str | None:
        return self.recorder_type.obstacle(self.device) or super().obstacle()

    @property
    def replays(self) -> bool:
        return self._refusal is None and not self._has_stopped

    def on_host(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    def on_changing_shapes(self, reason: str) -> None:
        if self.strict:
            self.on_host(reason)
        elif self.replays:
            self._stop(reason)

    def every(
        self, before: Tensor, n: int, branch: Callable[[bool], T], select: Callable[[Tensor], T]
    ) -> tuple[Tensor, T]:
        if self.replays:
            return selecting(before, n, select)
        return super().every(before, n, branch, select)

    def seed_device(
        self, device: torch.device, seed: int, stream: prng.Stream
    ) -> AbstractContextManager[None]:
        if self._capturing:
            return nullcontext()
        if self._draws is None:
            return super().seed_device(device, seed, stream)
        return self._draws.block(seed, stream)

    def replay(self, state: TrainState, batch: Batch, donate: bool) -> Result | None:
        packed, tensors = state._packed, list[Tensor]()
        if type(packed) is not PackedState or not self._cache.graphs or not is_top_level(state):
            return None
        try:
            form = packed.form, describe_batch(batch, self.device, tensors), donate
        except CannotCompile:
            return None
        captured = self._cache.get((form, addresses(packed, donate)))
        if captured is None or self._refusal or self._guards is None or self._guards.change():
            return None
        if self._is_due(captured, state) or captured.rehearsal.is_due(state, batch):
            return None
        return self._launch(captured, state, packed, tensors)

    def call(self, step: Step, state: TrainState, batch: Batch) -> Result:
        if stack_traits(step).ranks() is not None:
            if not self.strict:
                self._stop("it reduces over several ranks")
                return step(state, batch)
            self.on_host("it reduces over several ranks")
        if self.replays:
            try:
                return self._call(step, state, batch)
            except CannotCompile as error:
                reason = str(error)
                if error.permanent:
                    self.on_host(reason)
        if self._refusal is not None:
            self._release()
            problem = f"The step cannot be captured in a CUDA graph: {self._refusal}"
            log_of(self).fall_back(problem, "it runs on the inductor backend")
        result = self._in_stages(step, state, batch)
        if self.replays:
            log_of(self).note("staged", f"Some calls are not captured, as {reason}")
        return result

    def _call(self, step: Step, state: TrainState, batch: Batch) -> Result:
        self._check_guards()
        packed, tensors, donate = pack(state), list[Tensor](), state._scope.donate
        form = packed.form, describe_batch(batch, self.device, tensors), donate
        key = form, addresses(packed, donate)
        if (captured := self._cache.get(key)) is None:
            lost, training = state._skeleton.lost, not stack_traits(step).evaluates
            if not self._cache.has_met(form) or (lost and lost.is_untried(training)):
                return self._in_stages(step, _own(step, state), batch, watch=True)
            if not self._cache.findings(form):
                return self._rehearse(form, step, _own(step, state), batch)
            self._cache.make_room()
            graph = self._capture(step, state, packed, (batch, tensors))
            trials = Schedule([LATER]), rehearsal_for(step, state)
            captured = Captured(graph, self._cache.findings(form)[0], packed.form.key, *trials)
            self._cache.add(key, captured)
        is_large, schedule = state._skeleton.layout.bytes > LARGE_BYTES, captured.schedule
        if is_large and (self._is_due(captured, state) or captured.rehearsal.is_due(state, batch)):
            # No second state fits. The stages have the same kernels, and make their own trials.
            schedule.note(state._rng_offset(), Verdict())
            captured.rehearsal.note(state)
            return self._in_stages(step, state, batch)
        captured.rehearsal.run_if_due(step, state, batch)
        if self._is_due(captured, state):
            replay = functools.partial(self._launch_apart, captured, packed, tensors, donate)
            if (verdict := try_recording(step, state, batch, replay)).differing:
                self.on_mismatch(problem := mismatch("The step's CUDA graph", verdict))
                self._stop(problem)
                return step(state._within(executor=None), batch)
            schedule.note(state._rng_offset(), Verdict())  # By now a run has left its start.
        hold_interrupts()
        return self._launch(captured, state, packed, tensors)

    def _is_due(self, captured: Captured, state: TrainState) -> bool:
        return self.shortcuts is not None and captured.schedule.is_due(state._rng_offset())

    def _launch_apart(
        self,
        captured: Captured,
        real: PackedState,
        batch: list[Tensor],
        donate: bool,
        state: TrainState,
        packed: PackedState,
    ) -> Result:
        """For a trial. A donating graph knows only the real buffers, which are lent to it."""
        if not donate:
            return self._launch(captured, state, packed, batch)
        homes = [x.data for x in real.trained()]  # with versions of their own
        saved = [x.clone() for x in homes]
        hold_interrupts()
        try:
            torch_private.copy_all(homes, [*packed.trained()])
            lent = packed._replace(tensors=[*homes, *packed.tensors[len(homes) :]])
            new, metrics = self._launch(captured, state, lent, batch)
            return new.clone(), metrics
        finally:
            torch_private.copy_all(homes, saved)

    def _launch(
        self, captured: Captured, state: TrainState, packed: PackedState, batch: list[Tensor]
    ) -> Result:
        self._resets = 0
        with prng.LOCK:
            if captured.stream is None:
                return captured.graph(state, packed, batch)
            seed = prng.derive(packed.rng_values(), captured.stream)
            with prng.device_generator(self.device, seed):
                return captured.graph(state, packed, batch)

    def _check_guards(self) -> None:
        if self._guards is not None and (change := self._guards.change()):
            self._guards, self._resets = None, self._resets + 1
            self._cache.clear()  # The user's code may now compute something else.
            if self._resets == _MOST_RESETS:
                raise self._stop(f"{change} between calls, again and again", warn=True)

    def _in_stages(
        self, step: Step, state: TrainState, batch: Batch, watch: bool = False
    ) -> Result:
        with prng.LOCK:
            self._draws = Draws(self.device, state.rng.flatten().tolist(), self.on_host, watch)
            return step(state, batch)

    def _rehearse(self, form: Hashable, step: Step, state: TrainState, batch: Batch) -> Result:
        recorder = self._recorder = self._recorder or self.recorder_type(self.device)
        guards, on_host = PythonGuards(step, state), prng.host_positions()
        on_device = Draws(self.device, [], self.on_host, False).position
        before = on_device()
        with recorder.rehearsal() as waits, self._recording():
            result = self._in_stages(step, state, batch, watch=True)
        if waits:
            self.on_host(f"it reads a tensor's value on the host{waits[0]}")
        if effect := guards.output or guards.change():
            self.on_host(f"it has a Python side effect ({effect})")
        if on_host != prng.host_positions() or not torch.equal(before, on_device()):
            self.on_host("it draws random numbers outside the loss")
        assert self._draws is not None
        self._guards = self._guards or guards
        self._cache.findings(form).append(self._draws.stream if self._draws.drew else None)
        return result

    @contextmanager
    def _recording(self) -> Iterator[None]:
        self.records_kernels = True
        try:
            yield
        finally:
            self.records_kernels = False

    def _capture(
        self, step: Step, state: TrainState, packed: PackedState, batch: tuple[Batch, list[Tensor]]
    ) -> Graph:
        assert self._recorder is not None
        inboxes = self._cache.inboxes_for(packed.form.key)
        given, donate = state._within(donate=not stack_traits(step).evaluates), state._scope.donate
        self._capturing = True
        try:  # No kernel runs, so after an error the state is as it was.
            with prng.LOCK, torch.compiler.set_stance("fail_on_recompile"), self._recording():
                graph = Graph(self._recorder, step, given, packed, batch, donate, inboxes)
        except torch.OutOfMemoryError:
            graph = None
        except RuntimeError as error:
            first = error.__context__ or error  # Ending a capture that has failed fails too.
            raise CannotCompile(dynamo.first_line_and_place(first)) from error
        finally:
            self._capturing = False
        if self._refusal is not None:
            raise CannotCompile(self._refusal)
        if graph is None or not self._recorder.leaves_room():
            del graph
            raise self._stop(
                "a graph would leave no memory for validation or another shape of batch"
            )
        log_of(self).note("graph", "The step was captured in a CUDA graph")
        return graph

    def _stop(self, reason: str, warn: bool = False) -> CannotCompile:
        self._has_stopped = True
        self._release()
        log_of(self).note("staged", message := f"The step is not captured, as {reason}")
        if warn:
            self.warn_once(f"{message}. Make that value a tensor, in the batch or the state.")
        return CannotCompile(reason, permanent=False)  # which no later call will meet

    def _release(self) -> None:
        self._cache.clear()
        if self._recorder is not None:
            self._recorder.release()
            self._recorder = None


def _own(step: Step, state: TrainState) -> TrainState:
    """A state that may be updated in place, as a graph updates its own copy of one."""
    if state._scope.donate or stack_traits(step).evaluates:
        return state
    return own_copy(state)._within(donate=True)
