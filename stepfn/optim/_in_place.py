"""An uncompiled update in place, with few kernels and small temporaries.

It computes what `Transform.apply` does, for Adam alone, after clips, or in groups.
"""

import functools

import torch
from torch import Tensor

from stepfn.compat import torch_private
from stepfn.optim._adam import MOMENTS, Adam
from stepfn.optim._chain import Chain, ClipByGlobalNorm
from stepfn.optim._groups import Groups
from stepfn.optim._transform import Settings, Transform, UpdateMask, choose
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, storage
from stepfn.tensors.pytree import Tree

_DECAYS = 2**62  # a flag above any step count


def can_run_fused(optimizer: Transform, params: FlatTree) -> bool:
    if isinstance(optimizer, Adam):
        return optimizer.eps > 0 and set(params.layout.dtypes) <= {torch.float32, torch.float64}
    if isinstance(optimizer, Chain):
        *clips, last = optimizer.links
        return all(clip.only_clips() for clip in clips) and can_run_fused(last, params)
    return isinstance(optimizer, Groups) and all(
        can_run_fused(x, params) for x in optimizer.children()
    )


def run_fused(
    optimizer: Transform,
    settings: Settings,
    opt_state: Tree,
    params: FlatTree,
    grads: FlatTree,
    used: FlatTree,
    norm: Tensor | None = None,
) -> None:
    """Update `params` and `opt_state`. It may write over `grads`, whose `norm` may be known."""
    if isinstance(optimizer, Adam):
        _adam(optimizer, settings, opt_state, params, grads, used)
    elif isinstance(optimizer, Chain):
        *clips, last = zip(optimizer.links, settings["inner"], opt_state, strict=True)
        for clip, own, state in clips:
            if isinstance(clip, ClipByGlobalNorm) and norm is not None:
                grads = ops.scale_(grads, clip.factor(norm))
            else:
                grads, _ = clip.apply(grads, state, params, torch.zeros(()), own, None)
            norm = None
        run_fused(*last, params, grads, used, norm)
    elif isinstance(optimizer, Groups):
        partition = settings["partition"]
        parts = [partition.split(tree) for tree in (params, grads, used)]
        for group, own, *trees in zip(optimizer.groups, settings["inner"], *parts, strict=False):
            run_fused(group.optimizer, own, opt_state[group.key], *trees)
        partition.write(parts[0], params)


def _adam(
    adam: Adam,
    settings: Settings,
    opt_state: Tree,
    params: FlatTree,
    grads: FlatTree,
    used: FlatTree,
) -> None:
    trees = [params, grads, *(opt_state.get(name) for name in MOMENTS)]
    for group, steps in enumerate(opt_state["step"].buffers):
        moves, decays = used.buffers[group], settings["decays"].buffers[group]
        steps += moves
        # The kernel takes one step count and one decay, so it gets runs of rows that agree.
        kinds, lengths = (steps * moves).add(decays, alpha=_DECAYS).unique_consecutive(False, True)
        start = 0
        for kind, length in zip(kinds.tolist(), lengths.tolist(), strict=True):
            rows, start = slice(start, start + length), start + length
            if step := kind % _DECAYS:
                tensors = [[tree.buffers[group][rows]] if tree else [] for tree in trees]
                torch_private.fused_adam(
                    adam.decoupled,
                    [*tensors, [torch.full((), step, dtype=torch.float32, device="cpu")]],
                    lr=settings["lr"].item(),
                    beta1=adam.betas[0],
                    beta2=adam.betas[1],
                    weight_decay=adam.weight_decay * (kind // _DECAYS),
                    eps=adam.eps,
                    amsgrad=adam.amsgrad,
                    maximize=adam.maximize,
                )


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
