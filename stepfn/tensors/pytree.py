"""Walking nested containers.

This knows all that torch's pytrees know, and also dataclasses and dict-like classes such as
`BatchEncoding`. It builds no spec objects, which would cost a small step more than its arithmetic.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stepfn.compat import torch_private

Tree: TypeAlias = Any


class Opaque:
    """A base for stepfn's own classes that are leaves, to spare them the checks below."""


_LEAVES = (Tensor, Opaque, PackedSequence, torch.Size, type(None), np.ndarray, np.generic)


def children(node: Tree) -> list[tuple[Any, Tree]] | None:
    """A container's keys and children, or `None` for a leaf."""
    if isinstance(node, _LEAVES):
        return None
    if isinstance(node, (dict, UserDict)):
        return list(node.items())
    if isinstance(node, (list, tuple)):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if hasattr(type(node), "__dataclass_fields__"):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return torch_private.registered_children(node)


def items(node: Tree) -> list[tuple[Any, Tree]]:
    """`children`, and none for a leaf. For an `or` in its place Dynamo would guard each value."""
    return [] if (found := children(node)) is None else found


def rebuild(node: Tree, values: Sequence[Tree]) -> Tree:
    """A container like `node` that holds `values`."""
    kind = type(node)
    if kind is dict:
        return dict(zip(node, values, strict=True))
    if isinstance(node, (list, tuple)):
        return kind(*values) if hasattr(node, "_fields") else kind(values)
    if isinstance(node, (dict, UserDict)):
        items = dict(zip(node, values, strict=True))
        if torch_private.is_compiling():
            return kind(items)
        twin = copy.copy(node)
        for key, value in items.items():
            twin[key] = value
        return twin
    if hasattr(kind, "__dataclass_fields__"):
        twin = copy.copy(node)
        for field, value in zip(dataclasses.fields(node), values, strict=True):
            object.__setattr__(twin, field.name, value)
        return twin
    return torch_private.registered_rebuild(node, values)


def map_leaves(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    items = children(tree)
    if items is None:
        return fn(tree)
    return rebuild(tree, [map_leaves(fn, child) for _, child in items])


def map_tensors(fn: Callable[[Tensor], Any], tree: Tree) -> Tree:
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def leaves(tree: Tree) -> list[Any]:
    found: list[Any] = []
    _collect((tree,), found)
    return found


def _collect(nodes: Iterable[Tree], found: list[Any]) -> None:
    for node in nodes:
        kind = type(node)
        if kind is tuple or kind is list or kind is dict:
            if len(node):  # For a plain `if node`, Dynamo would guard each value in it.
                _collect(node.values() if kind is dict else node, found)
        elif kind is Tensor or isinstance(node, _LEAVES) or (items := children(node)) is None:
            found.append(node)
        else:
            _collect([child for _, child in items], found)


def tensors(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def walk(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, with the keys that lead to it."""
    items = children(tree)
    if items is None:
        yield path, tree
        return
    for key, child in items:
        yield from walk(child, (*path, key))


def describe(root: str, path: Sequence[Any]) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def summary(leaf: object) -> str:
    if isinstance(leaf, Tensor) and not leaf.is_nested:
        return f"a {str(leaf.dtype).removeprefix('torch.')} tensor of shape {tuple(leaf.shape)}"
    return "None" if leaf is None else f"a {type(leaf).__name__}"


def mismatch(name: str, tree: Tree, like: Tree, *, dtypes: bool = True) -> str | None:
    """The first way in which `tree` differs from `like` in structure, shape or dtype."""
    found, wanted = dict(walk(tree)), dict(walk(like))
    for path, expected in wanted.items():
        if path not in found:
            return f"{describe(name, path)} is missing"
        leaf = found[path]
        if isinstance(leaf, Tensor) and isinstance(expected, Tensor):
            if leaf.shape == expected.shape and (leaf.dtype == expected.dtype or not dtypes):
                continue
        elif type(leaf) is type(expected):
            continue
        return f"{describe(name, path)} is {summary(leaf)}, not {summary(expected)}"
    for path in found:
        if path not in wanted:
            return f"{describe(name, path)} is not expected"
    return None
