"""A tree of parameters as a flat dict, and back."""

from torch import Tensor

from .. import _pytree, _tree
from .._errors import ArgumentError
from .._packed import Packed, unpack
from .._pytree import Tree


def by_name(tree: Tree) -> dict[str, Tensor]:
    names = _tree.names(tree)
    found = dict(zip(names, _pytree.leaves(unpack(tree)), strict=True))
    if len(found) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ArgumentError(f"Two parameters have the name {twice!r}. Rename one of them.")
    return found


def shaped_like(tree: Tree, values: dict[str, Tensor]) -> Tree:
    leaves = [values[name] for name in _tree.names(tree)]
    if isinstance(tree, Packed):
        return tree.refill(leaves)
    remaining = iter(leaves)
    return _pytree.map_leaves(lambda _: next(remaining), tree)
