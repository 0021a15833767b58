"""A model's structure in a few lines.

`repr(model)` has no limit, and runs the model's own code, which may read values that a skeleton
lacks.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from stepfn.model.module import ModuleSkeleton
from stepfn.model.skeleton import Skeleton
from stepfn.tensors import pytree

_MOST_LINES = 20


class _Part(NamedTuple):
    text: str
    children: "_Parts" = ()


_Parts = tuple[tuple[str, _Part], ...]  # with their names


def outline(skeleton: Skeleton) -> list[str]:
    """As many levels as fit. Neighbours that are alike share a line."""
    parts = _parts(skeleton.unsharded or skeleton)
    lines = list(_lines(parts, 1))
    for depth in range(2, _MOST_LINES + 1):
        if not len(lines) < len(deeper := list(_lines(parts, depth))) <= _MOST_LINES:
            break
        lines = deeper
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [f"  and {len(lines) - _MOST_LINES + 1:,} more"]
    return lines


def _parts(skeleton: Skeleton) -> _Parts:
    if isinstance(skeleton, ModuleSkeleton):
        return _children(skeleton.root, frozenset())
    leaves = zip(skeleton.layout.names, pytree.leaves(skeleton.layout.like), strict=True)
    return tuple((name, _Part(f"shape {tuple(x.shape)}")) for name, x in leaves if name)


def _children(module: nn.Module, above: frozenset[int]) -> _Parts:
    above |= {id(module)}
    return tuple(
        (name, _Part(_describe(child), _children(child, above)))
        for name, child in module.named_children()
        if id(child) not in above
    )


def _describe(module: nn.Module) -> str:
    count = sum(param.numel() for param in module.parameters())
    return type(module).__name__ + (f", {count:,} parameters" if count else "")


def _lines(parts: _Parts, depth: int, indent: str = "  ") -> Iterator[str]:
    for part, alike in itertools.groupby(parts, key=lambda named: named[1]):
        first, *others = (name for name, _ in alike)
        names = f"{first} to {others[-1]} ({len(others) + 1} alike)" if others else first
        yield f"{indent}{names}: {part.text}"
        if depth > 1:
            yield from _lines(part.children, depth - 1, indent + "  ")
