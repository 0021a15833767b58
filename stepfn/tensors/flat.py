"""Trees shaped like the parameters, held as one flat buffer per dtype.

Each parameter fills whole rows of `ROW` elements, padded with zeros. A tree with one scalar per
parameter (Adam's step count, "was it used?") has the same rows and one column. Elementwise code
therefore reads the same on a leaf and on a buffer, and costs the same for 10 tensors or 1,000.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.compat.devices import device_ops
from stepfn.errors import StateError
from stepfn.tensors import pytree
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import ShardInfo, ShardSpec, full_tensor

ROW = 256
_MOST_CONSTANTS = 64

T = TypeVar("T")
Kinds = dict[str, int]  # by the name of a parameter


class Slot(NamedTuple):
    """Where one parameter lies in its buffer."""

    leaf: int
    rows: int
    size: int
    shape: tuple[int, ...]  # in memory order
    order: tuple[int, ...] | None  # the dimensions in memory order, if the leaf is not contiguous


def _slot(index: int, leaf: Tensor) -> Slot:
    order = None
    if not leaf.is_contiguous():
        order = tuple(sorted(range(leaf.ndim), key=lambda dim: -leaf.stride()[dim]))
    shape = tuple(leaf.shape if order is None else leaf.permute(order).shape)
    return Slot(index, max(1, -(-leaf.numel() // ROW)), leaf.numel(), shape, order)


class Layout:
    """How a tree of parameters maps to buffers. Equal trees share one, through `layout_of`.

    With a `cut`, the buffers hold this rank's parts, and `like` still has the whole shapes.
    """

    def __init__(self, params: Tree, spec: ShardSpec | None) -> None:
        self.like = pytree.map_leaves(lambda leaf: _hollow(leaf, spec is None), params)
        self.shard_spec = spec
        self.bytes = sum(leaf.nbytes for leaf in pytree.leaves(self.like))
        self.shapes = [leaf.shape for leaf in pytree.leaves(params)]
        self.shard_infos = [
            ShardInfo(tuple(shape)) if spec is None else spec.info(index, shape)
            for index, shape in enumerate(self.shapes)
        ]
        self.paths = [path for path, _ in pytree.walk(params)]
        self.names = [".".join(map(str, path)) for path in self.paths]
        groups: dict[torch.dtype, list[Slot]] = {}
        for index, leaf in enumerate(pytree.leaves(params)):
            if spec is not None:
                leaf = torch.empty(spec.padded(index, leaf.shape), dtype=leaf.dtype, device="meta")
            groups.setdefault(leaf.dtype, []).append(_slot(index, leaf))
        self.dtypes = list(groups)
        self.groups = list(groups.values())
        self._constants: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return layout_of, (self.like, self.shard_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self

    def unflatten(self, leaves: Sequence[object]) -> Tree:
        remaining = iter(leaves)
        return pytree.map_leaves(lambda _: next(remaining), self.like)

    def flatten(self, tree: Tree) -> list[Tensor]:
        """The tree's leaves in this layout's order, whatever the order of its dicts."""
        found = dict(pytree.walk(tree))
        return [self.part(index, found[path]) for index, path in enumerate(self.paths)]

    def part(self, index: int, leaf: Tensor) -> Tensor:
        """What this rank holds of a leaf. A scalar per parameter is not sharded."""
        if self.shard_spec is None:
            return leaf
        return self.shard_spec.part(index, leaf) if leaf.ndim else full_tensor(leaf)

    def dressed(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """The leaves as a model and its user see them."""
        if (spec := self.shard_spec) is None:
            return parts
        return [spec.dress(index, part, self.shapes[index]) for index, part in enumerate(parts)]

    def matches(self, tree: Tree) -> bool:
        """Whether the tree has the parameters' structure."""
        if isinstance(tree, FlatTree):
            return True
        found = dict(pytree.walk(tree))
        return len(found) == len(self.paths) and all(
            isinstance(found.get(path), Tensor) for path in self.paths
        )

    def params(self, tree: Tree) -> "FlatTree":
        """A state's parameters, packed, after a check that they are this layout's."""
        if isinstance(tree, FlatTree) and tree.layout is self:
            if not isinstance(tree, LooseTree) and tree.buffers[0].ndim > 2:
                raise StateError(
                    "This state is a stack of several. Run it with vmap(step), or take its "
                    "members apart with unstack(state)."
                )
            return tree.current()
        tree = unpack(tree)
        if fault := pytree.mismatch("state.params", tree, self.like):
            raise StateError(f"{fault}: these are the parameters of another model.")
        leaves = self.flatten(tree)
        for path, leaf in zip(self.paths, leaves, strict=True):
            if leaf.device != leaves[0].device:
                name = pytree.describe("state.params", path)
                raise StateError(f"{name} is on {leaf.device}, but others on {leaves[0].device}.")
        return self.pack(leaves, leaves[0].device)

    def alike(self, name: str, tree: Tree) -> "FlatTree":
        """A tree with the parameters' shapes and any dtypes, packed."""
        if isinstance(tree, FlatTree) and tree.layout is self:
            return tree.current()
        tree = unpack(tree)
        if fault := pytree.mismatch(name, tree, self.like, dtypes=False):
            raise StateError(f"{fault}: it must be shaped like state.params.")
        leaves = self.flatten(tree)
        packed = self.pack(leaves, leaves[0].device)
        dtypes = [leaves[slots[0].leaf].dtype for slots in self.groups]
        return FlatTree(
            self, [x.to(dtype) for x, dtype in zip(packed.buffers, dtypes, strict=True)]
        )

    def pack(self, leaves: Sequence[Tensor | None], device: torch.device) -> "FlatTree":
        """Copy leaves with the parameters' shapes into new buffers. `None` stands for zeros."""
        buffers = []
        for slots, pads in zip(self.groups, self._padding(device), strict=True):
            pieces = []
            for slot, pad in zip(slots, pads, strict=True):
                leaf = leaves[slot.leaf]
                if leaf is None:
                    pieces.append(pad.new_zeros(slot.size))
                else:
                    leaf = leaf.permute(slot.order) if slot.order else leaf
                    pieces.append(leaf if leaf.ndim == 1 else leaf.flatten())
                if slot.size < slot.rows * ROW:
                    pieces.append(pad)
            buffers.append(torch.cat(pieces).view(-1, ROW))
        return FlatTree(self, buffers)

    def pack_scalars(self, leaves: Sequence[Tensor]) -> "FlatTree":
        """Copy one scalar per parameter into new buffers."""
        columns = [
            torch.cat([leaves[slot.leaf].expand(slot.rows, 1) for slot in slots])
            for slots in self.groups
        ]
        return FlatTree(self, columns)

    def zeros(self, device: torch.device, wide: bool = False) -> "FlatTree":
        return FlatTree(self, [buffer.zero_() for buffer in self._new(device, wide)])

    def empty(self, device: torch.device) -> "FlatTree":
        return self.blank(self._new(torch.device("meta"), False), device)

    def _new(self, device: torch.device, wide: bool) -> list[Tensor]:
        rows = [sum(slot.rows for slot in slots) for slots in self.groups]
        dtypes = [torch.promote_types(d, torch.float32) if wide else d for d in self.dtypes]
        return [
            torch.empty(n, ROW, dtype=d, device=device) for n, d in zip(rows, dtypes, strict=True)
        ]

    def blank(self, like: Sequence[Tensor], device: torch.device) -> "FlatTree":
        """New buffers like these, of which only the padding is written."""
        buffers = [
            (torch.zeros_like if self.shard_spec else torch.empty_like)(x, device=device)
            for x in like
        ]
        for buffer, slots in zip(buffers, self.groups, strict=True):
            ends = itertools.accumulate(slot.rows for slot in slots)
            torch_private.zero_all([buffer[..., end - 1, :] for end in ends])
        return FlatTree(self, buffers)

    def flags(self, values: tuple[bool, ...], device: torch.device, use: str = "") -> "FlatTree":
        """One bool per parameter, as a constant that must not be written.

        Each `use` gets its own: a compiled stage is tied to which of its inputs are the same.
        """

        def columns(device: torch.device) -> tuple[Tensor, ...]:
            if False not in values:  # which a compiler folds away
                rows = [sum(slot.rows for slot in slots) for slots in self.groups]
                return tuple(torch.ones(n, 1, dtype=torch.bool, device=device) for n in rows)
            no, yes = (torch.full((), value, device=device) for value in (False, True))
            return self.pack_scalars([yes if value else no for value in values]).buffers

        def build() -> FlatTree:
            flags = FlatTree(self, device_ops(device).constants(columns, device))
            if not torch_private.is_compiling():
                flags.kinds = dict(zip(self.names, values, strict=True))
            return flags

        return constant(self._constants, (values, device, use), build)

    def shares(self, device: torch.device) -> "FlatTree":
        """For each parameter, one over the count of ranks that hold the same part of it."""
        assert self.shard_spec is not None
        shares = self.shard_spec.shares
        return constant(
            self._constants,
            (device, "shares"),
            lambda: self.pack_scalars([torch.full((), share, device=device) for share in shares]),
        )

    def _padding(self, device: torch.device) -> list[list[Tensor]]:
        def pads(device: torch.device) -> list[list[Tensor]]:
            rows = [torch.zeros(ROW, dtype=dtype, device=device) for dtype in self.dtypes]
            return [
                [row[: slot.rows * ROW - slot.size] for slot in slots]
                for row, slots in zip(rows, self.groups, strict=True)
            ]

        return constant(self._constants, device, lambda: device_ops(device).constants(pads, device))


