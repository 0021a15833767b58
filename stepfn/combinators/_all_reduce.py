"""`all_reduce`: gradients over ranks."""

from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import _sections, _torch, _tree
from .._errors import ArgumentError, RankError
from .._grads import Grads
from .._mail import Mail, MetricForm, forms_of, promoted
from .._packed import Packed, storage
from .._peers import Peers, peers_of
from .._skeleton import Buffers
from .._stack import Batch, GradFn, Layer, forbid, forbid_around, require_grad_fn
from .._state import TrainState


def all_reduce(grads: GradFn, group: ProcessGroup | None = None) -> GradFn:
    """Sum gradients, losses and weights over the ranks of a process group, once per step.

    `init` gives every rank the first rank's values. A rank without data passes `None` as its
    batch. In a single process this does nothing.
    """
    require_grad_fn(grads, "all_reduce", "Move it inside: optimize(all_reduce(grads), optimizer).")
    forbid(grads, "all_reduce", "all_reduce() stands twice, and would count twice.\nKeep one.")
    forbid_around("all_reduce", grads, "run it on each rank alone", inside="with_totals")
    if group is not None and not isinstance(group, ProcessGroup):
        raise ArgumentError(f"group must be a process group that has this rank, not {group!r}.")
    return AllReduce(grads, group)


@attrs.frozen(repr=False, eq=False)
class AllReduce(GradFn):
    inner: GradFn
    group: ProcessGroup | None

    _name = "all_reduce"

    def _run(self, state: TrainState, batch: Batch) -> Grads:
        if (peers := peers_of(self.group)) is None:
            return self.inner(state, batch)
        if torch.compiler.is_compiling():  # where Python cannot talk to the other ranks
            grads = self.inner(state._under(rank=peers.rank), batch)
            return _reduce(grads, [_form_of(grads)] * peers.size, state, peers)
        state._plan.backend.on_host("all_reduce() compares notes with the other ranks")
        with peers.reporting_failure():
            grads = self.inner(state._under(rank=peers.rank), batch)
            if (_torch.transforming() and not state._plan.mapped) or _tree.needs_grad(grads._raw):
                raise RankError(
                    "all_reduce() over several ranks cannot be differentiated, or run under "
                    "torch.func. If that is not meant, detach the batch and the state."
                )
        with _sections.section("reduce"):
            return _reduce(grads, peers.meet(position(state), _form_of(grads)), state, peers)

    def _setup(self, state: TrainState) -> TrainState:
        if (peers := peers_of(self.group)) is not None:
            peers.meet(position(state), None)
            peers.broadcast(storage((state._params, state.buffers)))
            state = state._with(rng=peers.first_ranks(state.rng))
        return self.inner._setup(state)

    def _arguments(self) -> list[str]:
        return [] if self.group is None else [f"group=<{self.group.size()} ranks>"]


def peers_in(stack: Layer[Any]) -> Peers | None:
    """The ranks that a stack reduces over, or `None` if it runs alone."""
    groups = [layer.group for layer in stack._layers() if isinstance(layer, AllReduce)]
    return peers_of(groups[0]) if groups else None


def position(state: TrainState) -> tuple[int, int]:
    """Which step and which model this is, from what the host knows without waiting."""
    steps = state.counters.steps if _tree.readable(state.counters.steps) else state.rng[1]
    return int(steps), state._skeleton.digest + state.training


class Form(NamedTuple):
    """What a rank is about to send. One without data knows none of the loss's metrics."""

    total: torch.dtype
    weight: torch.dtype
    metrics: dict[str, MetricForm]


def _form_of(grads: Grads) -> Form:
    return Form(grads.total.dtype, grads.weight.dtype, forms_of(grads._parts))


def _reduce(grads: Grads, forms: list[Form], state: TrainState, peers: Peers) -> Grads:
    device, weight = state._device, grads.weight
    names = [name for name in state.buffers if name not in state._skeleton.frozen]
    moved = [(grads.buffers[name] != state.buffers[name]).any() for name in names if state.training]
    mail = Mail([form.metrics for form in forms], peers.rank, device)
    small: dict[str, Any] = {
        "total": grads.total,
        "weight": weight,
        "had_data": (torch.arange(peers.size, device=device) == peers.rank) & (weight != 0),
        "used": grads._used.buffers if grads._used else (),
        "moved": moved,
    }
    # fp64 holds every count up to 2**53 exactly, so all that is small travels in one bucket.
    small = {**_tree.map(lambda x: x.double(), small), "metrics": mail.offer(grads._parts)}
    raw = grads._raw and grads._times(grads._factor)
    small, raw = peers.sum(small, own=raw, member=state.counters.steps)

    dtype = promoted(form.total for form in forms)
    changed = dict(zip(names, small["moved"], strict=False))
    return grads._with(
        raw=raw,
        factor=torch.ones((), dtype=dtype, device=device),
        used=raw and Packed(raw.layout, [count > 0 for count in small["used"]]),
        total=small["total"].to(dtype),
        weight=small["weight"].to(promoted(form.weight for form in forms)),
        parts=mail.merged(small["metrics"]),
        buffers=_reduce_buffers(grads.buffers, state, changed, small["had_data"], peers),
    )


def _reduce_buffers(
    new: Buffers, state: TrainState, changed: dict[str, Tensor], had_data: Tensor, peers: Peers
) -> Buffers:
    """Floats are averaged over the ranks that had data; integers come from the first of those."""
    old = state.buffers
    mine, count = had_data[peers.rank] > 0, had_data.sum()
    first = mine & (had_data[: peers.rank].sum() == 0)

    def offer(buffer: Tensor) -> Tensor:
        if buffer.is_floating_point() or buffer.is_complex():
            return torch.where(mine, _tree.widen(buffer), 0)
        return buffer * first

    def settle(total: Tensor, old: Tensor, changed: Tensor) -> Tensor:
        value = _tree.divide(total, count) if old.is_floating_point() or old.is_complex() else total
        return torch.where((changed > 0) & (count > 0), value.to(old.dtype), old)

    offers = {name: offer(new[name]) for name, n in changed.items() if not _tree.readable(n) or n}
    totals, _ = peers.sum(offers, own=None, member=state.counters.steps)
    return {**old, **{name: settle(totals[name], old[name], changed[name]) for name in totals}}
