"""Parameters by name: choosing them by patterns, and taking them out of a tree."""

import functools
import itertools
import re
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepfn.errors import ArgumentError
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout, LooseTree, layout_of, unpack
from stepfn.tensors.pytree import Tree


def as_patterns(argument: str, patterns: object) -> tuple[str, ...]:
    """One pattern or several, as a tuple."""
    found = (patterns,) if isinstance(patterns, str) else patterns
    found = tuple(found) if isinstance(found, Iterable) else ()
    if not found or not all(isinstance(pattern, str) for pattern in found):
        raise ArgumentError(
            f"{argument} must be a pattern such as 'encoder.*', or several, not {patterns!r}."
        )
    return found


def show_patterns(patterns: tuple[str, ...]) -> str:
    return repr(patterns[0] if len(patterns) == 1 else patterns)


def matches(names: Sequence[str], patterns: Iterable[str]) -> dict[str, list[str]]:
    """For each pattern, the names all of which it matches. `*` stands for any text, dots too."""
    found, ordered = {}, sorted(names)
    for pattern in patterns:
        # Only the names that begin as it does are tried, or many patterns would cost their square.
        start = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        near = ordered[
            bisect_left(ordered, start) : bisect_left(ordered, start + chr(sys.maxunicode))
        ]
        found[pattern] = (
            [pattern] if pattern in near else [x for x in near if fnmatchcase(x, pattern)]
        )
        if not found[pattern]:
            known = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise ArgumentError(
                f"The pattern {pattern!r} matches no trained parameter. Their names are {known}."
            )
    return found


def matching(names: Sequence[str], patterns: Sequence[str]) -> tuple[bool, ...]:
    """For each name, whether one of the patterns matches it."""
    hits = {name for own in matches(names, patterns).values() for name in own}
    return tuple(name in hits for name in names)


def by_name(tree: Tree) -> dict[str, Tensor]:
    names = ops.names(tree)
    found = dict(zip(names, pytree.leaves(unpack(tree)), strict=True))
    if len(found) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ArgumentError(f"Two parameters have the name {twice!r}. Rename one of them.")
    return found


def shaped_like(tree: Tree, values: dict[str, Tensor]) -> Tree:
    leaves = [values[name] for name in ops.names(tree)]
    if isinstance(tree, FlatTree):
        return tree.refill(leaves)
    remaining = iter(leaves)
    return pytree.map_leaves(lambda _: next(remaining), tree)


Run = tuple[int, int]  # a first row, and a count of rows


class Selection:
    """Some parameters of a flat tree.

    It goes by runs of rows, since the parameters of one submodule lie side by side. For each of its
    buffers, `sources` says which buffer of the whole it comes from, and `runs` which rows.
    """

    def __init__(self, whole: Layout, names: Collection[str]) -> None:
        self._whole, self._names, places = whole, names, _places(whole)
        own = sorted((places[name] for name in names), key=lambda place: place.leaf)
        self._chosen, spec = [place.leaf for place in own], whole.shard_spec
        self.layout = layout_of(
            {whole.names[place.leaf]: place.like for place in own},
            spec and spec.subset(self._chosen),
        )
        self.sources = [whole.dtypes.index(dtype) for dtype in self.layout.dtypes]
        self.runs = [_runs(x.rows for x in own if x.buffer == source) for source in self.sources]

    @functools.cached_property
    def others(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self._whole.names) if name not in self._names}

    def take(self, whole: FlatTree) -> FlatTree:
        """A view, where one run is all."""
        if isinstance(whole, LooseTree):
            return LooseTree(self.layout, [whole.params[index] for index in self._chosen])
        buffers = []
        for source, runs in zip(self.sources, self.runs, strict=True):
            pieces = [whole.buffers[source].narrow(0, *run) for run in runs]
            buffers.append(pieces[0] if len(pieces) == 1 else torch.cat(pieces))
        return FlatTree(self.layout, buffers)

    def put(self, part: FlatTree, whole: FlatTree) -> FlatTree:
        """`whole` with the values of `part`, in new memory."""
        buffers = []
        for source, old in enumerate(whole.buffers):
            pieces, end = [], 0
            for (start, rows), new in self._pieces(part, source):
                pieces += [old[end:start], new]
                end = start + rows
            buffers.append(torch.cat([piece for piece in (*pieces, old[end:]) if len(piece)]))
        return FlatTree(whole.layout, buffers)

    def put_(self, part: FlatTree, whole: FlatTree) -> FlatTree:
        """The same in place, for a part that `take` gave and that has been written over."""
        for source, old in enumerate(whole.buffers):
            if len(pieces := self._pieces(part, source)) > 1:
                for run, new in pieces:
                    old.narrow(0, *run).copy_(new)
        return whole

    def _pieces(self, part: FlatTree, source: int) -> list[tuple[Run, Tensor]]:
        if source not in self.sources:
            return []
        index = self.sources.index(source)
        runs = self.runs[index]
        return list(zip(runs, part.buffers[index].split([rows for _, rows in runs]), strict=True))


