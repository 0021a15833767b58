"""A captured step, and the traffic between its fixed memory and the caller's tensors.

Donated buffers and frozen parameters are used where they lie, so a graph is tied to their
addresses, though it does not keep them alive. Every other input is copied in, and every output is
copied out: the next replay writes over the graph's own memory.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence

import attrs
import torch
from torch import Tensor

from stepfn import Step, TrainState
from stepfn._backend_api import (
    Batch,
    Cache,
    CannotCompile,
    Rehearsal,
    Result,
    Schedule,
    prng,
    torch_private,
)

from ..recording.flat_step import FlatStep, StepRun, result_of
from ..recording.signature import PackedState, by_dtype, fill_batch
from .recorder import Recorder

_SMALL = 2**16  # elements; tensors up to this size travel together, in one copy per dtype


def addresses(packed: PackedState, donate: bool) -> Hashable:
    return packed.frozen.addresses, *[x.data_ptr() for x in (packed.trained() if donate else ())]


class Inbox:
    """The graph's own copy of an input."""

    def __init__(self, source: Tensor) -> None:
        self.tensor = source.clone()
        self._held: tuple[weakref.ref[Tensor], int] | None = None

    def fill(self, source: Tensor) -> None:
        """Copy a large tensor of the state, unless it is here already, as in an evaluation."""
        held = self._held
        if held is None or held[0]() is not source or held[1] != torch_private.version(source):
            self.tensor.copy_(source)
            self.equals(source)

    def equals(self, other: Tensor | None) -> None:
        self._held = None if other is None else (weakref.ref(other), torch_private.version(other))


class Graph:
    def __init__(
        self,
        recorder: Recorder,
        step: Step,
        state: TrainState,
        packed: PackedState,
        batch: tuple[Batch, Sequence[Tensor]],
        donate: bool,
        inboxes: dict[int, Inbox],
    ) -> None:
        """`inboxes` are those of the state, which graphs for other shapes of batch share.

        A state that is not donated is updated in its inboxes, if its scope says so.
        """
        own, first = packed.inputs(), packed.form.trained if donate else 0
        pinned = [*own[:first], *packed.frozen.tensors]
        self._pinned = [weakref.ref(tensor.untyped_storage()) for tensor in pinned]
        self.inboxes, self._donate = inboxes, donate
        for index in range(first, packed.form.size):
            own[index] = (inboxes.get(index) or inboxes.setdefault(index, Inbox(own[index]))).tensor
        inputs = [*own, *[tensor.clone() for tensor in batch[1]]]
        self._large = [i for i in inboxes if inputs[i].numel() > _SMALL]
        copied = [*(inboxes.keys() - self._large), *range(len(own), len(inputs))]
        self._copies = [(group, [inputs[i] for i in group]) for group in by_dtype(inputs, copied)]
        homes = {tensor.untyped_storage().data_ptr() for tensor in own[: packed.form.trained]}

        def apart(tensor: Tensor) -> Tensor:
            return tensor.clone() if tensor.untyped_storage().data_ptr() in homes else tensor

        def run(given: TrainState, tensors: Sequence[Tensor]) -> StepRun:
            new, metrics = step(given, fill_batch(batch[0], tensors))
            moves = (new.rng - given.rng).view(-1, 2).tolist()
            if moves != [[0, draws := moves[0][1]]] * len(moves):
                raise CannotCompile("it changes the seed in state.rng")
            return StepRun(new, new._recall(metrics), draws, in_place=given._scope.donate)

        flat = FlatStep(state, packed, apart)
        self._launch, self._outbox = recorder.record(lambda: Outbox(flat(run, inputs)))
        self._plan = flat.plan
        if state._scope.donate and not flat.plan.written:
            raise CannotCompile("it changes the structure of the state")

    def is_usable(self) -> bool:
        return all(memory() is not None for memory in self._pinned)

    def __call__(self, state: TrainState, packed: PackedState, batch: list[Tensor]) -> Result:
        found = [*packed.tensors, *packed.frozen.tensors, *batch]
        for index in self._large:
            self.inboxes[index].fill(found[index])
        for group, targets in self._copies:
            torch_private.copy_all(targets, [found[index] for index in group])
        own = () if self._donate else range(self._plan.written)
        for index in own:
            self.inboxes[index].equals(None)
        self._launch()
        for index in own:
            found[index] = self.inboxes[index].tensor.clone()
        result = result_of(self._plan, state, packed, found + self._outbox.collect())
        for index in own:
            self.inboxes[index].equals(found[index])
        return result


