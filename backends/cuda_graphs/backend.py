"""The backend that replays a whole step, compiled stages and all, as one CUDA graph.

A replay runs kernels and no Python. Dynamo's trace vouches for the Python, and its guards say which
calls are alike. The first two of those are real steps: one compiles and audits, and one is a
rehearsal that is watched for waits and random numbers. Only a step that passes is captured.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch

from stepfn import Step, TrainState
from stepfn._backend_api import (
    LARGE_BYTES,
    Batch,
    CannotCompile,
    Key,
    Result,
    Stage,
    StageKind,
    Verdict,
    donated_tensors,
    hold_interrupts,
    kind_of,
    log_of,
    mismatch,
    own_copy,
    prng,
    stack_traits,
    storage,
    torch_private,
)

from ..inductor import Inductor
from ..recording.cache import Bound, KeepsChanging
from ..recording.signature import PackedState, pack
from ..tracing import dynamo
from .captures import Captures, Progress
from .draws import Draws
from .graph import Graph, shapes_in
from .recorder import Recorder

T = TypeVar("T")


class CudaGraphs(Inductor):
    recorder_type = Recorder

    def __init__(self, device: torch.device, strict: bool) -> None:
        super().__init__(device, strict)
        self.fuses = False
        self._recorder: Recorder | None = None
        self._refusal: str | None = None  # It is reported by the next call, whose state is whole.
        self._has_stopped = False  # for a reason that is no fault of the step's
        self._captures = Captures(log_of(self))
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

    def run(
        self,
        stage: Stage,
        key: Key,
        work: Callable[[Stage], T],
        shapes: object = (),
        bucket_bytes: int = 0,
    ) -> T:
        """A loss in pieces cannot be captured. Its plain kernels can, and gain more by that."""
        if self.replays and self._captures.breaks_a_stage and kind_of(stage) is StageKind.LOSS:
            return work(stage)
        return super().run(stage, key, work, shapes, bucket_bytes)

    def seed_device(
        self, device: torch.device, seed: int, stream: prng.Stream
    ) -> AbstractContextManager[None]:
        if self._capturing:
            return nullcontext()
        if self._draws is None:
            return super().seed_device(device, seed, stream)
        return self._draws.block(seed, stream)

    def replay(self, state: TrainState, batch: Batch, donate: bool) -> Result | None:
        return None if self._refusal else self._captures.replay(state, batch, donate)

    def call(self, step: Step, state: TrainState, batch: Batch) -> Result:
        """A call that is no replay cannot use the memory that the graphs hold."""
        if not self._captures.has_graphs():
            return self._by_the_best_way(step, state, batch)
        trained = storage(donated_tensors(state))
        versions = [*map(torch_private.version, trained)]
        try:
            return self._by_the_best_way(step, state, batch)
        except torch.OutOfMemoryError:
            if versions != [*map(torch_private.version, trained)]:
                raise
        self._release()
        result = self._in_stages(step, state, batch)  # If this fails too, they were not at fault.
        self._stop("a call has run out of memory beside its graphs")
        return result

    def _by_the_best_way(self, step: Step, state: TrainState, batch: Batch) -> Result:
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
        packed, donate, captures = pack(state), state._scope.donate, self._captures
        try:
            trace, scope, rehearsal = bound = self._find(step, state, packed, batch)
        except CannotCompile as error:
            if not error.permanent:
                raise
            # This raises if the fault is the call's own, and may find a reason that says more.
            result = self._in_stages(step, _own(step, state), batch, watch=True)
            if self.replays:
                self.on_host(str(error))
            return result
        place = captures.place(trace, packed, scope, donate)
        if (graph := trace.programs.get(place)) is None:
            progress = captures.progress(trace, packed, shapes := shapes_in(trace, scope))
            lost, training = state._skeleton.lost, not stack_traits(step).evaluates
            if not progress.has_run or (lost and lost.is_untried(training)):
                result = self._in_stages(step, _own(step, state), batch, watch=True)
                progress.has_run = True
                return result
            if not progress.is_rehearsed:
                return self._rehearse(progress, step, _own(step, state), batch)
            captures.make_room(shapes)
            graph = trace.programs[place] = self._capture(step, state, bound, progress.stream)
        captures.note_use(trace, graph)
        is_large = state._skeleton.layout.bytes > LARGE_BYTES
        is_due = self.shortcuts is not None and graph.is_due(packed)
        if is_large and (is_due or rehearsal.is_due(state, batch)):
            # No second state fits. The stages have the same kernels, and make their own trials.
            graph.schedule.note(state._rng_offset(), Verdict())
            rehearsal.note(state)
            return self._in_stages(step, state, batch)
        rehearsal.run_if_due(step, state, batch)
        if (verdict := graph.try_if_due(step, state, packed, scope)).differing:
            self.on_mismatch(problem := mismatch("The step's CUDA graph", verdict))
            self._stop(problem)
            return step(state._within(executor=None), batch)
        hold_interrupts()
        replayed = graph(state, packed, scope)
        assert replayed is not None
        return replayed

    def _find(self, step: Step, state: TrainState, packed: PackedState, batch: Batch) -> Bound:
        if torch.__version__ < "2.11":
            raise CannotCompile("Dynamo cannot trace a whole step before torch 2.11")
        if state._skeleton.layout.shard_spec is not None:
            raise CannotCompile("its model has sharded weights")
        try:
            return self._captures.find(step, state, packed, batch)
        except KeepsChanging as error:
            raise error if self._captures.has_graphs() else self._stop(str(error), True) from None

    def _in_stages(
        self, step: Step, state: TrainState, batch: Batch, watch: bool = False
    ) -> Result:
        with prng.LOCK:
            self._draws = Draws(self.device, state.rng.flatten().tolist(), self.on_host, watch)
            return step(state, batch)

    def _rehearse(self, progress: Progress, step: Step, state: TrainState, batch: Batch) -> Result:
        recorder = self._recorder = self._recorder or self.recorder_type(self.device)
        on_host = prng.host_positions()
        on_device = Draws(self.device, [], self.on_host, False).position
        before = on_device()
        with recorder.rehearsal() as waits, self._recording():
            result = self._in_stages(step, state, batch, watch=True)
        if waits:
            self.on_host(f"it waits for the GPU, to read a tensor or to send one{waits[0]}")
        if on_host != prng.host_positions() or not torch.equal(before, on_device()):
            self.on_host("it draws random numbers outside the loss")
        assert self._draws is not None
        progress.is_rehearsed = True
        progress.stream = self._draws.stream if self._draws.drew else None
        return result

    @contextmanager
    def _recording(self) -> Iterator[None]:
        self.records_kernels = True
        try:
            yield
        finally:
            self.records_kernels = False

    def _capture(
        self, step: Step, state: TrainState, bound: Bound, stream: prng.Stream | None
    ) -> Graph:
        assert self._recorder is not None
        given, packed = state._within(donate=not stack_traits(step).evaluates), pack(state)
        call = bound.trace, bound.scope, state._scope.donate
        rest = self._captures.inboxes_for(packed), stream
        self._capturing = True
        try:  # No kernel runs, so after an error the state is as it was.
            with prng.LOCK, torch.compiler.set_stance("fail_on_recompile"), self._recording():
                graph = Graph(self._recorder, step, given, packed, call, *rest)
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
        self._captures.clear()
        if self._recorder is not None:
            self._recorder.release()
            self._recorder = None


def _own(step: Step, state: TrainState) -> TrainState:
    """A state that may be updated in place, as a graph updates its own copy of one."""
    if state._scope.donate or stack_traits(step).evaluates:
        return state
    return own_copy(state)._within(donate=True)
