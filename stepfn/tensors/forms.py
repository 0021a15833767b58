"""Packing a tree as another is packed, if it has the same form."""

from stepfn.tensors import pytree
from stepfn.tensors.flat import FlatTree, unpack
from stepfn.tensors.pytree import Tree

MISFIT = object()


def pack_like(form: Tree, tree: Tree) -> Tree:
    if isinstance(form, FlatTree):
        if (
            isinstance(tree, FlatTree)
            and tree.layout is form.layout
            and tree.scalars == form.scalars
        ):
            return tree.current()
        if pytree.mismatch("", unpack(tree), form.tree()):
            return MISFIT
        return form.refill(form.layout.flatten(unpack(tree)))
    wanted, tree = pytree.children(form), tree.tree() if isinstance(tree, FlatTree) else tree
    if wanted is None:
        return MISFIT if pytree.mismatch("", tree, form) else tree
    found = pytree.children(tree)
    if found is None or len(found) != len(wanted):
        return MISFIT
    by_key = dict(found)
    parts = [pack_like(part, by_key[key]) if key in by_key else MISFIT for key, part in wanted]
    return MISFIT if any(part is MISFIT for part in parts) else pytree.rebuild(form, parts)