class Outbox:
    """A graph's outputs. The small ones are gathered inside the graph, and leave together."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        alone = [i for i, x in enumerate(outputs) if x.numel() > _SMALL or x.ndim > 1]
        self._alone = [outputs[index] for index in alone]
        groups = by_dtype(outputs, [i for i in range(len(outputs)) if i not in alone])
        self._packets = [
            (torch.cat([outputs[i].flatten() for i in group]), _cutter([outputs[i] for i in group]))
            for group in groups
        ]
        collected = [*alone, *[index for group in groups for index in group]]
        self._order = sorted(range(len(collected)), key=collected.__getitem__)

    def collect(self) -> list[Tensor]:
        copies = [tensor.clone() for tensor in self._alone]
        for packet, cut in self._packets:
            copies += cut(packet.clone())
        return [copies[index] for index in self._order]


def _cutter(parts: Sequence[Tensor]) -> Callable[[Tensor], Sequence[Tensor]]:
    shapes, sizes = [part.shape for part in parts], [part.numel() for part in parts]
    if not any(shapes):
        return Tensor.unbind
    return lambda packet: [
        x if shape else x[0]
        for x, shape in zip(packet.split_with_sizes(sizes), shapes, strict=True)
    ]


_MOST_GRAPHS = 8
_MOST_FORMS = 256
_IDLE_CALLS = 200  # before a graph makes room; evicting sooner would capture over and over
_MOST_NEW = 16  # forms in a row


@attrs.define
class Captured:
    graph: Graph
    stream: prng.Stream | None  # that seeds it, if it draws random numbers
    model: Hashable  # which is equal for the graphs that can share inboxes
    schedule: Schedule  # of its trials
    rehearsal: Rehearsal
    last_used: int = 0  # by the cache's count of calls


class GraphCache:
    def __init__(self) -> None:
        self.graphs: dict[Hashable, Captured] = {}
        # With what a rehearsal has found, after one.
        self._met = Cache[list[prng.Stream | None]](_MOST_FORMS)
        self._calls = self._new_in_a_row = 0

    def get(self, key: Hashable) -> Captured | None:
        self._calls += 1
        if (captured := self.graphs.get(key)) is not None:
            captured.last_used, self._new_in_a_row = self._calls, 0
        return captured

    def add(self, key: Hashable, captured: Captured) -> None:
        self.graphs[key], captured.last_used = captured, self._calls

    def inboxes_for(self, model: Hashable) -> dict[int, Inbox]:
        return next((x.graph.inboxes for x in self.graphs.values() if x.model == model), {})

    def clear(self) -> None:
        self.graphs.clear()
        self._met.clear()

    def findings(self, form: Hashable) -> list[prng.Stream | None]:
        return self._met.use(form, list)

    def has_met(self, form: Hashable) -> bool:
        known = form in self._met
        self.findings(form)
        self._new_in_a_row = 0 if known else self._new_in_a_row + 1
        if self._new_in_a_row >= _MOST_NEW:
            raise CannotCompile(
                "batch after batch has new shapes, strings or numbers", permanent=False
            )
        return known

    def make_room(self) -> None:
        self.graphs = {key: x for key, x in self.graphs.items() if x.graph.is_usable()}
        if len(self.graphs) >= _MOST_GRAPHS:
            oldest = min(self.graphs, key=lambda key: self.graphs[key].last_used)
            if self._calls - self.graphs[oldest].last_used < _IDLE_CALLS:
                raise CannotCompile(
                    f"{_MOST_GRAPHS} graphs for other shapes or states are in use", permanent=False
                )
            del self.graphs[oldest]
