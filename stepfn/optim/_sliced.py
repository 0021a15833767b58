"""An update in place, a slice of rows at a time, so that its temporaries stay small."""

import functools

from torch import Tensor

from stepfn.optim._chain import Chain
from stepfn.optim._clip import ClipByGlobalNorm
from stepfn.optim._transform import Settings, Transform
from stepfn.optim._update_mask import UpdateMask, choose
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, storage
from stepfn.tensors.pytree import Tree

_LEAST_BYTES = 2**22  # of a slice; a smaller one would cost more in launches than it saves
_MOST_SLICES = 32


def can_run_sliced(optimizer: Transform, params: FlatTree) -> bool:
    links = optimizer.links if isinstance(optimizer, Chain) else (optimizer,)
    rest = links[1:] if isinstance(links[0], ClipByGlobalNorm) else links
    return _count_slices(params) > 1 and all(link.is_elementwise() for link in rest)


def run_sliced(
    optimizer: Transform,
    settings: Settings,
    opt_state: Tree,
    params: FlatTree,
    grads: FlatTree,
    count: Tensor,
    mask: UpdateMask,
    norm: Tensor,
) -> None:
    """Update `params` and `opt_state`. It may write over `grads`, whose `norm` is known."""
    if isinstance(optimizer, Chain) and isinstance(clip := optimizer.links[0], ClipByGlobalNorm):
        grads = ops.scale_(grads, clip.factor(norm))
        optimizer, opt_state = Chain(optimizer.links[1:]), opt_state[1:]
        settings = {"inner": settings["inner"][1:]}
    slices = _count_slices(params)
    for index in range(slices):
        own_settings, own_state, own, own_grads, own_mask = pytree.map_leaves(
            functools.partial(_slice, index, slices), (settings, opt_state, params, grads, mask)
        )
        updates, state = optimizer.apply(own_grads, own_state, own, count, own_settings, own_mask)
        new = choose(optimizer.updated(own, updates), own, own_mask)
        for target, source in zip(storage((own, own_state)), storage((new, state)), strict=True):
            target.copy_(source)


def _count_slices(params: FlatTree) -> int:
    return min(_MOST_SLICES, sum(buffer.nbytes for buffer in params.buffers) // _LEAST_BYTES)


def _slice(index: int, slices: int, leaf: object) -> object:
    if not isinstance(leaf, FlatTree):
        return leaf
    parts = [x[len(x) * index // slices : len(x) * (index + 1) // slices] for x in leaf.buffers]
    return FlatTree(leaf.layout, parts)
