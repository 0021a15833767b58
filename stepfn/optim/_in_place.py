"""An uncompiled update in place, with few kernels and small temporaries.

It computes what `Transform.apply` does. Adam has torch's fused kernel. Any other elementwise
optimizer goes through a large model a slice of rows at a time.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from stepfn.compat import devices, torch_private
from stepfn.optim._adam import MOMENTS, Adam
from stepfn.optim._chain import Chain, Clip
from stepfn.optim._groups import Groups
from stepfn.optim._master_weights import MasterWeights
from stepfn.optim._transform import Settings, Transform, UpdateMask, choose
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, storage
from stepfn.tensors.pytree import Tree

# Of a slice, on the host and on a device. A smaller one would cost more in launches than it saves.
_LEAST_BYTES = 2**22, 2**25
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
    elif not _has_kernel(optimizer, params):
        _by_slices(optimizer, grads, opt_state, params, settings, mask.merged())
    elif isinstance(optimizer, MasterWeights):
        _through_masters(optimizer, grads, opt_state, params, settings, mask)
    else:
        torch.autograd.graph.increment_version(params.buffers)  # which the kernel does not do
        run = _adam_on_host if ops.readable(mask.applied) else _adam_on_device
        run(cast(Adam, optimizer), grads, opt_state, params, settings, mask)


def _has_kernel(optimizer: Transform, params: FlatTree) -> bool:
    dtypes, device = {buffer.dtype for buffer in params.buffers}, params.device
    if isinstance(optimizer, MasterWeights):
        optimizer, dtypes = optimizer.inner, {ops.wide(dtype) for dtype in dtypes}
    if not (isinstance(optimizer, Adam) and optimizer.eps > 0):
        return False
    if ops.readable(params.buffers[0]):
        return dtypes <= _WIDE
    # On a device it takes the rate only in fp32, and the decay only as a number.
    is_supported = devices.device_ops(device).has_fused_adam(device)
    return is_supported and dtypes == {torch.float32} and not callable(optimizer.weight_decay)


def _through_masters(
    optimizer: MasterWeights,
    grads: FlatTree,
    opt_state: Tree,
    params: FlatTree,
    settings: Settings,
    mask: UpdateMask,
) -> None:
    masters = opt_state["master"]
    parts = list(_slices((masters, params, mask.merged().each), params))
    for part in parts:
        ops.map(lambda x, p, moves: torch.where(moves, ops.master_of(x, p), x, out=x), *part)
    apply_in_place(optimizer.inner, grads, opt_state["inner"], masters, settings["inner"][0], mask)
    for part in parts:
        ops.map(lambda x, p, moves: torch.where(moves, x.to(p.dtype), p, out=p), *part)


def _adam_on_host(
    adam: Adam,
    grads: FlatTree,
    opt_state: Tree,
    params: FlatTree,
    settings: Settings,
    mask: UpdateMask,
) -> None:
    if not mask.applied:
        return
    decay = settings["weight_decay"].item() if callable(adam.weight_decay) else adam.weight_decay
    trees = [params, grads, *(opt_state.get(name) for name in MOMENTS)]
    for group, slots in enumerate(params.layout.groups):
        steps, moves = opt_state["step"].buffers[group], mask.each.buffers[group]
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
                tensors.append([torch.full((), step, dtype=torch.float32, device="cpu")])
                _kernel(adam, tensors, lr=settings["lr"].item(), weight_decay=decay * decays)


def _adam_on_device(
    adam: Adam,
    grads: FlatTree,
    opt_state: Tree,
    params: FlatTree,
    settings: Settings,
    mask: UpdateMask,
) -> None:
    """The kernel takes one flag and one decay, so it is called for each kind of parameter."""
    names, kinds, decays = params.layout.names, mask.each.kinds, settings["decays"].kinds
    trees = [params, grads, *(opt_state.get(name) for name in MOMENTS)]
    lr, moves = settings["lr"][0].float(), mask.merged().each
    for group, slots in enumerate(params.layout.groups):
        steps = opt_state["step"].buffers[group].add_(moves.buffers[group]).float()[:, 0]
        stays = torch.logical_not(moves.buffers[group][:, 0], out=torch.empty_like(steps))
        sizes = [slot.rows for slot in slots]
        starts = list(itertools.accumulate(sizes, initial=0))
        columns = [() if tree is None else tree.buffers[group].split(sizes) for tree in trees]
        calls: dict[tuple[object, int], list[int]] = {}
        for index, slot in enumerate(slots):
            name = names[slot.leaf]
            calls.setdefault((kinds[name] if kinds else name, decays[name]), []).append(index)
        for (_, has_decay), members in calls.items():
            tensors = [[column[i] for i in members] if column else [] for column in columns]
            tensors.append([steps[starts[i]] for i in members])
            decay, skip = cast(float, adam.weight_decay) * has_decay, stays[starts[members[0]]]
            _kernel(adam, tensors, lr=lr, weight_decay=decay, found_inf=skip)


def _kernel(adam: Adam, tensors: list[list[Tensor]], **settings: Any) -> None:
    settings.update(eps=adam.eps, amsgrad=adam.amsgrad, maximize=adam.maximize)
    beta1, beta2 = adam.betas
    torch_private.fused_adam(adam.decoupled, tensors, beta1=beta1, beta2=beta2, **settings)


def _by_slices(
    optimizer: Transform,
    grads: FlatTree,
    opt_state: Tree,
    params: FlatTree,
    settings: Settings,
    mask: UpdateMask,
) -> None:
    parts = _slices((settings, opt_state, params, grads, mask), params)
    for own_settings, own_state, own, own_grads, own_mask in parts:
        updates, state = optimizer.apply(own_grads, own_state, own, own_settings, own_mask)
        new = choose(optimizer.updated(own, updates), own, own_mask)
        for target, source in zip(storage((own, own_state)), storage((new, state)), strict=True):
            target.copy_(source)


def _count_slices(params: FlatTree) -> int:
    least = _LEAST_BYTES[params.device.type != "cpu"]
    return min(_MOST_SLICES, sum(buffer.nbytes for buffer in params.buffers) // least)


def _slices(tree: Tree, params: FlatTree) -> Iterator[Tree]:
    count = max(1, _count_slices(params))
    return (pytree.map_leaves(functools.partial(_slice, i, count), tree) for i in range(count))


def _slice(index: int, slices: int, leaf: object) -> object:
    if not isinstance(leaf, FlatTree):
        return leaf
    parts = [x[len(x) * index // slices : len(x) * (index + 1) // slices] for x in leaf.buffers]
    return FlatTree(leaf.layout, parts)
