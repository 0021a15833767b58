"""Parameters by name: choosing them by patterns, and a tree of them as a flat dict."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from stepfn.errors import ArgumentError
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, unpack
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


def matching(names: Sequence[str], patterns: Sequence[str]) -> tuple[bool, ...]:
    """For each name, whether a pattern matches all of it. `*` stands for any text, dots too."""
    hits = [[fnmatchcase(name, pattern) for name in names] for pattern in patterns]
    for pattern, row in zip(patterns, hits, strict=True):
        if not any(row):
            known = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
            raise ArgumentError(
                f"The pattern {pattern!r} matches no trained parameter. Their names are {known}."
            )
    return tuple(map(any, zip(*hits, strict=True)))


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
