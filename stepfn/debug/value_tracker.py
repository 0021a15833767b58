"""Where each value that is not finite comes from, followed kernel by kernel.

Such values are often harmless: masks hold -inf, and missing labels NaN. So only one that reaches
the loss or the gradient is to blame.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import UntypedStorage

from stepfn.compat import torch_private
from stepfn.tensors import pytree
from stepfn.tensors.sharding import local_tensor


class Source(NamedTuple):
    kind: str  # "input", "state", "constant", "forward" or "backward"
    level: int  # of `badness`
    name: str | None  # of the leaf or the module
    place: str

    def rank(self) -> tuple[bool, int, bool]:
        return self.kind != "constant", self.level, self.kind in ("forward", "backward")


def badness(tree: Any) -> int:
    """2 for NaN or infinity, 1 for nothing worse than -inf, and else 0."""
    tensors = [local_tensor(x).detach().to_dense() for x in pytree.tensors(tree)]
    spoilt = [x[~x.isfinite()] for x in tensors if x.is_floating_point() and not x.is_meta]
    return max((int(len(x) > 0) + int((x != -torch.inf).any()) for x in spoilt), default=0)


class ValueTracker:
    """`place()` gives the name and a description of the module that is running."""

    def __init__(self, place: Callable[[], tuple[str | None, str]]) -> None:
        self._place = place
        self._sources: WeakKeyDictionary[UntypedStorage, Source] = WeakKeyDictionary()

    def given(self, kind: str, root: str, tree: Any) -> None:
        for path, leaf in pytree.walk(tree):
            if level := badness(leaf):
                name = pytree.describe(root, path)
                for memory in _memories(leaf):
                    self._sources.setdefault(memory, Source(kind, level, name, name))

    def source(self, tree: Any) -> Source | None:
        found = [
            self._sources[memory]
            for tensor in pytree.tensors(tree)
            for memory in _memories(tensor)
            if memory in self._sources and badness(tensor)
        ]
        return max(found, key=Source.rank, default=None)

    def note(self, operator: Any, arguments: Any, result: Any) -> None:
        name = str(operator)
        if not name.startswith("aten.") or "empty" in name or "resize" in name:
            return  # Their results may not be written yet.
        if operator.is_view and "lift" not in name:
            return
        for tensor in pytree.tensors(result):
            if level := badness(tensor):
                source = self._source_of(name, arguments, level)
                self._sources.update(dict.fromkeys(_memories(tensor), source))

    def _source_of(self, operator: str, arguments: Any, level: int) -> Source:
        kind = "forward" if torch_private.backward_pass_id() < 0 else "backward"
        if (source := self.source(arguments)) is None:
            numbers = [x for x in pytree.leaves(arguments) if isinstance(x, float)]
            written = "lift" in operator or not all(map(math.isfinite, numbers))
            return Source("constant" if written else kind, level, *self._place())
        is_mask = source.kind == "constant" or "softmax" in operator or "attention" in operator
        if level > source.level and is_mask:
            return Source(kind, level, *self._place())
        return source


def _memories(tree: Any) -> list[UntypedStorage]:
    tensors = [local_tensor(x) for x in pytree.tensors(tree)]
    return [x.untyped_storage() for x in tensors if x.layout == torch.strided]
