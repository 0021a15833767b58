"""The CUDA graphs of one step: which calls get one, and which graph makes room for another."""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import Tensor, fx

from stepfn._backend_api import Batch, Cache, CannotCompile, CompileLog, Outline, prng

from ..recording.cache import Recordings
from ..recording.flat_step import FlatStep
from ..recording.signature import PackedState, StateForm
from ..recording.trace import Trace, Way
from ..tracing import dynamo
from ..tracing.guards import ends_with_call
from .graph import Graph, Inbox, addresses

_MOST_GRAPHS = 8
_MOST_FORMS = 256
_AT_ONCE = 2  # forms of batch that are traced without waiting to see if they come again


def _check(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    if dynamo.traced_python_random():
        raise CannotCompile("it draws random numbers on the host")
    if effect := dynamo.side_effect(but=ends_with_call):
        raise CannotCompile(effect)


@attrs.define
class Progress:
    """How far the calls of one trace have come: an ordinary one, a rehearsal, and then captures."""

    has_run: bool = False
    is_rehearsed: bool = False
    stream: prng.Stream | None = None  # that seeds its graphs, if they draw random numbers


class Captures(Recordings):
    patience = 200  # To evict sooner would capture over and over.

    def __init__(self, log: CompileLog) -> None:
        super().__init__(Way(Outline, _check), log)
        self._progress = WeakKeyDictionary[Trace, WeakKeyDictionary[StateForm, Progress]]()
        self.breaks_a_stage = False  # as an RNN does, or a gradient inside the loss
        self._met = Cache[list[None]](_MOST_FORMS)

    place = staticmethod(addresses)

    def admit(self, shapes: Hashable, known: set[Hashable]) -> None:
        is_new = shapes not in self._met
        self._met.use(shapes, list)
        if is_new and len(known) >= _AT_ONCE:
            raise CannotCompile("their shapes are new", permanent=False)
        self.make_room()

    def traced(self, trace: Trace, flat: FlatStep, inputs: list[Tensor], batch: Batch) -> None:
        if trace.has_numpy:
            raise CannotCompile("it reads a NumPy value in the batch")
        self._progress[trace], breaking = WeakKeyDictionary(), (*dynamo.RNNS, torch.autograd.grad)
        self.breaks_a_stage |= any(x.target in breaking for x in dynamo.all_nodes(trace.graph))

    def progress(self, trace: Trace, packed: PackedState) -> Progress:
        """Each of the equal models that share a trace has first passes of its own."""
        return self._progress[trace].setdefault(packed.form, Progress())

    def _graphs(self) -> list[tuple[Graph, Trace, Hashable]]:
        found = [(x, trace, place) for trace in self for place, x in trace.programs.items()]
        return [(x, trace, place) for x, trace, place in found if isinstance(x, Graph)]

    def has_graphs(self) -> bool:
        return bool(self._graphs())

    def inboxes_for(self, packed: PackedState) -> dict[int, Inbox]:
        alike = (x for x, trace, _ in self._graphs() if trace.form.key == packed.form.key)
        return next((graph.inboxes for graph in alike), {})

    def make_room(self) -> None:
        for graph, trace, place in self._graphs():
            if not graph.is_usable():
                del trace.programs[place]
        if len(graphs := self._graphs()) >= _MOST_GRAPHS:
            graph, trace, place = min(graphs, key=lambda x: x[0].last_used)
            if self.calls - graph.last_used < self.patience:
                raise CannotCompile(
                    f"{_MOST_GRAPHS} graphs for other shapes or states are in use", permanent=False
                )
            del trace.programs[place]
