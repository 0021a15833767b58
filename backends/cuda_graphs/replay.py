"""A recorded step, and the traffic between its fixed memory and the caller's tensors.

Donated buffers and frozen parameters are used where they lie, so a graph is tied to their
addresses. Every other input is copied in, and every output is copied out: the next replay writes
over the graph's own memory.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfn import Shared, Step, TrainState
from stepfn._backend_api import (
    Batch,
    FlatTree,
    Metrics,
    Scaler,
    Tree,
    check_devices,
    donated_buffers,
    needs_python,
    prng,
    pytree,
    recall,
    restock,
    storage,
    torch_private,
)

from .recorder import Recorder

_SMALL = 2**16  # elements; outputs up to this size leave in one copy per dtype


class Unreplayable(Exception):
    """Replaying this step's kernels would not do what the step does."""


def signature(state: TrainState, batch: Batch) -> Any:
    """What must be equal for two calls to share a graph, or `None` if this call can have none."""
    if not isinstance(state.flat_params, FlatTree):
        return None  # The step packs them, so the next call can.
    if needs_python(state):
        return None
    try:
        forms = _form(state.device_trees(), state.device), _form(batch, state.device)
    except _NoForm:
        return None
    except Unreplayable:
        check_devices(batch, state.device)
        raise
    # By identity, since each skeleton is audited once, and an audit reads values on the host.
    return id(state.skeleton), state.skeleton, state.scope, *forms


class _NoForm(Exception):
    pass


def _form(node: Any, device: torch.device) -> Any:
    if isinstance(node, Tensor):
        if node.requires_grad or node.layout != torch.strided:
            raise _NoForm
        if node.device != device:
            raise Unreplayable(f"a tensor of the batch or the state is on {node.device}")
        return node.shape, node.dtype
    if isinstance(node, FlatTree):
        if node.marked() or any(buffer.requires_grad for buffer in node.buffers):
            raise _NoForm
        return node.layout, node.scalars
    if isinstance(node, Shared):
        return Shared, _form(node.value, device)
    if (items := pytree.children(node)) is not None:
        rule = node.rule if isinstance(node, Scaler) else None
        return type(node), rule, *[(key, _form(child, device)) for key, child in items]
    if node is None or isinstance(node, int | float | str | torch.Size | torch.dtype):
        return type(node), node
    raise Unreplayable(f"the batch holds {pytree.summary(node)}")


def addresses(state: TrainState) -> Hashable:
    return tuple(tensor.data_ptr() for tensor in _pinned(state))


def _pinned(state: TrainState) -> list[Tensor]:
    fixed = state.skeleton.frozen - state.skeleton.tracked
    return donated_buffers(state) + [state.buffers[name] for name in fixed]


def _flatten(tree: Tree) -> list[Tensor]:
    parts = (
        _flatten(x.value) if isinstance(x, Shared) else storage(x) for x in pytree.leaves(tree)
    )
    return [tensor for part in parts for tensor in part]


def _refill(tree: Tree, tensors: Iterable[Tensor]) -> Tree:
    """The tree, with other tensors in the places of those that `_flatten` lists."""
    remaining = iter(tensors)

    def swap(leaf: Any) -> Any:
        if isinstance(leaf, Shared):
            return Shared(_refill(leaf.value, remaining))
        return restock(leaf, remaining)

    return pytree.map_leaves(swap, tree)


class Inbox:
    """The graph's own copy of an input."""

    def __init__(self, source: Tensor, large: bool) -> None:
        self.tensor = source.clone()
        self.large = large
        self._held: tuple[weakref.ref[Tensor], int] | None = None

    def fill(self, source: Tensor) -> None:
        """Copy a large tensor of the state, unless it is here already, as in an evaluation."""
        version = torch_private.version(source)
        if self._held is None or self._held[0]() is not source or self._held[1] != version:
            self.tensor.copy_(source)
            self._held = weakref.ref(source), version


