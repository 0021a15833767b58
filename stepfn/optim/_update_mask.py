"""What a step leaves as it was: everything on a skip, and what belongs to an unused parameter."""

from typing import NamedTuple

import torch
from torch import Tensor

from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.pytree import Tree


class UpdateMask(NamedTuple):
    each: FlatTree  # a bool per parameter: whether it was used, in a step that is applied
    applied: Tensor


def choose(new: Tree, old: Tree, moves: UpdateMask) -> Tree:
    """A part shaped like the parameters stands still with them; any other only on a skip."""
    if isinstance(old, FlatTree):
        if old.layout is moves.each.layout:
            return ops.map(_choose_rows, new, old, moves.each)
        leaves = zip(moves.each.leaves(), new.leaves(), old.leaves(), strict=True)
        return old.refill([torch.where(*choice) for choice in leaves])  # which have other shapes
    if moves.each.layout.matches(old):
        return ops.map(lambda a, b, move: torch.where(move, a, b), new, old, moves.each)
    items = pytree.children(old)
    if items is None:
        return None if old is None else torch.where(moves.applied, new, old)
    by_key = dict(pytree.children(new) or ())
    return pytree.rebuild(old, [choose(by_key[key], part, moves) for key, part in items])


def _choose_rows(new: Tensor, old: Tensor, moves: Tensor) -> Tensor:
    """Never `old` itself: two states that shared it could not be donated apart."""
    if new is not old and ops.readable(moves) and moves.all():
        return new
    return torch.where(moves, new, old)
