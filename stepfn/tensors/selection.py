"""Some of a flat tree's parameters as a flat tree of their own, and the way back."""

import itertools
from collections.abc import Collection

import torch
from torch import Tensor

from stepfn.tensors.flat import FlatTree, Layout, layout_of
from stepfn.tensors.names import by_name

Run = tuple[int, int]  # a first row, and a count of rows


class Selection:
    """It goes by runs of rows, since the parameters of one submodule lie side by side."""

    def __init__(self, whole: Layout, names: Collection[str]) -> None:
        chosen = [index for index, name in enumerate(whole.names) if name in names]
        self.others = {name: i for i, name in enumerate(whole.names) if name not in names}
        spec = whole.shard_spec
        like = by_name(whole.like if spec else whole.zeros(torch.device("meta")))
        self.layout = layout_of(
            {whole.names[index]: like[whole.names[index]] for index in chosen},
            spec and spec.subset(chosen),
        )
        self._sources = [whole.dtypes.index(dtype) for dtype in self.layout.dtypes]
        self._runs = [_runs(whole, source, set(chosen)) for source in self._sources]

    def take(self, whole: FlatTree) -> FlatTree:
        """A view, where one run is all."""
        buffers = []
        for source, runs in zip(self._sources, self._runs, strict=True):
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
        if source not in self._sources:
            return []
        index = self._sources.index(source)
        runs = self._runs[index]
        return list(zip(runs, part.buffers[index].split([rows for _, rows in runs]), strict=True))


def _runs(layout: Layout, buffer: int, chosen: set[int]) -> list[Run]:
    runs, start = [], 0
    for wanted, slots in itertools.groupby(layout.groups[buffer], lambda s: s.leaf in chosen):
        rows = sum(slot.rows for slot in slots)
        runs += [(start, rows)] * wanted
        start += rows
    return runs