class Replay:
    def __init__(
        self,
        recorder: Recorder,
        step: Step,
        state: TrainState,
        batch: Batch,
        others: Iterable["Replay"],
    ) -> None:
        self.stream: prng.Stream | None = None
        fields = state.device_trees()
        inputs, count = _flatten((fields, batch)), len(_flatten(fields))
        pinned = {id(tensor) for tensor in _pinned(state)}
        self.form = _form(fields, state.device)
        # Graphs for other shapes of batch share one copy of the state.
        shared = next((other.inboxes for other in others if other.form == self.form), {})
        self.inboxes: dict[int, Inbox] = {}
        for index, tensor in enumerate(inputs):
            if index < count and index in shared and id(tensor) not in pinned:
                self.inboxes[index] = shared[index]
            elif index >= count or id(tensor) not in pinned:
                self.inboxes[index] = Inbox(tensor, index < count and tensor.numel() > _SMALL)
        self._inputs = [
            self.inboxes[index].tensor if index in self.inboxes else tensor
            for index, tensor in enumerate(inputs)
        ]
        fields, batch = _refill((fields, batch), self._inputs)
        self._donated = donated_buffers(state)
        self._run, _ = recorder.record(lambda: self._record(step, state.evolve(**fields), batch))

    def _record(self, step: Step, state: TrainState, batch: Batch) -> None:
        new, metrics = step(state, batch)
        if _form(new.device_trees(), state.device) != self.form:
            raise Unreplayable("it changes the structure of the state")
        self._advance, self._metrics = new.rng - state.rng, recall(metrics)
        before, outputs = (
            _flatten(state.device_trees()),
            _flatten((new.device_trees(), self._metrics)),
        )
        donated = {id(tensor) for tensor in self._donated}
        # An output that a layer computed apart goes home, after all that may view it are safe.
        late = [i for i, x in enumerate(before) if id(x) in donated and outputs[i] is not x]
        if late:
            homes = {tensor.untyped_storage().data_ptr() for tensor in self._donated}
            outputs = [
                x.clone()
                if x.untyped_storage().data_ptr() in homes
                and (i >= len(before) or x is not before[i])
                else x
                for i, x in enumerate(outputs)
            ]
            for index in late:
                outputs[index] = before[index].copy_(outputs[index])
        self._count = len(outputs)
        self._kept = [i for i, tensor in enumerate(before) if outputs[i] is tensor]
        kept = set(self._kept)
        self._outbox = Outbox({i: x for i, x in enumerate(outputs) if i not in kept})

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        fields = state.device_trees()
        inputs = _flatten((fields, batch))
        small: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for index, inbox in self.inboxes.items():
            if inbox.large:
                inbox.fill(inputs[index])
            else:
                targets, sources = small.setdefault(inbox.tensor.dtype, ([], []))
                targets.append(inbox.tensor)
                sources.append(inputs[index])
        for targets, sources in small.values():
            torch_private.copy_all(targets, sources)
        if self.stream is not None:
            prng.seed_device(state.device, prng.derive(state.rng, self.stream))
        torch.autograd.graph.increment_version(self._donated)
        self._run()

        outputs = {index: inputs[index] for index in self._kept} | self._outbox.collect()
        fields, metrics = _refill(
            (fields, self._metrics), map(outputs.__getitem__, range(self._count))
        )
        if fields["params"] is state.flat_params and not state.scope.donate:
            fields["claim"] = state.claim  # It shares its trained tensors, so it shares their fate.
        return state.evolve(**fields, rng=state.rng + self._advance), state.publish(metrics)


class Outbox:
    """A graph's outputs. The small ones are gathered inside the graph, and leave together."""

    def __init__(self, outputs: dict[int, Tensor]) -> None:
        self._large = {i: x for i, x in outputs.items() if x.numel() > _SMALL or x.ndim > 1}
        by_dtype: dict[torch.dtype, list[int]] = {}
        for index in outputs.keys() - self._large.keys():
            by_dtype.setdefault(outputs[index].dtype, []).append(index)
        self._packets = [
            (indices, torch.cat([outputs[i].flatten() for i in indices]), _cutter(outputs, indices))
            for indices in by_dtype.values()
        ]

    def collect(self) -> dict[int, Tensor]:
        copies = {index: tensor.clone() for index, tensor in self._large.items()}
        for indices, packet, cut in self._packets:
            copies.update(zip(indices, cut(packet.clone()), strict=True))
        return copies


def _cutter(outputs: dict[int, Tensor], indices: list[int]) -> Callable[[Tensor], Sequence[Tensor]]:
    shapes = [outputs[index].shape for index in indices]
    if not any(shapes):
        return Tensor.unbind
    sizes = [shape.numel() for shape in shapes]
    return lambda packet: [
        x if s else x[0] for x, s in zip(packet.split(sizes), shapes, strict=True)
    ]