class _Place(NamedTuple):
    leaf: int
    buffer: int
    rows: Run
    like: Tensor  # which has no memory, but the strides of any tree in that layout


_known_places: WeakKeyDictionary[Layout, dict[str, _Place]] = WeakKeyDictionary()


def _places(layout: Layout) -> dict[str, _Place]:
    """Where each parameter lies, found once for all selections."""

    def find() -> dict[str, _Place]:
        like = by_name(layout.like if layout.shard_spec else layout.zeros(torch.device("meta")))
        places = {}
        for buffer, slots in enumerate(layout.groups):
            starts = itertools.accumulate([slot.rows for slot in slots], initial=0)
            for slot, start in zip(slots, starts, strict=False):
                name = layout.names[slot.leaf]
                places[name] = _Place(slot.leaf, buffer, (start, slot.rows), like[name])
        return places

    return _known_places.get(layout) or _known_places.setdefault(layout, find())


def _runs(parts: Iterable[Run]) -> list[Run]:
    """With those joined that lie side by side."""
    runs: list[Run] = []
    for start, rows in parts:
        if runs and sum(runs[-1]) == start:
            runs[-1] = runs[-1][0], runs[-1][1] + rows
        else:
            runs.append((start, rows))
    return runs


# A part is a flat dict by parameter name. That of a packed tree is packed too, and taken by one
# gather of rows, so that it costs the same for 10 tensors or 1,000.


class Partition(pytree.Opaque):
    """For plain trees. `members` lists the names in each part, in the tree's order."""

    def __init__(self, members: Sequence[Sequence[str]]) -> None:
        self.members = members

    def split(self, tree: Tree) -> list[Tree]:
        leaves = by_name(tree)
        return [{name: leaves[name] for name in names} for names in self.members]

    def outlines(self, tree: Tree) -> list[Tree]:
        """The parts, for a caller that needs their names and device but none of their values."""
        return self.split(tree)

    def join(self, parts: Sequence[Tree], like: Tree) -> Tree:
        return shaped_like(like, {name: leaf for part in parts for name, leaf in part.items()})


class FlatPartition(Partition):
    def __init__(self, members: Sequence[Sequence[str]], whole: FlatTree) -> None:
        super().__init__(members)
        self.parts = [_Part(Selection(whole.layout, set(own)), whole.device) for own in members]
        rows = self._by_buffer([part.rows for part in self.parts], whole)
        self.orders = [torch.cat(pieces).argsort() for pieces in rows]

    def split(self, tree: FlatTree) -> list[Tree]:
        return [part.take(tree) for part in self.parts]

    def outlines(self, tree: FlatTree) -> list[Tree]:
        return [FlatTree(part.layout, [tree.buffers[0][:0]]) for part in self.parts]

    def join(self, parts: Sequence[FlatTree], like: FlatTree) -> FlatTree:
        found = zip(self._by_buffer([p.buffers for p in parts], like), self.orders, strict=True)
        return FlatTree(like.layout, [torch.cat(pieces)[order] for pieces, order in found])

    def write(self, parts: Sequence[FlatTree], whole: FlatTree) -> None:
        """Like `join`, in the memory of `whole`."""
        for part, values in zip(self.parts, parts, strict=True):
            for source, rows, buffer in zip(part.sources, part.rows, values.buffers, strict=True):
                whole.buffers[source].index_copy_(0, rows, buffer)

    def _by_buffer(
        self, tensors: Sequence[Sequence[Tensor]], whole: FlatTree
    ) -> list[list[Tensor]]:
        """From a tensor for each buffer of each part, those that belong to each of the whole's."""
        found: list[list[Tensor]] = [[] for _ in whole.layout.dtypes]
        for part, own in zip(self.parts, tensors, strict=True):
            for source, tensor in zip(part.sources, own, strict=True):
                found[source].append(tensor)
        return found


class _Part:
    """A selection with an index of its rows in each buffer, for one gather however many runs."""

    def __init__(self, selection: Selection, device: torch.device) -> None:
        self.layout, self.sources = selection.layout, selection.sources
        self.rows = [
            torch.cat([torch.arange(start, start + rows, device=device) for start, rows in runs])
            for runs in selection.runs
        ]

    def take(self, tree: FlatTree) -> FlatTree:
        found = zip(self.sources, self.rows, strict=True)
        buffers = [tree.buffers[i].index_select(0, rows) for i, rows in found]
        return FlatTree(self.layout, buffers).alike_as(tree)
