"""A tree of parameters as a flat dict, and back."""

from torch import Tensor

from stepfn.errors import ArgumentError
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, unpack
from stepfn.tensors.pytree import Tree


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
