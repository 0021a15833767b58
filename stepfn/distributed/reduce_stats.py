"""All of a `Grads` but its sums, reduced over the ranks: loss, weight, metrics and buffers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.comm.group import Moment, RankGroup
from stepfn.comm.protocol import Purpose
from stepfn.core import Grads, TrainState
from stepfn.distributed.metric_exchange import MetricExchange, MetricForm, forms_of, promoted
from stepfn.errors import LossError
from stepfn.model.module import is_statistic
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree


class Form(NamedTuple):
    """What a rank is about to send. One without data knows none of the loss's metrics."""

    total: torch.dtype
    weight: torch.dtype
    metrics: dict[str, MetricForm]
    has_run: bool
    news: dict[str, Any]  # from its trials, by the name of the shortcut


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
    return Form(grads.total.dtype, grads.weight.dtype, metrics, grads._has_run, news)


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
    return grads._evolve(
        raw=raw,
        owned=True,
        has_run=True in [form.has_run for form in forms],
        factor=torch.ones((), dtype=dtype, device=device),
        used=grads._used and FlatTree(grads._used.layout, [count > 0 for count in small["used"]]),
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

    offers = {name: offer(name) for name, n in changed.items() if not ops.readable(n) or n}
    totals = ranks.sum(offers, member=state.counters.steps)
    return {**old, **{name: settle(name, total) for name, total in totals.items()}}
