"""Arithmetic that needs each parameter's shape, and so cannot run on the flat buffers."""

from collections.abc import Callable

from torch import Tensor

from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.pytree import Tree
from stepfn.tensors.shard_info import ShardInfo


def per_tensor(fn: Callable[..., Tensor], tree: Tree, *rest: Tree) -> Tree:
    """`fn(leaf, info, *other_leaves)` for each parameter, as a plain tree.

    Of a sharded tensor `fn` gets this rank's part, and must keep its padding at zero. `info` is the
    `ShardInfo` of the leaf of `tree`.
    """
    if isinstance(tree, FlatTree):
        infos = tree.layout.unflatten(tree.layout.shard_infos)
    else:
        infos = ops.map(lambda leaf: ShardInfo(tuple(leaf.shape)), tree)
    return ops.map(fn, parts(tree), infos, *map(parts, rest))


def parts(tree: Tree) -> Tree:
    """A plain tree of what this rank holds, with no DTensors."""
    return tree.layout.unflatten(tree.leaves()) if isinstance(tree, FlatTree) else tree


def packed_as(like: Tree, result: Tree) -> Tree:
    """A result of `per_tensor`, flat if `like` is."""
    return like.refill(pytree.leaves(result)) if isinstance(like, FlatTree) else result