def constant(table: MutableMapping[Any, Any], key: Any, build: Callable[[], T]) -> T:
    """`remembered`, but a graph makes its own, which is then no input and needs no guard."""
    return build() if torch_private.is_compiling() else remembered(table, key, build)


def remembered(table: MutableMapping[Any, T], key: Any, build: Callable[[], T]) -> T:
    """`table[key]`, which is built on first use. Tensors that a trace makes must not outlive it."""
    if key not in table:
        made = build()
        if torch_private.tracing() or len(table) >= _MOST_CONSTANTS:
            return made  # Nothing is evicted: a captured graph may point at it.
        table[key] = made
    return table[key]


_layouts: WeakValueDictionary[Hashable, Layout] = WeakValueDictionary()


def layout_of(params: Tree, spec: ShardSpec | None = None) -> Layout:
    key = _signature(params), spec
    return _layouts.get(key) or _layouts.setdefault(key, Layout(params, spec))


def _hollow(leaf: Tensor, with_strides: bool) -> Tensor:
    if with_strides and device_ops(leaf.device).has_views:
        return torch.empty_like(leaf, device="meta")
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")


def _signature(tree: Tree) -> Any:
    items = pytree.children(tree)
    if items is None:
        return _slot(0, tree), tree.dtype
    return type(tree), tuple((key, _signature(child)) for key, child in items)


