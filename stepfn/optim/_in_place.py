"""An uncompiled update in place, with few kernels and small temporaries.

It computes what `Transform.apply` does. Adam on the CPU has torch's fused kernel. Any elementwise
optimizer goes through a large model a slice of rows at a time.
"""

import functools
import itertools
from typing import cast

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.optim._adam import MOMENTS, Adam
from stepfn.optim._chain import Chain, Clip
from stepfn.optim._groups import Groups
from stepfn.optim._transform import Settings, Transform, UpdateMask, choose
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, storage
from stepfn.tensors.pytree import Tree

_LEAST_BYTES = 2**22  # of a slice; a smaller one would cost more in launches than it saves
_MOST_SLICES = 32
_WIDE = frozenset([torch.float32, torch.float64])


def works_in_place(optimizer: Transform, params: FlatTree) -> bool:
    if isinstance(optimizer, Chain):
        *clips, last = optimizer.links
        if all(isinstance(clip, Clip) for clip in clips):
            return works_in_place(last, params)
    if isinstance(optimizer, Groups):
        return all(works_in_place(inner, params) for inner in optimizer.children())
    return _has_kernel(optimizer, params) or (
        _count_slices(params) > 1 and optimizer.facts.elementwise
    )


def apply_in_place(
    optimizer: Transform,
    grads: FlatTree,
    opt_state: Tree,
    params: FlatTree,
    settings: Settings,
    mask: UpdateMask,
    norm: Tensor | None = None,
) -> None:
    """`mask.each` says what was used. It writes over `grads` too, whose `norm` may be known."""
    if isinstance(optimizer, Chain) and all(isinstance(x, Clip) for x in optimizer.links[:-1]):
        *clips, (last, own, state) = zip(optimizer.links, settings["inner"], opt_state, strict=True)
        for clip, _, _ in clips:
            cast(Clip, clip).clip_(grads, norm)
            norm = None
        apply_in_place(last, grads, state, params, own, mask, norm)
    elif isinstance(optimizer, Groups):
        partition = settings["partition"]
        parts = [partition.split(tree) for tree in (grads, params, mask.each)]
        for group, own, *trees in zip(optimizer.groups, settings["inner"], *parts, strict=False):
            used = UpdateMask(trees[2], mask.applied)
            apply_in_place(group.optimizer, trees[0], opt_state[group.key], trees[1], own, used)
        partition.write(parts[1], params)
    elif not (isinstance(optimizer, Adam) and _has_kernel(optimizer, params)):
        _by_slices(optimizer, grads, opt_state, params, settings, mask.merged())
    elif mask.applied:
        _adam(optimizer, grads, opt_state, params, settings, mask.each)


def _has_kernel(optimizer: Transform, params: FlatTree) -> bool:
    is_wide = _WIDE.issuperset(params.layout.dtypes)
    return (
        isinstance(optimizer, Adam)
        and optimizer.eps > 0
        and is_wide
        and ops.readable(params.buffers[0])
    )


def _adam(
    adam: Adam,
    grads: FlatTree,
    opt_state: Tree,
    params: FlatTree,
    settings: Settings,
    used: FlatTree,
) -> None:
    torch.autograd.graph.increment_version(params.buffers)  # which the kernel does not do
    decay = settings["weight_decay"].item() if callable(adam.weight_decay) else adam.weight_decay
    trees = [params, grads, *(opt_state.get(name) for name in MOMENTS)]
    for group, slots in enumerate(params.layout.groups):
        steps, moves = opt_state["step"].buffers[group], used.buffers[group]
        steps += moves
        # The kernel takes one step count and one decay, so it gets runs of rows that agree.
        columns = [x.numpy() for x in (steps, moves, settings["decays"].buffers[group])]
        starts = list(itertools.accumulate([slot.rows for slot in slots], initial=0))
        kinds = {start: [x.item(start) for x in columns] for start in starts[:-1]}
        runs = [next(run) for _, run in itertools.groupby(kinds, kinds.get)]
        for start, stop in itertools.pairwise([*runs, starts[-1]]):
            (step, is_used, decays), rows = kinds[start], slice(start, stop)
            if is_used:
                tensors = [[] if tree is None else [tree.buffers[group]] for tree in trees]
                if len(runs) > 1:
                    tensors = [[buffer[rows] for buffer in own] for own in tensors]
                torch_private.fused_adam(
                    adam.decoupled,
                    [*tensors, [torch.full((), step, dtype=torch.float32, device="cpu")]],
                    lr=settings["lr"].item(),
                    beta1=adam.betas[0],
                    beta2=adam.betas[1],
                    weight_decay=decay * decays,
                    eps=adam.eps,
                    amsgrad=adam.amsgrad,
                    maximize=adam.maximize,
                )


def _by_slices(
    optimizer: Transform,
    grads: FlatTree,
    opt_state: Tree,
    params: FlatTree,
    settings: Settings,
    mask: UpdateMask,
) -> None:
    slices = max(1, _count_slices(params))
    for index in range(slices):
        own_settings, own_state, own, own_grads, own_mask = pytree.map_leaves(
            functools.partial(_slice, index, slices), (settings, opt_state, params, grads, mask)
        )
        updates, state = optimizer.apply(own_grads, own_state, own, own_settings, own_mask)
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
