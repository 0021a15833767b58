"""All of a `Grads` but its sums, reduced over the ranks: loss, weight, metrics and buffers.

Each rank fills its own places in tensors of zeros, so that a sum gathers the metrics. That keeps a
NaN, which a collective `max` would lose, and lets them share a bucket with the loss.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.comm.group import Moment, RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.core import Grads, TrainState
from stepfn.errors import LossError
from stepfn.metrics.merge import merge_stacked, merged_shape, pad_rows
from stepfn.metrics.rules import MetricValue, MetricValues
from stepfn.model.module import is_statistic
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree, Kinds, joint_kinds


class MetricForm(NamedTuple):
    rule: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pad: float | None


def forms_of(parts: MetricValues) -> dict[str, MetricForm]:
    return {
        name: MetricForm(part.rule, tuple(part.value.shape), part.value.dtype, part.detail)
        for name, part in parts.items()
    }


def promoted(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


class MetricExchange:
    """One exchange, given each rank's forms. A rank may lack any metric."""

    def __init__(self, forms: list[dict[str, MetricForm]], rank: int, device: torch.device) -> None:
        self._forms, self._rank, self._device = forms, rank, device
        self._merged: dict[str, MetricForm] = {}
        for name in {name: None for own in forms for name in own}:
            found = [own[name] for own in forms if name in own]
            shape = merged_shape(name, [(f.rule, f.shape) for f in found], found[0].pad)
            dtype = promoted(form.dtype for form in found)
            self._merged[name] = found[0]._replace(shape=shape, dtype=dtype)

    def offer(self, parts: MetricValues) -> dict[str, tuple[Tensor, Tensor]]:
        return {name: self._offer(name, parts.get(name)) for name in self._merged}

    def merged(self, summed: dict[str, tuple[Tensor, Tensor]]) -> MetricValues:
        parts = {}
        for name, (rule, _, dtype, pad) in self._merged.items():
            values, shares = summed[name]
            if rule == "Concat":
                parts[name] = MetricValue(rule, values.to(dtype), shares.sum(), pad)
            else:
                part = merge_stacked(MetricValue(rule, values, shares, pad))
                parts[name] = part._replace(value=part.value.to(dtype))
        return parts

    def _offer(self, name: str, part: MetricValue | None) -> tuple[Tensor, Tensor]:
        rule, shape, dtype, pad = self._merged[name]
        rank, size = self._rank, len(self._forms)
        if rule == "Concat":
            start = sum(own[name].shape[0] for own in self._forms[:rank] if name in own)
            rows = part and pad_rows(part.value, shape[1:], pad)
            values = self._placed(rows, start, shape, dtype)
        else:
            values = self._placed(part and part.value[None], rank, (size, *shape), torch.float64)
        return values, self._placed(part and part.share[None], rank, (size,), torch.float64)

    def _placed(
        self, rows: Tensor | None, start: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        zeros = torch.zeros(shape, dtype=dtype, device=self._device)
        if rows is None:
            return zeros
        return torch.cat([zeros[:start], rows.to(dtype), zeros[start + len(rows) :]])


class Form(NamedTuple):
    """What a rank is about to send. One without data knows none of the loss's metrics."""

    total: torch.dtype
    weight: torch.dtype
    metrics: dict[str, MetricForm]
    has_run: bool
    news: dict[str, Any]  # from its trials, by the name of the shortcut
    kinds: Kinds | None  # of its flags for which parameters were used


class Objection(NamedTuple):
    """Why a rank's loss must not be merged with those of the others."""

    reason: str
    name: str = "an objection"

    def offer(self) -> str:
        return self.reason


def form_of(grads: Grads, ranks: RankGroup) -> Form:
    offers = [(shortcut.name, shortcut.offer()) for shortcut in ranks.shortcuts]
    news = {name: offer for name, offer in offers if offer is not None}
    metrics = forms_of(grads._metrics)
    kinds = grads._used.kinds if grads._used and not ops.readable(grads.total) else None
    return Form(grads.total.dtype, grads.weight.dtype, metrics, grads._has_run, news, kinds)


def moment(state: TrainState) -> Moment:
    """Which step and which model this is, from what the host knows without waiting."""
    steps = state.counters.steps if ops.readable(state.counters.steps) else state.rng[1]
    return steps, state._skeleton.digest + state.training


def finish(grads: Grads, raw: FlatTree | None, state: TrainState, ranks: RankGroup) -> Grads:
    """Meet the other ranks, and `reduce`."""
    return reduce(grads, raw, ranks.meet(moment(state), form_of(grads, ranks)), state, ranks)


def reduce(
    grads: Grads, raw: FlatTree | None, forms: list[Form], state: TrainState, ranks: RankGroup
) -> Grads:
    """`raw` is the gradient, summed already."""
    if True in [bool(form.news) for form in forms]:
        ranks.each(lambda: _hear(forms, ranks), elsewhere=LossError, purpose=Purpose.STEP)
    device, weight = state.device, grads.weight
    names = [name for name in state.buffers if name not in state._skeleton.frozen]
    moved = [_differ(grads.buffers[name], state.buffers[name]) for name in names if state.training]
    exchange = MetricExchange([form.metrics for form in forms], ranks.rank, device)
    small: dict[str, Any] = {
        "total": grads.total,
        "weight": weight,
        "had_data": (torch.arange(ranks.size, device=device) == ranks.rank) & (weight != 0),
        "used": grads._used.buffers if grads._used else (),
        "moved": moved,
    }
    # fp64 holds every count up to 2**53 exactly, so all that is small travels in one bucket.
    small = {**ops.map(lambda x: x.double(), small), "metrics": exchange.offer(grads._metrics)}
    small = ranks.sum(small, member=state.counters.steps)

    dtype = promoted(form.total for form in forms)
    changed = dict(zip(names, small["moved"], strict=False))
    if (used := grads._used) is not None:
        used = FlatTree(used.layout, [count > 0 for count in small["used"]])
        used.kinds = joint_kinds([form.kinds for form in forms])
    return grads._evolve(
        raw=raw,
        owned=True,
        has_run=True in [form.has_run for form in forms],
        factor=ops.constant(1, dtype, device),
        used=used,
        total=small["total"].to(dtype),
        weight=small["weight"].to(promoted(form.weight for form in forms)),
        metrics=exchange.merged(small["metrics"]),
        buffers=_reduce_buffers(grads.buffers, state, changed, small["had_data"], ranks),
    )


def _hear(forms: list[Form], ranks: RankGroup) -> None:
    """Each shortcut gets the news of the next rank that has any, so that all decide alike."""
    objections = [form.news[key] for form in forms if (key := Objection("").name) in form.news]
    if objections and sum(form.has_run for form in forms) > 1:
        raise LossError(objections[0])
    others = [*range(ranks.rank + 1, ranks.size), *range(ranks.rank)]
    for shortcut in ranks.shortcuts:
        for rank in [x for x in others if shortcut.name in forms[x].news][:1]:
            shortcut.hear(rank, forms[rank].news[shortcut.name])


def _differ(new: Tensor, old: Tensor) -> Tensor:
    return new.new_zeros((), dtype=torch.bool) if new is old else (new != old).any()


def _reduce_buffers(
    new: Buffers, state: TrainState, changed: dict[str, Tensor], had_data: Tensor, ranks: RankGroup
) -> Buffers:
    """Statistics are averaged over the ranks that had data. Others come from the first of those.

    That is as under DDP. The mean of two queues, say, would hold what no rank has written.
    """
    old = state.buffers
    mine, count = had_data[ranks.rank] > 0, had_data.sum()
    first = mine & (had_data[: ranks.rank].sum() == 0)

    def offer(name: str) -> Tensor:
        sends, buffer = (mine, ops.widen(new[name])) if is_statistic(name) else (first, new[name])
        return torch.where(sends, buffer, buffer.new_zeros(()))

    def settle(name: str, total: Tensor) -> Tensor:
        value = ops.divide(total, count) if is_statistic(name) else total
        return torch.where((changed[name] > 0) & (count > 0), value.to(old[name].dtype), old[name])

    offers = {name: offer(name) for name, n in changed.items() if ops.known(n) != 0}
    totals = ranks.sum(offers, member=state.counters.steps)
    return {**old, **{name: settle(name, total) for name, total in totals.items()}}
