"""The CUDA graphs of one step: which calls get one, and which graph makes room for another."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, fx

from stepfn import Step, TrainState
from stepfn._backend_api import (
    Batch,
    Cache,
    CannotCompile,
    CompileLog,
    Outline,
    batch_tensors,
    map_batch,
    prng,
    torch_private,
)

from ..recording.cache import Recordings
from ..recording.flat_step import FlatStep
from ..recording.signature import PackedState, StateForm
from ..recording.trace import Trace, Way
from ..tracing import dynamo
from ..tracing.guards import ends_with_call
from .graph import Graph, Inbox, addresses

_MOST_GRAPHS = 128  # They share one pool of memory.
_MOST_FORMS = 1024
_AT_ONCE = 2  # forms of batch that are traced without waiting to see if they come again
# A graph or a trace is replaced once it has been idle for so many calls, of which so many had the
# shapes of the newcomer. With lengths at random, idleness alone would capture over and over.
_IDLE, _MISSES = 200, 16


def _check(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    if dynamo.traced_python_random():
        raise CannotCompile("it draws random numbers on the host")
    if effect := dynamo.side_effect(but=ends_with_call):
        raise CannotCompile(effect)


@attrs.define
class Progress:
    """How far alike calls have come: an ordinary one, a rehearsal, and then captures."""

    has_run: bool = False
    is_rehearsed: bool = False
    stream: prng.Stream | None = None  # that seeds its graphs, if they draw random numbers


class Captures(Recordings):
    def __init__(self, log: CompileLog) -> None:
        super().__init__(Way(Outline, _check), log)
        self._progress = WeakKeyDictionary[Trace, WeakKeyDictionary[StateForm, Cache[Progress]]]()
        self.breaks_a_stage = False  # as an RNN does, or a gradient inside the loss
        self._misses = Cache[deque[int]](_MOST_FORMS)  # the last calls that found nothing
        # The sizes that traced batches have had, by the place of a tensor and its dimension.
        self._sizes = defaultdict[tuple[int, int], set[int]](set)

    place = staticmethod(addresses)

    def _note_miss(self, shapes: Hashable) -> int:
        misses = self._misses.use(shapes, lambda: deque(maxlen=_MISSES))
        misses.append(self.calls)
        return len(misses)

    def admit(self, shapes: Hashable, known: set[Hashable]) -> None:
        if self._note_miss(shapes) == 1 and len(known) >= _AT_ONCE:
            raise CannotCompile("their shapes are new", permanent=False)

    def may_replace(self, last_used: int, shapes: Hashable) -> bool:
        missed = sum(call > last_used for call in self._misses[shapes])
        return missed == _MISSES and self.calls - last_used >= _IDLE

    def trace(self, step: Step, state: TrainState, packed: PackedState, batch: Batch) -> Trace:
        """A trace takes seconds, so one should serve all the lengths that a batch may have."""
        aliases: dict[int, Tensor] = {}
        for place, tensor in enumerate(batch_tensors(batch)):
            for dim, size in enumerate(tensor.shape):
                self._sizes[place, dim].add(size)
            if dims := [dim for dim in range(tensor.ndim) if len(self._sizes[place, dim]) > 1]:
                torch_private.let_sizes_vary(aliases.setdefault(id(tensor), tensor.detach()), dims)
        if aliases:
            varying = map_batch(batch, lambda x: aliases.get(id(x), x))
            with suppress(Exception):  # Some code cannot be traced with symbols for sizes.
                return super().trace(step, state, packed, varying)
        return super().trace(step, state, packed, batch)

    def traced(self, trace: Trace, flat: FlatStep, inputs: list[Tensor], batch: Batch) -> None:
        if trace.has_numpy:
            raise CannotCompile("it reads a NumPy value in the batch")
        self._progress[trace], breaking = WeakKeyDictionary(), (*dynamo.RNNS, torch.autograd.grad)
        self.breaks_a_stage |= any(x.target in breaking for x in dynamo.all_nodes(trace.graph))

    def progress(self, trace: Trace, packed: PackedState, shapes: Hashable) -> Progress:
        """Each of the equal models that share a trace has first passes of its own."""
        known = self._progress[trace].setdefault(packed.form, Cache(_MOST_FORMS))
        return known.use(shapes, Progress)

    def _graphs(self) -> list[tuple[Graph, Trace, Hashable]]:
        found = [(x, trace, place) for trace in self for place, x in trace.programs.items()]
        return [(x, trace, place) for x, trace, place in found if isinstance(x, Graph)]

    def has_graphs(self) -> bool:
        return bool(self._graphs())

    def inboxes_for(self, packed: PackedState) -> dict[int, Inbox]:
        alike = (x for x, trace, _ in self._graphs() if trace.form.key == packed.form.key)
        return next((graph.inboxes for graph in alike), {})

    def make_room(self, shapes: Hashable) -> None:
        self._note_miss(shapes)
        for graph, trace, place in self._graphs():
            if not graph.is_usable():
                del trace.programs[place]
        if len(graphs := self._graphs()) >= _MOST_GRAPHS:
            graph, trace, place = min(graphs, key=lambda x: x[0].last_used)
            if not self.may_replace(graph.last_used, shapes):
                raise CannotCompile(
                    f"{_MOST_GRAPHS} graphs for other shapes or states are in use", permanent=False
                )
            del trace.programs[place]
