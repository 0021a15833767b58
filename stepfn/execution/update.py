"""The update: from summed gradients to the next state."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.core import Grads, Metrics, TrainState
from stepfn.core.loss_scale import Scaler, adjust_scale
from stepfn.core.scope import Guard
from stepfn.core.state import Counters
from stepfn.execution.stage import StageKind
from stepfn.optim._in_place import apply_in_place
from stepfn.optim._transform import Settings, Transform, UpdateMask, choose
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree
from stepfn.tensors.pytree import Tree


class Summed(NamedTuple):
    """The part of `Grads` that an update reads. The sums are `raw * factor`."""

    raw: FlatTree
    used: FlatTree
    factor: Tensor
    total: Tensor
    weight: Tensor
    forced: Tensor | None
    overflows: Tensor | None  # in microbatches that were dropped for it
    metrics: Metrics  # the loss's own, if a guard reads them
    has_run: bool
    owned: bool

    @staticmethod
    def of(grads: Grads, state: TrainState) -> "Summed":
        assert grads._raw is not None and grads._used is not None
        shards, values = state._skeleton.shards, grads._metrics
        wanted = True in [guard.reads_own_metrics for guard in state._scope.guards]
        return Summed(
            shards.own(grads._raw),
            shards.own_flags(grads._used),
            boxed(grads._factor),
            boxed(grads.total),
            boxed(grads.weight),
            grads._forced,
            values["overflows"].value if "overflows" in values else None,
            {name: x.value[None] for name, x in values.items()} if wanted else {},
            grads._has_run or not wanted,
            grads._owned,
        )


def boxed(scalar: Tensor) -> Tensor:
    """An fp64 scalar enters a stage with the shape (1,).

    Dynamo would take it for a Python float, trace all twice, and compile again at the first NaN.
    """
    return scalar.view(1) if scalar.dtype == torch.float64 else scalar


class Trained(NamedTuple):
    params: FlatTree
    opt_state: Tree
    counters: Counters
    scaler: Scaler | None


class Update(NamedTuple):
    """What an executor is asked for."""

    optimizer: Transform
    settings: Settings
    guards: tuple[Guard, ...]
    summed: Summed
    old: Trained
    donate: bool  # whether it may be written over `old`


@StageKind.UPDATE
def update(job: Update, by_kernels: bool = False) -> tuple[Trained, Metrics]:
    """`by_kernels` asks for the optimizer's arithmetic in place, which no trace can follow."""
    optimizer, settings, guards, summed, old, donate = job
    factor, total, weight = [x[0] if x.ndim else x for x in summed[2:5]]
    # Uncompiled, the scalars that the host knows are Python's from here on.
    has_data = ops.as_number(weight) != 0
    due = has_data if summed.forced is None else has_data | ops.as_number(summed.forced)
    grads = ops.map(ops.widen, summed.raw)
    if by_kernels:
        divisor = ops.as_number(weight) + (has_data ^ True)
        grads = grads if summed.owned else ops.clone(grads)
        grads, loss = ops.scale_(grads, ops.as_number(factor) / divisor), total / divisor
    else:
        grads = ops.scale(grads, ops.hoist(ops.divide(factor, weight)))
        loss = ops.divide(total, weight)
    norm = ops.global_norm(grads)
    norm = norm if due is True else torch.where(ops.as_flag(due, norm), norm, 0)
    finite = abs(ops.as_number(loss)) + ops.as_number(norm) < math.inf
    metrics = {"loss": loss, "weight": weight.clone(), "grad_norm": norm}
    metrics["finite"] = ops.as_flag(finite, loss)
    applied, flags = _verdict(guards, due, metrics, summed)
    skipped = applied ^ True
    metrics.update(flags, applied=ops.as_flag(applied, loss), skipped=ops.as_flag(skipped, loss))
    mask = UpdateMask(summed.used, metrics["applied"])
    if by_kernels:
        params, opt_state = old[:2] if donate else ops.clone(old[:2])
        apply_in_place(optimizer, grads, opt_state, params, settings, mask, norm)
    else:  # A skip is a select at the very end, where it fuses with the arithmetic.
        mask = mask.merged()
        updates, opt_state = optimizer.apply(grads, old.opt_state, old.params, settings, mask)
        params = choose(optimizer.updated(old.params, updates), old.params, mask)
        if donate:
            params, opt_state = _write(old.params, params), _write(old.opt_state, opt_state)
    if (scaler := old.scaler) is not None:
        metrics["loss_scale"] = scaler.scale.clone()
        overflow = ~metrics["finite"] & has_data
        if summed.overflows is not None:
            overflow = overflow | (summed.overflows > 0)
        scaler = adjust_scale(scaler, clean=~overflow & has_data, overflow=overflow)
    before = old.counters
    counters = Counters(before.steps + 1, before.updates + applied, before.skipped + skipped)
    return Trained(params, opt_state, counters, scaler), metrics


def _verdict(
    guards: tuple[Guard, ...], due: Any, metrics: Metrics, summed: Summed
) -> tuple[Any, Metrics]:
    """Whether to apply the update, and the metrics that say which guard has rejected it."""
    seen = {**{name: value[0] for name, value in summed.metrics.items()}, **metrics}
    applied = due
    flags: Metrics = {}
    for guard in guards:
        allowed = guard.allows(seen, summed.has_run)
        applied = applied & ops.as_number(allowed)
        if guard.flag is not None:
            flagged = metrics["finite"] & ~allowed & due
            flags[guard.flag] = flags[guard.flag] | flagged if guard.flag in flags else flagged
    return applied, flags


def _write(old: Tree, new: Tree) -> Tree:
    """`new`, in the memory of `old` wherever that is flat and so known to be the state's own."""
    if isinstance(old, FlatTree):
        for target, source in zip(old.buffers, new.buffers, strict=True):
            target.copy_(source)
        return old
    items = pytree.children(old)
    if not items:
        return new
    pairs = zip(items, pytree.children(new) or (), strict=True)
    return pytree.rebuild(old, [_write(target, source) for (_, target), (_, source) in pairs])