class FlatTree(pytree.Opaque):
    """A tree shaped like the parameters. Its leaves are views, made only when asked for."""

    # Of flags on a device, what the host knows: parameters of one kind have equal flags. The kinds
    # of constant flags are their values.
    kinds: Kinds | None = None

    def __init__(self, layout: Layout, buffers: Sequence[Tensor]) -> None:
        self.layout = layout
        self.buffers = tuple(buffers)
        self._views: list[Tensor] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return FlatTree, (self.layout, self.buffers)

    @property
    def device(self) -> torch.device:
        return self.buffers[0].device

    @property
    def scalars(self) -> bool:
        return self.buffers[0].shape[-1] == 1

    @property
    def requires_grad(self) -> bool:
        """Of a buffer, or of a view that someone has marked."""
        views = None if torch_private.is_compiling() else self._views
        return True in [x.requires_grad for x in (*self.buffers, *(views or ()))]

    def alike_as(self, *sources: "FlatTree") -> "FlatTree":
        """These flags, noted as made from the others by one rule for all parameters."""
        if not torch_private.is_compiling():
            self.kinds = joint_kinds([source.kinds for source in sources])
        return self

    def current(self) -> "FlatTree":
        """This tree, packed anew if someone has called `requires_grad_()` on one of its views."""
        return self.refill(self.leaves()) if self.marked() else self

    def marked(self) -> bool:
        return self.requires_grad and True not in [x.requires_grad for x in self.buffers]

    def refill(self, leaves: Sequence[Tensor]) -> "FlatTree":
        """Other leaves, packed as these are."""
        if self.scalars:
            return self.layout.pack_scalars(leaves)
        return self.layout.pack(leaves, leaves[0].device)

    def leaves(self) -> list[Tensor]:
        if torch_private.tracing() or True in [x.requires_grad for x in self.buffers]:
            return self._split()
        if self._views is None:
            if not device_ops(self.device).has_views:
                return self._split()
            with devices.trainable_results():
                self._views = self._split()
        return self._views

    def tree(self) -> Tree:
        leaves = self.leaves()
        return self.layout.unflatten(leaves if self.scalars else self.layout.dressed(leaves))

    def wholes(self) -> list[Tensor]:
        """The leaves with all their values. If they are cut, all ranks must ask."""
        return [full_tensor(leaf) for leaf in self.layout.dressed(self.leaves())]

    def _split(self) -> list[Tensor]:
        views: dict[int, Tensor] = {}
        scalars = self.scalars
        for buffer, slots in zip(self.buffers, self.layout.groups, strict=True):
            flat = buffer.flatten(-2)  # A stack of states has one more dimension in front.
            starts = itertools.accumulate([0] + [slot.rows for slot in slots[:-1]])
            for slot, start in zip(slots, starts, strict=True):
                views[slot.leaf] = flat[..., start] if scalars else _view(flat, start * ROW, slot)
        return [views[index] for index in range(len(views))]


