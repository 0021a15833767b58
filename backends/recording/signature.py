"""What must be equal for two calls to share a recording, and a state as a few tensors."""

import copy
import enum
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from stepfn import TrainState
from stepfn._backend_api import (
    LR_SCALE,
    Batch,
    CannotCompile,
    Counters,
    FlatTree,
    Scaler,
    Skeleton,
    Tree,
    batch_tensors,
    counts_in,
    is_subclass,
    is_top_level,
    note_counts,
    ops,
    plain_parts,
    prng,
    pytree,
    restock,
    storage,
    torch_private,
)

_SMALL = 4096  # elements


class Place(enum.Enum):
    TRAINED = enum.auto()  # a flat buffer, which a donation writes over
    LOOSE = enum.auto()
    PACKET = enum.auto()  # with the other small ones of its dtype
    FROZEN = enum.auto()


class Frozen:
    """The frozen parameters, which pass from state to state as one object."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tuple(tensors)

    @functools.cached_property
    def addresses(self) -> bytes:
        """As bytes, since they keep their hash."""
        return repr([tensor.data_ptr() for tensor in in_memory(self.tensors)]).encode()


class PackedState(NamedTuple):
    form: "StateForm"
    tensors: Sequence[Tensor]  # the trained buffers, the loose tensors, and the packets
    frozen: Frozen
    first_rng: list[int]  # flattened, as it was when the state was packed
    draws: int  # since then
    counts: tuple[int, ...]  # of the calls of each `every`, which the host need not wait for

    def inputs(self) -> list[Tensor]:
        return [*self.tensors, *self.frozen.tensors]

    def rng_values(self, later: int = 0) -> list[int]:
        return [x + (self.draws + later) * (i % 2) for i, x in enumerate(self.first_rng)]

    def rng_offset(self) -> int:
        return self.first_rng[-1] + self.draws

    def shared_rng(self, later: int = 0) -> list[int]:
        """The one that a pass draws from, which all members of a stack share."""
        return (
            prng.joined(self.rng(later)).tolist() if self.form.members else self.rng_values(later)
        )

    def rng(self, later: int = 0) -> Tensor:
        return torch.tensor(self.rng_values(later), device="cpu").view(*self.form.members, 2)

    @property
    def device(self) -> torch.device:
        return self.form.device

    def trained(self) -> Sequence[Tensor]:
        return self.tensors[: self.form.trained]

    def without_trained(self) -> "PackedState":
        if self.tensors[0] is self.form.hollow_trained[0]:
            return self
        tensors = [*self.form.hollow_trained, *self.tensors[self.form.trained :]]
        return PackedState(self.form, tensors, *self[2:])

    def counters(self) -> Counters:
        return self.form.counters(self.tensors)

    def model(self) -> tuple[Sequence[Tensor], dict[str, Tensor]] | None:
        return self.form.model(self.tensors, self.frozen.tensors)

    def fields(self) -> dict[str, Any]:
        trees = self.form.fill(self.form.leaves(self.tensors, self.frozen.tensors))
        note_counts(trees["extras"], self.counts)
        return {**trees, "rng": self.rng()}


class StateForm:
    """All of a state but its values. Equal states share one, through `form_of`.

    Each has a place for `lr_scale`, so that its first use needs no other graph. Unless the form is
    `scaled`, that holds a 1 which the state does not show.
    """

    def __init__(
        self,
        state: TrainState,
        trees: dict[str, Tree],
        key: Hashable,
        leaves: Sequence[tuple[Place, Tensor]],
    ) -> None:
        self.skeleton, self.device = state._skeleton, state.device
        self.members = state.counters.steps.shape  # of a stack of states
        self.key = key  # which is equal for equal models
        self.scaled = LR_SCALE in state._extras
        self._hollow = restock(trees, [_hollow(x) for _, x in leaves])
        self._shapes = [x.shape for _, x in leaves]
        places = {p: [i for i, (own, _) in enumerate(leaves) if own is p] for p in Place}
        self._alone = places[Place.TRAINED] + places[Place.LOOSE]
        self._frozen = places[Place.FROZEN]
        self._packets = by_dtype([x for _, x in leaves], places[Place.PACKET])
        self._spots = {  # for a leaf in a packet: which tensor that is, and where in it
            index: (len(self._alone) + number, start)
            for number, packet in enumerate(self._packets)
            for index, start in zip(packet, self._starts(packet), strict=False)
        }
        self.trained = len(places[Place.TRAINED])
        self.size = len(self._alone) + len(self._packets)
        hollows = storage(self._hollow)
        self.hollow_trained = [hollows[index] for index in places[Place.TRAINED]]
        order = {id(x): index for index, x in enumerate(hollows)}
        self._counters = [order[id(x)] for x in self._hollow["counters"]]
        self.scale = order[id(storage(self._hollow["extras"][LR_SCALE])[0])]

    def like(self, skeleton: Skeleton, scaled: bool) -> "StateForm":
        """The same form for an equal model, with or without `lr_scale`."""
        twin = copy.copy(self)
        twin.skeleton, twin.scaled = skeleton, scaled
        return _forms.setdefault((id(skeleton), scaled, self.key), twin)

    @property
    def trees(self) -> dict[str, Tree]:
        """A state's fields, with no values."""
        return self.fill(storage(self._hollow))

    def _starts(self, packet: list[int]) -> Iterator[int]:
        return itertools.accumulate((self._shapes[i].numel() for i in packet), initial=0)

    def pack(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """The `tensors` of a `PackedState`, from those that `storage` lists."""
        packets = [torch.cat([leaves[i].flatten() for i in packet]) for packet in self._packets]
        return [leaves[index] for index in self._alone] + packets

    def repack(
        self, leaves: Sequence[Tensor], before: Sequence[Tensor], old: Sequence[Tensor]
    ) -> list[Tensor]:
        """`pack`, with those `old` packets in which no leaf has changed."""
        groups = [[index] for index in self._alone] + self._packets
        same = [all(leaves[i] is before[i] for i in group) for group in groups]
        return [old[n] if same[n] else new for n, new in enumerate(self.pack(leaves))]

    def frozen(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        return [leaves[index] for index in self._frozen]

    def leaves(
        self, tensors: Sequence[Tensor], frozen: Sequence[Tensor], wanted: range | None = None
    ) -> list[Tensor]:
        found = dict(zip(self._alone, tensors, strict=False))
        found.update(zip(self._frozen, frozen, strict=True))
        indices = wanted or range(len(self._shapes))
        return [found[i] if i in found else self._from_packet(tensors, i) for i in indices]

    def fill(self, leaves: Sequence[Tensor]) -> dict[str, Tree]:
        trees: dict[str, Tree] = restock(self._hollow, leaves)
        if not self.scaled:
            del trees["extras"][LR_SCALE]
        return trees

    def counters(self, tensors: Sequence[Tensor]) -> Counters:
        return Counters(*[self._from_packet(tensors, index) for index in self._counters])

    def model(
        self, tensors: Sequence[Tensor], frozen: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], dict[str, Tensor]] | None:
        params, names = self._hollow["params"], self._hollow["buffers"]
        if self.members or type(params) is not FlatTree:
            return None
        count = len(params.buffers)  # They are the first leaves, and the buffers are next.
        leaves = self.leaves(tensors, frozen, range(count, count + len(names))) if names else ()
        return tuple(tensors[:count]), dict(zip(names, leaves, strict=True))

    def _from_packet(self, tensors: Sequence[Tensor], index: int) -> Tensor:
        (number, start), shape = self._spots[index], self._shapes[index]
        packet = tensors[number]
        return packet.narrow(0, start, shape.numel()).view(shape) if shape else packet[start]


_forms: WeakValueDictionary[Hashable, StateForm] = WeakValueDictionary()


def form_of(state: TrainState, unit: Tensor | None = None) -> tuple[StateForm, list[Tensor]]:
    """With the state's tensors, as `storage` lists them. `unit` stands in for `lr_scale`."""
    trees, skeleton, device = state._device_trees(), state._skeleton, state.device
    extras = trees["extras"] = dict(trees["extras"])
    if (scale := extras.pop(LR_SCALE, unit)) is None:
        scale = torch.ones_like(state.counters.steps, dtype=ops.precise(device))
    extras[LR_SCALE] = scale
    survey = _Survey(device, skeleton.frozen - skeleton.tracked, [])
    key = skeleton, device, *[survey.describe(tree, field, None) for field, tree in trees.items()]
    # An equal model may hold other Python values.
    own = id(skeleton), LR_SCALE in state._extras, key
    form = _forms.get(own) or _forms.setdefault(own, StateForm(state, trees, key, survey.leaves))
    return form, [tensor for _, tensor in survey.leaves]


class _Survey(NamedTuple):
    """Not a recursive closure, which would hold the leaves until the garbage collector runs."""

    device: torch.device
    frozen: frozenset[str]
    leaves: list[tuple[Place, Tensor]]

    def describe(self, node: Tree, field: str, key: object) -> object:
        if isinstance(node, FlatTree):
            if node.marked():
                raise CannotCompile("a tensor of the state requires grad", permanent=False)
            place = Place.TRAINED if field in ("params", "opt_state") else Place.LOOSE
            return node.layout, *[self._take(buffer, place) for buffer in node.buffers]
        if isinstance(node, Tensor):
            if field == "buffers" and key in self.frozen:
                return self._take(node, Place.FROZEN)
            small = field == "counters" or (node.numel() <= _SMALL and node.is_contiguous())
            return self._take(node, Place.PACKET if small else Place.LOOSE)
        items = [(key, self.describe(x, field, key)) for key, x in pytree.children(node) or ()]
        return type(node), node.rule if isinstance(node, Scaler) else None, *items

    def _take(self, tensor: Tensor, place: Place) -> Hashable:
        if tensor.requires_grad:
            raise CannotCompile("a tensor of the state requires grad", permanent=False)
        # A CUDA graph uses a quantized weight where it lies. The CPU's graph would have to take it.
        is_pinned = place is Place.FROZEN and not tensor.is_cpu and is_subclass(tensor)
        if not (is_plain(tensor) or is_pinned) or tensor.device != self.device:
            raise CannotCompile(
                f"a tensor of the state is not a plain one on {self.device}", permanent=False
            )
        self.leaves.append((place, tensor))
        # The order of a graph's inputs goes by their places.
        strides = place is Place.PACKET or tensor.stride()
        return place, tensor.shape, tensor.dtype, strides, is_pinned and type(tensor)


def pack(state: TrainState) -> PackedState:
    """It raises `CannotCompile` for a call that needs the step's Python."""
    if not is_top_level(state):
        raise CannotCompile(
            "it is timed, may ask for more data, or is called from another combinator",
            permanent=False,
        )
    if isinstance(state._packed, PackedState):
        return state._packed
    form, leaves = form_of(state)
    rng = state.rng.flatten().tolist()
    counts = counts_in(state._extras)
    return PackedState(form, form.pack(leaves), Frozen(form.frozen(leaves)), rng, 0, counts)


def is_plain(tensor: Tensor) -> bool:
    ours = type(tensor) is Tensor or torch_private.is_stand_in(tensor)
    return ours and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_conj())


