"""`accumulate_calls`: one microbatch a call, and an update every so many."""

from typing import Any

import attrs
import torch

from stepfn.combinators.steps.optimize import Optimize
from stepfn.core.grads import Grads
from stepfn.core.layer import Batch, Metrics, Step, forbid, rebuilt, require_update
from stepfn.core.slots import PENDING
from stepfn.core.state import TrainState
from stepfn.errors import check_count
from stepfn.metrics.aggregate import publish
from stepfn.metrics.rules import MetricValue, count_metric
from stepfn.tensors import ops
from stepfn.tensors.flat import FlatTree


def accumulate_calls(step: Step, calls: int) -> Step:
    """Add up the gradients of so many calls, and update on the last, as `accumulate` would.

    The calls before it are neither applied nor skipped. `loss` and `weight` are those of the
    window so far. To close a short window, call with `None` until it is over.
    """
    require_update(step, "accumulate_calls")
    check_count("calls", calls)
    forbid(step, "accumulate_calls", "accumulate_calls() stands twice.\nKeep one.")
    for name, harm in (("with_totals", "count"), ("add_noise", "add noise to")):
        message = f"Under accumulate_calls(), {name}() would {harm} each call apart."
        forbid(step, name, f"{message}\nUse accumulate(), and pass Microbatches([...]).")
    windowed: Step = rebuilt(
        step, lambda x: AccumulateCalls(x, int(calls)) if isinstance(x, Optimize) else x
    )
    return windowed


@attrs.frozen(repr=False, eq=False)
class AccumulateCalls(Step):
    inner: Optimize
    calls: int

    _name = "accumulate_calls"

    def _run(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        ready, pending = self.inner._prepared(state), state.slot(PENDING)
        moved = {name: state.buffers[name] for name in pending["buffers"]}
        moved = ops.select(pending["calls"] > 0, pending["buffers"], moved)
        grads = self.inner.inner(ready.state.evolve(buffers={**state.buffers, **moved}), batch)
        pending = _add(pending, grads.to_merge() if self.calls > 1 else grads)

        # Until it is due, the update is given no weight, and so changes nothing.
        due = pending["calls"] >= self.calls
        new, metrics = self.inner._apply(ready, _window(pending, grads, due))
        counters = new.counters._replace(skipped=new.counters.skipped - (~due).long())
        emptied = ops.select(due, ops.map(torch.zeros_like, pending), pending)

        loss, weight = ops.divide(pending["total"], pending["weight"]), pending["weight"]
        so_far = {
            "loss": MetricValue("Mean", loss.to(grads.total.dtype), weight * due),
            "weight": MetricValue("Sum", weight.clone(), due.long()),
        }
        metrics = {
            **metrics,
            **publish(so_far, state.scope),
            "skipped": metrics["skipped"] & due,
        }
        return new.evolve(counters=counters).with_slot(PENDING, emptied), metrics

    def _setup(self, state: TrainState) -> TrainState:
        state = self.inner._setup(state)
        zero = torch.zeros((), dtype=ops.precise(state.device), device=state.device)
        moving = {n: x for n, x in state.buffers.items() if n not in state.skeleton.frozen}
        pending = {
            "calls": zero.long(),
            "sums": ops.zeros(state.flat_params),
            "used": ops.map(torch.Tensor.bool, ops.counts(state.flat_params)),
            "total": zero,
            "weight": zero.clone(),
            "overflows": zero.long(),
            "buffers": ops.map(torch.zeros_like, moving),
        }
        return state.with_slot(PENDING, pending)

    def _arguments(self) -> list[str]:
        return [str(self.calls)]


def _add(pending: dict[str, Any], grads: Grads) -> dict[str, Any]:
    assert grads.raw is not None
    layout, used = grads.raw.layout, pending["used"]
    sums = layout.alike(f"state.extras[{PENDING!r}]['sums']", pending["sums"])
    used = used if isinstance(used, FlatTree) else layout.pack_scalars(layout.flatten(used))
    return {
        "calls": pending["calls"] + 1,
        "sums": ops.map(torch.add, sums, grads.times(grads.factor)),
        "used": ops.map(torch.logical_or, used, grads.flat_used),
        "total": pending["total"] + grads.total,
        "weight": pending["weight"] + grads.weight,
        "overflows": pending["overflows"] + grads.metrics.get("overflows", 0),
        "buffers": {name: grads.buffers[name] for name in pending["buffers"]},
    }


def _window(pending: dict[str, Any], last: Grads, due: torch.Tensor) -> Grads:
    parts = dict(last.metric_values)
    if "overflows" in parts:
        parts["overflows"] = count_metric(pending["overflows"] * due)
    return last.evolve(
        raw=pending["sums"],
        factor=torch.ones_like(last.factor),
        used=pending["used"],
        total=torch.where(due, pending["total"], 0).to(last.total.dtype),
        weight=pending["weight"] * due,
        parts=parts,
    )
