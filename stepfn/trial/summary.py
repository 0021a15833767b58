"""What a trial keeps of a run: a few random projections of each tensor, whatever its size.

They are linear, so those of parts add up, and the distance of two is about that of their tensors.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepfn.compat import devices
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout
from stepfn.tensors.pytree import Tree
from stepfn.tensors.sharding import local_tensor

Name = tuple[str, str]  # of a group of tensors that are of one kind, and of one among them
Sketch = NDArray[np.float64]

GRADIENT = "the gradient of params"
_COLUMNS, _PROJECTIONS = 251, 4  # a prime, so that no tensor's own rows line up with these
_LENGTH = _COLUMNS * _PROJECTIONS
_CHUNK = _COLUMNS * 4096


class Summary:
    def __init__(self, layout: Layout | None = None) -> None:
        """`layout` is that of the parameters, if a gradient is to be added."""
        self.layout = layout
        self.sketches: dict[Name, Sketch] = {}
        self.rounding: dict[Name, float] = {}  # by how much each may be off in any case
        self.void = False  # whether the run can show nothing, as after an overflow
        self.degenerate = False  # whether a later run may show more

    def add(self, name: Name, tensor: Tensor, factor: float = 1.0) -> None:
        sketch = _sketch(tensor) * factor if factor else np.zeros(_LENGTH)
        self.sketches[name] = self.sketches.get(name, 0) + sketch
        self.rounding[name] = self.rounding.get(name, 0) + 1e-6 * norm(sketch)  # if parts cancel

    def take(self, index: int, gradient: Tensor, factor: Tensor, last: bool = False) -> None:
        """As a sink of gradients, so that no pass has to hold all of them."""
        assert self.layout is not None
        self.add((GRADIENT, f"[{self.layout.names[index]!r}]"), gradient, factor.item())

    def add_gradient(self, raw: FlatTree | None, used: FlatTree | None, factor: Tensor) -> None:
        if raw is not None and used is not None:
            for index, is_used in enumerate(torch.stack(used.leaves()).tolist()):
                if is_used:
                    self.take(index, raw.leaves()[index], factor)

    def add_number(self, name: str, value: float, rounding: float = 0.0) -> None:
        """`rounding` is the size of the terms that it was added up from."""
        self.add((name, ""), torch.tensor(value, dtype=torch.float64, device="cpu"))
        self.rounding[name, ""] += 1e-6 * rounding

    def add_tree(self, root: str, tree: Tree, old: Tree = None) -> None:
        self.add_changes(dict(named(root, tree)), dict(named(root, old)))

    def add_changes(self, after: dict[Name, Tensor], before: dict[Name, Tensor]) -> None:
        """Each tensor, or its change if it has been before: beside a weight, an update is tiny."""
        for name, new in after.items():
            if (old := before.get(name)) is None or old.shape != new.shape:
                self.add(name, new)
            elif old is not new:
                self.add(name, ops.widen(new) - ops.widen(old))
                if new.is_floating_point():
                    self.rounding[name] += 2 * torch.finfo(new.dtype).eps * norm(_sketch(new))

    def divide(self, weight: float) -> None:
        for name in self.sketches:
            self.sketches[name] /= weight or 1
            self.rounding[name] /= weight or 1

    def of_all_ranks(self, layout: Layout, device: torch.device) -> "Summary":
        """Where each rank has a part of each tensor, all get one summary, and so decide alike."""
        if layout.shard_spec is not None:
            names = sorted(self.sketches)
            own = np.stack([np.append(self.sketches[x], self.rounding[x]) for x in names])
            rows = layout.shard_spec.summed(torch.from_numpy(own).to(device)).cpu().numpy()
            for name, row in zip(names, rows, strict=True):
                self.sketches[name], self.rounding[name] = row[:-1], row[-1]
        return self

    def judge(self, group: str, any_zero: bool = True) -> "Summary":
        """By the tensors that matter most. A zero among them, as at LoRA's start, hides faults."""
        sizes = [norm(sketch) for name, sketch in self.sketches.items() if name[0] == group]
        self.void = self.void or not np.isfinite(sizes).all()
        self.degenerate = self.degenerate or (0 in sizes if any_zero else not any(sizes))
        return self


def norm(sketch: Sketch) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(sketch @ sketch))


def named(root: str, tree: Tree) -> Iterator[tuple[Name, Tensor]]:
    for path, leaf in pytree.walk(tree):
        name = pytree.describe(root, path)
        if isinstance(leaf, FlatTree):
            for key, x in zip(leaf.layout.names, leaf.leaves(), strict=True):
                yield (name, f"[{key!r}]"), x
        elif isinstance(leaf, Tensor):
            group = pytree.describe(root, path[:-1])
            yield (group, name.removeprefix(group)), leaf


def _sketch(tensor: Tensor) -> Sketch:
    """A small tensor is kept as it is."""
    values = local_tensor(tensor.detach()).to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values.flatten()
    small = values if len(values) <= _LENGTH else values[len(values) // _COLUMNS * _COLUMNS :]
    sketch = np.zeros(_LENGTH)
    sketch[: len(small)] = _on_host(small)
    for number, start in enumerate(range(0, len(values) - len(small), _CHUNK)):
        rows = ops.widen(values[start : min(start + _CHUNK, len(values) - len(small))])
        rows = rows.view(-1, _COLUMNS)
        signs = torch.from_numpy(np.roll(_signs(), number, 1)[:, : len(rows)]).to(rows)
        with devices.no_autocast(rows.device), np.errstate(all="ignore"):
            sketch += _on_host(signs @ rows).ravel()
    return sketch


def _on_host(tensor: Tensor) -> Any:
    return tensor.cpu().double().numpy()


@functools.cache
def _signs() -> NDArray[np.float32]:
    bits = np.random.default_rng(0).integers(2, size=(_PROJECTIONS, _CHUNK // _COLUMNS))
    return np.asarray((2 * bits - 1) / _PROJECTIONS**0.5, np.float32)