def in_memory(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, with its parts in place of each that is made of others."""
    return [
        part
        for x in tensors
        for part in (pytree.tensors(plain_parts(x)) if is_subclass(x) else (x,))
    ]


def by_dtype(tensors: Sequence[Tensor], indices: Iterable[int]) -> list[list[int]]:
    """The indices, grouped by the dtypes of their tensors."""
    groups: dict[torch.dtype, list[int]] = {}
    for index in indices:
        groups.setdefault(tensors[index].dtype, []).append(index)
    return list(groups.values())


def _hollow(tensor: Tensor) -> Tensor:
    """Something that `restock` takes for a tensor, and that holds no memory or trace."""
    with torch_private.outside_any_trace():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def batch_form(batch: Batch, device: torch.device) -> Hashable:
    """Only that of its tensors. Of all else in it, the guards know what the step has read."""
    arrays = [x for x in pytree.leaves(batch) if isinstance(x, np.ndarray | np.generic)]
    if any(x.dtype.kind in "OSUMm" for x in arrays):
        raise CannotCompile("the batch has a NumPy array that is not of numbers", permanent=False)
    tensors = batch_tensors(batch)
    for x in tensors:
        if x.requires_grad:
            raise CannotCompile("a tensor of the batch requires grad", permanent=False)
        if x.device != device:
            raise CannotCompile(f"a tensor of the batch is on {x.device}", permanent=False)
        if not is_plain(x) or x.is_neg():
            raise CannotCompile("a tensor of the batch is not a plain one", permanent=False)
    return tuple((x.shape, x.stride(), x.dtype) for x in tensors)
