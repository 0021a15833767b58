"""The stage that a backend compiles for the update: from summed gradients to the next state."""

from typing import NamedTuple

import torch
from torch import Tensor

from stepfn.core.layer import Metrics
from stepfn.core.loss_scale import Scaler, adjust_scale
from stepfn.core.state import Counters
from stepfn.optim._transform import Settings, Transform
from stepfn.optim._update_mask import UpdateMask, choose
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.pytree import Tree


class Summed(NamedTuple):
    """The part of `Grads` that an update reads. The sums are `raw * factor`.

    Scalars enter this stage with shape (1,). Dynamo takes an fp64 scalar on the CPU for a Python
    float: it would trace everything twice, and compile again at the first NaN.
    """

    raw: FlatTree
    used: FlatTree
    factor: Tensor
    total: Tensor
    weight: Tensor
    overflows: Tensor | None  # in microbatches that were dropped for it
    noisy: Tensor | None  # whether the sums have noise to apply, even at a weight of zero
    spare: bool  # whether nobody else has `raw`, so that it may be written over


class Updated(NamedTuple):
    params: FlatTree
    opt_state: Tree
    counters: Counters
    scaler: Scaler | None
    metrics: Metrics


def update(
    optimizer: Transform,
    settings: Settings,
    summed: Summed,
    params: FlatTree,
    opt_state: Tree,
    counters: Counters,
    scaler: Scaler | None,
    guarded: bool,
    limits: tuple[tuple[str, Tensor], ...],
    in_place: bool,
) -> Updated:
    """A skip is a select at the very end, where it fuses with the arithmetic."""
    weight = summed.weight[0]
    has_data = weight != 0
    due = has_data if summed.noisy is None else has_data | summed.noisy[0]
    factor = ops.hoist(ops.divide(summed.factor[0], weight))
    by_kernel = (
        ops.readable(weight) and not torch.is_grad_enabled() and optimizer._can_write(params)
    )
    if by_kernel:
        grads = ops.scale_(summed.raw if summed.spare else ops.clone(summed.raw), factor)
    else:
        grads = ops.scale(ops.map(ops.widen, summed.raw), factor)
    loss = ops.divide(summed.total[0], weight)
    norm = torch.where(due, ops.global_norm(grads), 0)
    finite = loss.isfinite() & norm.isfinite()
    applied = due & finite if guarded else due
    metrics = {"loss": loss, "weight": weight.clone(), "grad_norm": norm, "finite": finite}
    if limits:
        within = torch.cat([metrics[name] <= limit for name, limit in limits]).all()
        metrics["spike"], applied = due & finite & ~within, applied & within

    if by_kernel:
        new_params, new_state = (params, opt_state) if in_place else ops.clone((params, opt_state))
        if applied:
            torch.autograd.graph.increment_version(new_params.buffers)
            optimizer._write(grads, new_state, new_params, summed.used, settings, norm)
    else:
        moves = UpdateMask(ops.map(lambda used: ops.hoist(used & applied), summed.used), applied)
        updates, new_state = optimizer.apply(
            grads, opt_state, params, counters.updates, settings, moves
        )
        new_params = ops.map(lambda p, u: (p + u).to(p.dtype), params, updates)
        new_params = choose(new_params, params, moves)
        if in_place:
            new_params, new_state = _write(params, new_params), _write(opt_state, new_state)

    metrics.update(applied=applied.clone(), skipped=~applied)
    if scaler is not None:
        metrics["loss_scale"] = scaler.scale.clone()
        overflow = has_data & ~finite
        if summed.overflows is not None:
            overflow = overflow | (summed.overflows[0] > 0)
        scaler = adjust_scale(scaler, clean=has_data & ~overflow, overflow=overflow)
    counters = Counters(counters.steps + 1, counters.updates + applied, counters.skipped + ~applied)
    return Updated(new_params, new_state, counters, scaler, metrics)


def _write(old: Tree, new: Tree) -> Tree:
    """`new`, in the memory of `old` wherever that is packed and so known to be the state's own."""
    if isinstance(old, FlatTree):
        for target, source in zip(old.buffers, new.buffers, strict=True):
            target.copy_(source)
        return old
    items = pytree.children(old)
    if not items:
        return new
    pairs = zip(items, pytree.children(new) or (), strict=True)
    return pytree.rebuild(old, [_write(target, source) for (_, target), (_, source) in pairs])
