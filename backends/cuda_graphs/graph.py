"""A captured step, and the traffic between its fixed memory and the caller's tensors.

Donated buffers, frozen parameters and tensors that the loss closes over are used where they lie, so
a graph is tied to their addresses, though it does not keep them alive. Every other input is copied
in, and every output is copied out: the next replay writes over the graph's own memory.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from stepfn import Step, TrainState
from stepfn._backend_api import (
    CannotCompile,
    Result,
    hold_interrupts,
    map_batch,
    note_counts,
    prng,
    torch_private,
)

from ..recording.flat_step import FlatStep, Program, StepRun, result_of
from ..recording.signature import PackedState, by_dtype, in_memory
from ..recording.trace import Trace
from ..tracing.capture import Arguments
from .recorder import Recorder

_SMALL = 2**16  # elements; tensors up to this size travel together, in one copy per dtype


def addresses(trace: Trace, packed: PackedState, scope: Arguments, donate: bool) -> Hashable:
    """With the batch's shapes, and the values of tensors on the host, which are constants too."""
    places: list[Hashable] = [x.data_ptr() for x in (packed.trained() if donate else ())]
    for x in in_memory(trace.closed_over(scope)):
        places.append(repr(x.tolist()) if x.is_cpu else x.data_ptr())
    return shapes_in(trace, scope), packed.form.scaled, packed.frozen.addresses, *places


def shapes_in(trace: Trace, scope: Arguments) -> Hashable:
    return tuple([(x.shape, x.stride(), x.dtype) for x in trace.from_batch(scope)])


class Inbox:
    """The graph's own copy of an input."""

    def __init__(self, source: Tensor) -> None:
        self.tensor = source.clone()
        self._held: tuple[weakref.ref[Tensor], int] | None = None

    def fill(self, source: Tensor) -> None:
        """Copy a tensor of the state, unless it is here already, as in an evaluation."""
        held = self._held
        if held is None or held[0]() is not source or held[1] != torch_private.version(source):
            self.tensor.copy_(source)
            self.equals(source)

    def equals(self, other: Tensor | None) -> None:
        self._held = None if other is None else (weakref.ref(other), torch_private.version(other))


class Graph(Program):
    serves_first_steps = False

    def __init__(
        self,
        recorder: Recorder,
        step: Step,
        state: TrainState,
        packed: PackedState,
        call: tuple[Trace, Arguments, bool],
        inboxes: dict[int, Inbox],
        stream: prng.Stream | None,
    ) -> None:
        """`call` has the trace that vouches for the graph, its scope, and whether it donates.

        `inboxes` are those of the state, which graphs for other shapes of batch share. A state that
        is not donated is updated in them, if its scope says so. `stream` seeds the graph.
        """
        (trace, scope, donate), self._stream = call, stream
        own, first = packed.inputs(), packed.form.trained if donate else 0
        pinned = [*own[:first], *packed.frozen.tensors, *trace.closed_over(scope)]
        pinned, self._batch = [x for x in in_memory(pinned) if not x.is_cpu], trace.from_batch
        self._pinned = [weakref.ref(tensor.untyped_storage()) for tensor in pinned]
        self.inboxes, self._donate = inboxes, donate
        for index in range(first, packed.form.size):
            own[index] = (inboxes.get(index) or inboxes.setdefault(index, Inbox(own[index]))).tensor
        places = {id(tensor): tensor.clone() for tensor in self._batch(scope)}
        inputs = [*own, *[places[id(tensor)] for tensor in self._batch(scope)]]
        homes = {tensor.untyped_storage().data_ptr() for tensor in own[: packed.form.trained]}

        def apart(tensor: Tensor) -> Tensor:
            return tensor.clone() if tensor.untyped_storage().data_ptr() in homes else tensor

        def run(given: TrainState, tensors: Sequence[Tensor]) -> StepRun:
            note_counts(given._extras, packed.counts)
            new, metrics = step(given, map_batch(scope["batch"], lambda x: places.get(id(x), x)))
            moves = (new.rng - given.rng).view(-1, 2).tolist()
            if moves != [[0, draws := moves[0][1]]] * len(moves):
                raise CannotCompile("it changes the seed in state.rng")
            return StepRun(new, new._recall(metrics), draws, in_place=given._scope.donate)

        flat = FlatStep(state, packed)
        self._launch, self._outbox = recorder.record(
            lambda: Outbox(flat(run, trace.ticks, apart, inputs))
        )
        super().__init__(flat.plan)
        kept = [
            i for i, source in enumerate(flat.plan.tensors) if source == i >= packed.form.trained
        ]
        self._seldom_new = [i for i in inboxes if inputs[i].numel() > _SMALL or i in kept]
        self._always_new = inboxes.keys() - self._seldom_new
        copied = [*self._always_new, *range(len(own), len(inputs))]
        self._copies = [(group, [inputs[i] for i in group]) for group in by_dtype(inputs, copied)]
        if state._scope.donate and not flat.plan.written:
            raise CannotCompile("it changes the structure of the state")

    def is_usable(self) -> bool:
        return all(memory() is not None for memory in self._pinned)

    def __call__(self, state: TrainState, packed: PackedState, scope: Arguments) -> Result:
        with prng.LOCK:
            if self._stream is None:
                return self._replay(state, packed, scope)
            seed = prng.derive(packed.rng_values(), self._stream)
            with prng.device_generator(packed.device, seed):
                return self._replay(state, packed, scope)

    def on_a_copy(
        self, real: PackedState, scope: Arguments, state: TrainState, packed: PackedState
    ) -> Result:
        """A donating graph knows only the real buffers, which are lent to it."""
        if not self._donate:
            return self(state, packed, scope)
        homes = [x.data for x in real.trained()]  # with versions of their own
        saved = [x.clone() for x in homes]
        hold_interrupts()
        try:
            torch_private.copy_all(homes, [*packed.trained()])
            lent = packed._replace(tensors=[*homes, *packed.tensors[len(homes) :]])
            new, metrics = self(state, lent, scope)
            return new.clone(), metrics
        finally:
            torch_private.copy_all(homes, saved)

    def _replay(self, state: TrainState, packed: PackedState, scope: Arguments) -> Result:
        found = [*packed.tensors, *packed.frozen.tensors, *self._batch(scope)]
        for index in self._seldom_new:
            self.inboxes[index].fill(found[index])
        for index in self._always_new:
            self.inboxes[index].equals(None)
        for group, targets in self._copies:
            torch_private.copy_all(targets, [found[index] for index in group])
        own = () if self._donate else range(self.plan.written)
        for index in own:
            self.inboxes[index].equals(None)
        self._launch()
        for index in own:
            found[index] = self.inboxes[index].tensor.clone()
        result = result_of(self.plan, state, packed, found + self._outbox.collect())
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