class LooseTree(FlatTree):
    """A module's own parameters, where they lie. Only work that needs buffers packs a copy."""

    def __init__(self, layout: Layout, params: Sequence[Tensor]) -> None:
        self.layout, self.params = layout, params

    @property
    def buffers(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return self.layout.pack(self.leaves(), self.device).buffers

    @property
    def device(self) -> torch.device:
        return self.params[0].device

    scalars = requires_grad = False

    def leaves(self) -> list[Tensor]:
        return [param.detach() for param in self.params]


def joint_kinds(each: Sequence[Kinds | None]) -> Kinds | None:
    """Two parameters are of one kind if they are so in each of these."""
    known = [kinds for kinds in each if kinds is not None]
    if len(known) < len(each):
        return None
    if all(kinds == known[0] for kinds in known[1:]):
        return known[0]
    numbers: dict[tuple[int, ...], int] = {}
    return {x: numbers.setdefault(tuple(own[x] for own in known), len(numbers)) for x in known[0]}


def _view(flat: Tensor, start: int, slot: Slot) -> Tensor:
    view = flat.narrow(-1, start, slot.size)
    if len(slot.shape) != 1:
        view = view.view((*flat.shape[:-1], *slot.shape))
    if slot.order is None:
        return view
    front = flat.ndim - 1
    order = [front + slot.order.index(dim) for dim in range(len(slot.order))]
    return view.permute([*range(front), *order])


def unpack(tree: Tree) -> Tree:
    """The tree as users see it: ordinary containers all the way down."""
    return pytree.map_leaves(lambda leaf: leaf.tree() if isinstance(leaf, FlatTree) else leaf, tree)


def storage(tree: Tree) -> list[Tensor]:
    """The tensors that hold a tree's values: buffers where it is packed, leaves elsewhere."""
    found: list[Tensor] = []
    for leaf in pytree.leaves(tree):
        if isinstance(leaf, FlatTree):
            found.extend(leaf.buffers)
        elif isinstance(leaf, Tensor):
            found.append(leaf)
    return found


def restock(tree: Tree, tensors: Iterable[Tensor]) -> Tree:
    """The tree, with other tensors in the places of those that `storage` lists."""
    remaining = iter(tensors)

    def swap(leaf: Any) -> Any:
        if isinstance(leaf, FlatTree):
            buffers = [next(remaining) for _ in leaf.buffers]
            same = all(a is b for a, b in zip(buffers, leaf.buffers, strict=True))
            return leaf if same else FlatTree(leaf.layout, buffers)
        return next(remaining) if isinstance(leaf, Tensor) else leaf

    return pytree.map_leaves(swap, tree)


MISFIT = object()


def pack_like(form: Tree, tree: Tree) -> Tree:
    if isinstance(form, FlatTree):
        is_packed = isinstance(tree, FlatTree) and tree.layout is form.layout
        if is_packed and tree.scalars == form.scalars:
            return tree.current()
        if pytree.mismatch("", unpack(tree), form.tree()):
            return MISFIT
        return form.refill(form.layout.flatten(unpack(tree)))
    wanted, tree = pytree.children(form), tree.tree() if isinstance(tree, FlatTree) else tree
    if wanted is None:
        return MISFIT if pytree.mismatch("", tree, form) else tree
    found = pytree.children(tree)
    if found is None or len(found) != len(wanted):
        return MISFIT
    by_key = dict(found)
    parts = [pack_like(part, by_key[key]) if key in by_key else MISFIT for key, part in wanted]
    if any(part is MISFIT for part in parts):
        return MISFIT
    is_same = type(tree) is type(form) and list(by_key) == [key for key, _ in wanted]
    if is_same and all(part is old for part, (_, old) in zip(parts, found, strict=True)):
        return tree
    return pytree.rebuild(form, parts)
