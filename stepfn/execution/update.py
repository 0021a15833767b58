"""The update: from summed gradients to the next state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.core import Grads, Metrics, TrainState
from stepfn.core.loss_scale import Scaler, adjust_scale
from stepfn.core.scope import Guard
from stepfn.core.stage_runner import StageKind
from stepfn.core.state import Counters
from stepfn.execution.staged import LARGE_BYTES
from stepfn.optim._in_place import can_run_fused, can_run_sliced, run_fused, run_sliced
from stepfn.optim._transform import Settings, Transform, UpdateMask, choose
from stepfn.tensors import ops, pytree
from stepfn.tensors.flat import FlatTree, Layout
from stepfn.tensors.pytree import Tree
from stepfn.trial.compare import Attempt
from stepfn.trial.summary import Name, Summary, named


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
            grads._factor.view(1),
            grads.total.view(1),
            grads.weight.view(1),
            None if grads._forced is None else grads._forced.view(1),
            values["overflows"].value.view(1) if "overflows" in values else None,
            {name: x.value[None] for name, x in values.items()} if wanted else {},
            grads._has_run or not wanted,
            grads._owned,
        )


class Trained(NamedTuple):
    params: FlatTree
    opt_state: Tree
    counters: Counters
    scaler: Scaler | None


@StageKind.UPDATE
def update(
    optimizer: Transform,
    settings: Settings,
    guards: tuple[Guard, ...],
    summed: Summed,
    old: Trained,
    in_place: bool,
) -> tuple[Trained, Metrics]:
    """A skip is a select at the very end, where it fuses with the arithmetic."""
    weight = summed.weight[0]
    has_data = weight != 0
    due = has_data if summed.forced is None else has_data | summed.forced[0]
    factor = ops.hoist(ops.divide(summed.factor[0], weight))
    recorded = torch.compiler.is_compiling() or torch.is_grad_enabled()
    uncompiled = not recorded and ops.is_concrete(weight)
    by_kernel = uncompiled and ops.readable(weight) and can_run_fused(optimizer, old.params)
    by_slices = uncompiled and not by_kernel and can_run_sliced(optimizer, old.params)
    grads = ops.map(ops.widen, summed.raw)
    if (by_kernel or by_slices) and summed.owned:
        grads = ops.scale_(grads, factor)
    elif by_kernel or by_slices:
        grads = ops.map(lambda raw: raw * factor.to(raw.dtype), grads)
    else:
        grads = ops.scale(grads, factor)
    loss = ops.divide(summed.total[0], weight)
    norm = torch.where(due, ops.global_norm(grads), 0)
    finite = loss.isfinite() & norm.isfinite()
    metrics = {"loss": loss, "weight": weight.clone(), "grad_norm": norm, "finite": finite}
    applied, flags = _verdict(guards, due, metrics, summed)

    if by_kernel:
        params, opt_state = old[:2] if in_place else ops.clone(old[:2])
        if applied:
            torch.autograd.graph.increment_version(params.buffers)
            run_fused(optimizer, settings, opt_state, params, grads, summed.used, norm)
    elif by_slices:
        params, opt_state = old[:2] if in_place else ops.clone(old[:2])
        mask = _mask(summed.used, applied)
        run_sliced(optimizer, settings, opt_state, params, grads, old.counters.updates, mask, norm)
    else:
        mask = _mask(summed.used, applied)
        updates, opt_state = optimizer.apply(
            grads, old.opt_state, old.params, old.counters.updates, settings, mask
        )
        params = choose(optimizer.updated(old.params, updates), old.params, mask)
        if in_place:
            params, opt_state = _write(old.params, params), _write(old.opt_state, opt_state)

    metrics.update({**flags, "applied": applied.clone(), "skipped": ~applied})
    if (scaler := old.scaler) is not None:
        metrics["loss_scale"] = scaler.scale.clone()
        overflow = has_data & ~finite
        if summed.overflows is not None:
            overflow = overflow | (summed.overflows[0] > 0)
        scaler = adjust_scale(scaler, clean=has_data & ~overflow, overflow=overflow)
    steps, updates, skipped = old.counters
    counters = Counters(steps + 1, updates + applied, skipped + ~applied)
    return Trained(params, opt_state, counters, scaler), metrics


def _mask(used: FlatTree, applied: Tensor) -> UpdateMask:
    return UpdateMask(ops.map(lambda flag: ops.hoist(flag & applied), used), applied)


def _verdict(
    guards: tuple[Guard, ...], due: Tensor, metrics: Metrics, summed: Summed
) -> tuple[Tensor, Metrics]:
    """Whether to apply the update, and the metrics that say which guard has rejected it."""
    seen = {**{name: value[0] for name, value in summed.metrics.items()}, **metrics}
    applied = due
    flags: Metrics = {}
    for guard in guards:
        rejected = guard.rejects(seen, summed.has_run)
        applied = applied & ~rejected
        if guard.flag is not None:
            flagged = due & metrics["finite"] & rejected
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


# A large state is not copied for that. Only some of its parameters count as used, and only their
# rows are saved and put back.


Update = Callable[[Summed, Trained], tuple[Trained, Metrics]]


def tried_update(
    update: Update, summed: Summed, old: Trained, attempt: Attempt, samples: bool
) -> Summary:
    """`samples` says that the optimizer is known to leave alone what is not used."""
    layout, device = old.params.layout, old.params.device
    chosen = _sample(layout) if samples else set(layout.names)

    def flags(own: Layout) -> FlatTree:
        return own.flags(tuple(name in chosen for name in own.names), device, "trial")

    def alias(leaf: Any) -> Any:  # with a version of its own, which tells if a donation has begun
        return ops.map(lambda x: x.data, leaf) if isinstance(leaf, FlatTree) else leaf

    given: Trained = pytree.map_leaves(alias, old)
    saved = [
        (buffer, rows[:, 0], buffer[rows[:, 0]])
        for tree in pytree.leaves(given)
        if isinstance(tree, FlatTree)
        for buffer, rows in zip(tree.buffers, flags(tree.layout).buffers, strict=True)
    ]
    used = ops.map(Tensor.logical_and, summed.used, flags(layout))
    left_out = {f"[{name!r}]" for name in layout.names if name not in chosen}
    try:
        own = summed._replace(raw=attempt.nudged(summed.raw), used=used, owned=False)
        new, metrics = update(own, given)
        after = {n: x.clone() for n, x in _named(new) if n[1] not in left_out}
    finally:
        for buffer, rows, values in saved:
            buffer[rows] = values
    summary = Summary()
    summary.add_changes(after, dict(_named(old)))
    summary.add_tree("metrics", metrics)
    summary.void = not metrics["finite"]
    return summary.of_all_ranks(layout, device).judge("state.params", any_zero=False)


def _named(state: Trained) -> list[tuple[Name, Tensor]]:
    return [x for field, tree in state._asdict().items() for x in named(f"state.{field}", tree)]


def _sample(layout: Layout) -> set[str]:
    """All parameters of a small model. Of a large one, those that fit, and at least one."""
    sizes = dict(zip(layout.names, (x.nbytes for x in pytree.leaves(layout.like)), strict=True))
    room = LARGE_BYTES if layout.bytes <= LARGE_BYTES else max(2**20, layout.bytes // 32)
    chosen = {min(sizes, key=sizes.__getitem__)}
    for name, size in sizes.items():
        if size <= room:
            chosen.add(name)
            room -= size
    return chosen
