"""The backend that replays a whole step, compiled stages and all, as one CUDA graph.

A replay runs kernels and no Python. So the first calls with each shape are rehearsals: real steps
that are watched for anything else. Only a step that passes is captured.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stepfn import Step, TrainState
from stepfn._backend_api import Batch, Metrics, log_of, prng, pytree

from ..inductor import Inductor
from .python_guards import PythonGuards
from .recorder import Recorder
from .replay import Replay, Unreplayable, addresses, signature

_REHEARSALS = 2  # the first compiles and audits, which synchronises; the second is watched
_MOST_GRAPHS = 8
_MOST_SIGNATURES = 256
_IDLE_CALLS = 200  # before a graph makes room; evicting sooner would capture over and over


class CudaGraphs(Inductor):
    recorder_type = Recorder

    def __init__(self, device: torch.device, strict: bool) -> None:
        super().__init__(device, strict)
        self.fuses = False
        self._recorder: Recorder | None = None
        self._refusal: str | None = None
        self._snapshot: PythonGuards | None = None
        self._rehearsed: dict[Hashable, int] = {}
        self._replays: dict[Hashable, Replay] = {}
        self._last_used: dict[Hashable, int] = {}
        self._calls = 0
        self._stream: prng.Stream | None = None  # that of this call's first block that draws
        self._capturing = False

    def obstacle(self) -> str | None:
        return self.recorder_type.obstacle(self.device) or super().obstacle()

    @property
    def replays(self) -> bool:
        return self._refusal is None

    def on_host_work(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    def call(self, step: Step, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        # A rehearsal may consume its state, so what it finds is reported by the next call.
        if self._refusal is None:
            with prng.LOCK, prng.device_generator(state.device, 0):
                try:
                    return self._call(step, state, batch)
                except Unreplayable as error:
                    self.on_host_work(str(error))
        self._replays.clear()
        problem = f"The step cannot be captured in a CUDA graph: {self._refusal}"
        log_of(self).fall_back(problem, "it runs on the inductor backend")
        return step(state, batch)

    def _call(self, step: Step, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        self._calls += 1
        self._stream = None
        if self._snapshot is not None and self._snapshot.change():
            self._snapshot = None  # The user's code may now compute something else.
            self._replays.clear()
            self._rehearsed.clear()
        form = signature(state, batch)
        if form is None:
            return step(state, batch)
        key = form, addresses(state)
        if key not in self._replays:
            if self._rehearsed.get(form, 0) < _REHEARSALS:
                return self._rehearse(form, step, state, batch)
            if not self._make_room():
                return step(state, batch)
            self._replays[key] = self._capture(step, state, batch)
        self._last_used[key] = self._calls
        return self._replays[key](state, batch)

    def _rehearse(
        self, form: Hashable, step: Step, state: TrainState, batch: Batch
    ) -> tuple[TrainState, Metrics]:
        recorder = self._recorder = self._recorder or self.recorder_type(state.device)
        count = self._rehearsed.pop(form, 0)
        snapshot = PythonGuards(step, state)
        with recorder.rehearsal() as reads:
            new, metrics = step(state, batch)
        if count > 0 and reads:
            self.on_host_work("it reads a tensor's value on the host")
        if effect := snapshot.output or (count > 0 and snapshot.change()):
            self.on_host_work(f"it has a Python side effect ({effect})")
        if not all(isinstance(leaf, Tensor) for leaf in pytree.leaves(metrics)):
            self.on_host_work("a metric is no tensor")
        self._snapshot = PythonGuards(step, state)
        self._rehearsed[form] = count + 1
        if len(self._rehearsed) > _MOST_SIGNATURES:
            del self._rehearsed[next(iter(self._rehearsed))]
        return new, metrics

    def _make_room(self) -> bool:
        self._last_used = {key: self._last_used.get(key, 0) for key in self._replays}
        if len(self._replays) < _MOST_GRAPHS:
            return True
        oldest = min(self._last_used, key=self._last_used.__getitem__)
        if self._calls - self._last_used[oldest] < _IDLE_CALLS:
            return False
        del self._replays[oldest]
        return True

    def _capture(self, step: Step, state: TrainState, batch: Batch) -> Replay:
        assert self._recorder is not None
        self._capturing = True
        try:
            replay = Replay(self._recorder, step, state, batch, self._replays.values())
        except RuntimeError as error:  # No kernel has run, so the state is as it was.
            raise Unreplayable(str(error).partition("\n")[0]) from error
        finally:
            self._capturing = False
        if self._refusal is not None:
            raise Unreplayable(self._refusal)
        replay.stream = self._stream
        log_of(self).note("graph", "The step was captured in a CUDA graph")
        return replay

    @contextmanager
    def seed_device(self, device: torch.device, seed: int, stream: prng.Stream) -> Iterator[None]:
        """A graph can be seeded only as a whole, so later microbatches draw on from the first."""
        if isinstance(stream.tag, str | int):
            self.on_host_work("seeded() reseeds the device in the middle of the step")
        if self._refusal is not None and not self._capturing:
            with super().seed_device(device, seed, stream):
                yield
            return
        if self._stream is None:
            self._stream = stream
            if not self._capturing:
                prng.seed_device(device, seed)
        before = prng.host_positions()
        yield
        if prng.host_positions() != before:
            self.on_host_work("it draws random numbers on the host")
