"""All of a `Grads` but its sums, reduced over the ranks: loss, weight, metrics and buffers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfn.comm.group import Peers
from stepfn.core.grads import Grads
from stepfn.core.state import TrainState
from stepfn.distributed.metric_exchange import Mail, MetricForm, forms_of, promoted
from stepfn.model.skeleton import Buffers
from stepfn.tensors import ops
from stepfn.tensors.flat import Packed


class Form(NamedTuple):
    """What a rank is about to send. One without data knows none of the loss's metrics."""

    total: torch.dtype
    weight: torch.dtype
    metrics: dict[str, MetricForm]


def form_of(grads: Grads) -> Form:
    return Form(grads.total.dtype, grads.weight.dtype, forms_of(grads._parts))


def reduce(
    grads: Grads, raw: Packed | None, forms: list[Form], state: TrainState, peers: Peers
) -> Grads:
    """`raw` is the gradient, summed already."""
    device, weight = state._device, grads.weight
    names = [name for name in state.buffers if name not in state._skeleton.frozen]
    moved = [_differ(grads.buffers[name], state.buffers[name]) for name in names if state.training]
    mail = Mail([form.metrics for form in forms], peers.rank, device)
    small: dict[str, Any] = {
        "total": grads.total,
        "weight": weight,
        "had_data": (torch.arange(peers.size, device=device) == peers.rank) & (weight != 0),
        "used": grads._used.buffers if grads._used else (),
        "moved": moved,
    }
    # fp64 holds every count up to 2**53 exactly, so all that is small travels in one bucket.
    small = {**ops.map(lambda x: x.double(), small), "metrics": mail.offer(grads._parts)}
    small = peers.sum(small, member=state.counters.steps)

    dtype = promoted(form.total for form in forms)
    changed = dict(zip(names, small["moved"], strict=False))
    return grads._with(
        raw=raw,
        factor=torch.ones((), dtype=dtype, device=device),
        used=grads._used and Packed(grads._used.layout, [count > 0 for count in small["used"]]),
        total=small["total"].to(dtype),
        weight=small["weight"].to(promoted(form.weight for form in forms)),
        parts=mail.merged(small["metrics"]),
        buffers=_reduce_buffers(grads.buffers, state, changed, small["had_data"], peers),
    )


def _differ(new: Tensor, old: Tensor) -> Tensor:
    return new.new_zeros((), dtype=torch.bool) if new is old else (new != old).any()


def _reduce_buffers(
    new: Buffers, state: TrainState, changed: dict[str, Tensor], had_data: Tensor, peers: Peers
) -> Buffers:
    """Floats are averaged over the ranks that had data; integers come from the first of those."""
    old = state.buffers
    mine, count = had_data[peers.rank] > 0, had_data.sum()
    first = mine & (had_data[: peers.rank].sum() == 0)

    def offer(buffer: Tensor) -> Tensor:
        if buffer.is_floating_point() or buffer.is_complex():
            return torch.where(mine, ops.widen(buffer), 0)
        return buffer * first

    def settle(total: Tensor, old: Tensor, changed: Tensor) -> Tensor:
        value = ops.divide(total, count) if old.is_floating_point() or old.is_complex() else total
        return torch.where((changed > 0) & (count > 0), value.to(old.dtype), old)

    offers = {name: offer(new[name]) for name, n in changed.items() if not ops.readable(n) or n}
    totals = peers.sum(offers, member=state.counters.steps)
    return {**old, **{name: settle(totals[name], old[name], changed[name]) for name in totals}}
